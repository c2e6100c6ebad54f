"""Where the `perdure` command begins. It imports nothing else until a fork server has begun to import torch."""

import contextlib
import sys
from pathlib import Path

#: With any of these, `perdure run` may need no fork server.
_WITHOUT_SERVER = {"--inline", "--dry-run", "slurm", "ray", "--engine=slurm", "--engine=ray", "--help", "-h"}


def main() -> None:
    words = sys.argv[1:]
    with contextlib.ExitStack() as stack:
        if words[:1] == ["run"] and _WITHOUT_SERVER.isdisjoint(words):
            from perdure.engines.launch import early_start

            stack.enter_context(early_start(Path(next((word for word in words if word.endswith(".toml")), ""))))
        from perdure.cli import app

        app.main()


if __name__ == "__main__":
    main()
