"""`perdure guard`, and its flags, which `perdure eval` shares."""

import shlex
from pathlib import Path
from typing import Annotated, Any

import typer

from perdure.errors import BadInput

Gpu = Annotated[
    str | None, typer.Option(metavar="N", help="The GPU to watch: its index as nvidia-smi shows it, or its UUID.")
]
PauseAt = Annotated[
    float | None, typer.Option(help="Pause when the GPU reaches this temperature, in degrees Celsius. [default: 93]")
]
ResumeAt = Annotated[
    float | None, typer.Option(help="Continue once the GPU has cooled to this temperature or below. [default: 85]")
]
PollSeconds = Annotated[float | None, typer.Option(help="Seconds between temperature readings. [default: 2]")]
SafeReadings = Annotated[
    int | None,
    typer.Option(help="How many readings in a row must be at or below --resume-at to end a pause. [default: 3]"),
]
QueryFailures = Annotated[
    int | None,
    typer.Option(
        help="Pause after this many failed readings in a row. A reading that takes 10 seconds counts as failed. "
        "[default: 2]"
    ),
]
SensorCommand = Annotated[
    str | None,
    typer.Option(
        help="A command that prints the temperature as one number. {gpu} in it is replaced by the GPU. It is not run "
        "by a shell. By default, Perdure asks NVML, and then nvidia-smi."
    ),
]
GuardStatus = Annotated[
    Path | None, typer.Option(help="A JSON file that the guard keeps up to date with the temperature and its state.")
]


def command_words(flag: str, text: str | None) -> list[str] | None:
    """Split a command line into arguments as a shell would. No shell runs it."""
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
    """Run any command, and suspend it while a GPU is too hot.

    The command is also suspended while the temperature cannot be read. The guard exits with the command's status.
    """
    from perdure.config.file import from_flags
    from perdure.config.settings import Thermal
    from perdure.thermal import guard

    limits = from_flags(Thermal, thermal_flags(context.params))
    raise typer.Exit(guard.guard(command, checked_gpu(gpu) or "0", limits, status_file))
