"""`perdure guard`, and its flags, which `perdure eval` shares."""

import shlex
from pathlib import Path
from typing import Annotated, Any

import typer

from perdure.errors import BadInput

Gpu = Annotated[str | None, typer.Option(metavar="N", help="The GPU: its index in nvidia-smi, or its UUID.")]
PauseAt = Annotated[float | None, typer.Option(help="Pause at this many degrees Celsius. [default: 93]")]
ResumeAt = Annotated[float | None, typer.Option(help="Go on at or below this. [default: 85]")]
PollSeconds = Annotated[float | None, typer.Option(help="Between readings. [default: 2]")]
SafeReadings = Annotated[int | None, typer.Option(help="Cool readings in a row that end a pause. [default: 3]")]
QueryFailures = Annotated[int | None, typer.Option(help="Failed readings in a row that begin one. [default: 2]")]
SensorCommand = Annotated[str | None, typer.Option(help="A command that prints the temperature, in place of NVML.")]
GuardStatus = Annotated[Path | None, typer.Option(help="Where the guard keeps its state, as JSON.")]


def command_words(flag: str, text: str | None) -> list[str] | None:
    """Split as a shell would, but never run by one."""
    if text is None:
        return None
    try:
        words = [text] if Path(text[:255]).is_file() else shlex.split(text)
    except ValueError as error:
        raise BadInput(f"{flag} cannot be split into arguments: {error}.") from None
    if not words:
        raise BadInput(f"{flag} is empty.")
    return words


def checked_gpu(gpu: str | None) -> str | None:
    if gpu is not None and not ((gpu.isascii() and gpu.isdecimal()) or gpu.startswith(("GPU-", "MIG-"))):
        raise BadInput(f'--gpu takes one index, such as 0, or a UUID; not "{gpu}".')
    return gpu


def thermal_flags(given: dict[str, Any]) -> dict[str, Any]:
    names = ("pause_at", "resume_at", "poll_seconds", "safe_readings", "query_failures")
    return {name: given[name] for name in names} | {"sensor": command_words("--sensor", given["sensor"])}


def guard(
    context: typer.Context,
    command: Annotated[list[str], typer.Argument(metavar="COMMAND", help="The program and its arguments, after --.")],
    gpu: Gpu = "0",
    pause_at: PauseAt = None,
    resume_at: ResumeAt = None,
    poll_seconds: PollSeconds = None,
    safe_readings: SafeReadings = None,
    query_failures: QueryFailures = None,
    sensor: SensorCommand = None,
    status_file: GuardStatus = None,
) -> None:
    """Run any command, and suspend it while a GPU is too hot."""
    from perdure.config.file import from_flags
    from perdure.config.settings import Thermal
    from perdure.thermal import guard

    limits = from_flags(Thermal, thermal_flags(context.params))
    raise typer.Exit(guard.guard(command, checked_gpu(gpu) or "0", limits, status_file))
