"""Torch's errors that a retry would only repeat, each put in words that give the fix."""

import re

_NOT_DETERMINISTIC = re.compile(r"(?:^|: )([^:\n]+) does not have a deterministic implementation, but you set ", re.M)
_NO_WORKSPACE = "is not deterministic because it uses CuBLAS"
_NOT_BUILT = re.compile(r"Torch not compiled with (\w+) enabled")


def refusal_in(message: str) -> str | None:
    """For an error's message, or the line of a log that has it."""
    if (found := _NOT_DETERMINISTIC.search(message)) and "(True, warn_only=True)" not in message:
        return (
            f"{found[1]} has no deterministic kernel on this device. Use another operation, or give up exact resumes: "
            "set deterministic = false under [resources], and remove whatever turns on torch's deterministic "
            "algorithms in your own code or your trainer's arguments"
        )
    if _NO_WORKSPACE in message:
        return "cuBLAS is deterministic only with CUBLAS_WORKSPACE_CONFIG=:4096:8. Set it before Python starts"
    if found := _NOT_BUILT.search(message):
        return f"this torch was built without {found[1]}. Install a build that has it, or train on the CPU"
    return None


def refusal_behind(error: BaseException | None) -> str | None:
    """Libraries and torch.compile raise errors of their own from torch's."""
    seen = set()
    while error is not None and id(error) not in seen:
        if isinstance(error, RuntimeError | AssertionError) and (refusal := refusal_in(str(error))):
            return refusal
        seen.add(id(error))
        error = error.__cause__
    return None
