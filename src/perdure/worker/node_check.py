"""What Slurm's check job runs on a node: it imports torch, and computes on each GPU that a run would have."""

import socket
import sys

from perdure.formatting import counted


def try_torch(gpus: int) -> str:
    """Returns what it has found, or raises what is wrong."""
    import torch  # A failure here is one of the things to report.

    if gpus and not torch.backends.cuda.is_built():  # type: ignore[no-untyped-call]
        raise RuntimeError(f'torch {torch.__version__} is a CPU-only build. Install a CUDA build, or remove "gpus"')
    if gpus:
        torch.cuda.init()  # type: ignore[no-untyped-call]  # Unlike is_available, it says why it fails.
        if (count := torch.cuda.device_count()) < gpus:
            raise RuntimeError(f"torch sees {counted(count, 'GPU')}, and a run needs {gpus} there")
    for device in [f"cuda:{index}" for index in range(gpus)] or ["cpu"]:
        ones = torch.ones(8, 8, device=device)
        if (total := (ones @ ones).sum().item()) != 8**3:
            raise RuntimeError(f"a test matrix product on {device} sums to {total} instead of {8**3}")
    devices = ", ".join(torch.cuda.get_device_name(index) for index in range(gpus))
    return f"torch {torch.__version__} works on {devices or 'the CPU'}"


def main() -> None:
    try:
        print(f"On {socket.gethostname()}, {try_torch(int(sys.argv[1]))}.")
    except Exception as error:
        # The log's last line is shown as the verdict, and CUDA's errors put the cause first.
        cause = str(error).strip().partition("\n")[0] or type(error).__name__
        sys.exit(f"{error!r}\non {socket.gethostname()}, {cause}")


if __name__ == "__main__":
    main()
