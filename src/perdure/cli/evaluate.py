"""`perdure eval`."""

import re
from pathlib import Path
from typing import Annotated, Any, Literal

import typer

from perdure.cli import guard, options
from perdure.errors import BadInput

_CAMPAIGN_ONLY = ("fill_missing", "groups", "exp", "folds", "seeds", "inline", "dir")
_STAGES_ONLY = ("recovery_stage", "job_pattern")
_GUARD = ("gpu", "pause_at", "resume_at", "poll_seconds", "safe_readings", "query_failures", "sensor", "status_file")
_EXTERNAL_ONLY = ("command", "output_dir", "steps", "cuda", "timeout", "retries", *_STAGES_ONLY, *_GUARD)
_ANY_GPU = "any"


def give_cuda_a_value(arguments: list[str]) -> list[str]:
    """A bare `--cuda` as `--cuda=any`, since the parser has no flag whose value may be left out."""
    filled = list(arguments)
    for place, (argument, following) in enumerate(zip(arguments, [*arguments[1:], ""], strict=True)):
        if argument == "--cuda" and not re.fullmatch(r"(cuda:)?-?[0-9][0-9,]*", following):
            filled[place] = f"--cuda={_ANY_GPU}"
    return filled


def evaluate(
    context: typer.Context,
    what: Annotated[
        str | None,
        typer.Argument(
            metavar="CAMPAIGN|PATTERN",
            help=(
                "A campaign file or its runs directory, or a pattern for another trainer's checkpoints. A pattern "
                "contains {step}, as in 'runs/*/ep{step}.pt'. Omit this with --stage."
            ),
        ),
    ] = None,
    function: Annotated[str | None, typer.Option(help='The evaluator function, such as "judge.py:evaluate".')] = None,
    fraction: Annotated[
        float | None,
        typer.Option(
            "--window",
            "--fraction",
            help="The length of the final window, as a fraction of the run's steps. [default: 0.1]",
        ),
    ] = None,
    every: Annotated[
        int | None, typer.Option(help="The number of steps between snapshots, counted back from the last step.")
    ] = None,
    episodes: Annotated[
        int | None, typer.Option("--eval-episodes", help="The number of episodes for each snapshot. [default: 8]")
    ] = None,
    seed: Annotated[
        int | None, typer.Option("--eval-seed", help="The random seed for the evaluator. [default: 30000]")
    ] = None,
    slots: Annotated[
        int | None, typer.Option("--slots", "--max-workers", help="How many evaluators run at a time.")
    ] = None,
    allow_missing: options.AllowMissing = False,
    force: Annotated[bool, typer.Option("--force", help="Set all existing scores aside, and evaluate again.")] = False,
    stale: Annotated[
        Literal["keep", "rerun", "accept"],
        typer.Option(
            help=(
                "What to do with scores whose evaluator's code has changed since: keep them marked as stale, evaluate "
                "again, or accept them as current."
            )
        ),
    ] = "keep",
    fill_missing: options.FillMissing = False,
    groups: options.Groups = None,
    exp: options.Experiments = None,
    folds: options.Folds = None,
    seeds: options.Seeds = None,
    inline: Annotated[
        bool, typer.Option("--inline", help="Evaluate in this process, so that you can use a debugger.")
    ] = False,
    dir: options.Dir = None,
    stage: Annotated[
        list[str] | None,
        typer.Option(
            metavar="NAME=PATH",
            help=(
                "Evaluate the completed jobs of a stage: a folder whose status.json lists another trainer's jobs. May "
                "be repeated."
            ),
        ),
    ] = None,
    recovery_stage: Annotated[
        list[str] | None,
        typer.Option(
            metavar="NAME=PATH",
            help=(
                "A stage of retried jobs. Its completed jobs replace the jobs of the same name in --stage. May be "
                "repeated."
            ),
        ),
    ] = None,
    job_pattern: Annotated[
        str | None,
        typer.Option(
            metavar="REGEX",
            help="With --stage, evaluate only the jobs whose names contain a match for this regular expression.",
        ),
    ] = None,
    steps: Annotated[
        int | None,
        typer.Option(min=1, help="With a pattern, the last step of each run. By default, the highest step found."),
    ] = None,
    command: Annotated[
        str | None,
        typer.Option(
            help=(
                "An evaluator program to use instead of --function. It is split into arguments as a shell would split "
                "it, but no shell runs it."
            )
        ),
    ] = None,
    output_dir: Annotated[
        Path | None, typer.Option(help="The folder for scores, logs and status.json. [default: runs/eval]")
    ] = None,
    cuda: Annotated[
        str | None,
        typer.Option(
            metavar="[N]",
            help=(
                "Evaluate on GPUs, under the temperature guard. Without N, the evaluators share the visible GPUs in "
                "turn. With N, they all use cuda:N."
            ),
        ),
    ] = None,
    timeout: Annotated[
        str | None, typer.Option(help='Stop an evaluator that shows no progress for this long, such as "10m".')
    ] = None,
    retries: Annotated[
        int | None, typer.Option(min=0, help="How many times to retry an evaluator that crashes. [default: 1]")
    ] = None,
    gpu: guard.Gpu = None,
    pause_at: guard.PauseAt = None,
    resume_at: guard.ResumeAt = None,
    poll_seconds: guard.PollSeconds = None,
    safe_readings: guard.SafeReadings = None,
    query_failures: guard.QueryFailures = None,
    sensor: guard.SensorCommand = None,
    status_file: guard.GuardStatus = None,
) -> None:
    """Evaluate the weights that each run saved over its last steps.

    Give a campaign, or checkpoints that another trainer wrote, by a pattern or with --stage. For a campaign,
    --function, --window, --every, --eval-episodes and --eval-seed override [evaluate], for this command only.

    --fill-missing, --groups, --exp, --folds, --seeds, --inline and --dir apply only to a campaign. --stage and all the
    flags listed after it apply only to another trainer's checkpoints.
    """
    from perdure.campaign.evaluate import evaluate_campaign
    from perdure.config.grid import Selection
    from perdure.external.patterns import STEP
    from perdure.results.record import is_complete, is_finished

    if (what is None) == (not stage):
        raise BadInput("Give one of: a campaign, a pattern such as 'runs/*/ep{step}.pt', or --stage NAME=PATH.")
    given = context.params
    settings = {"function": function, "window": fraction, "every": every, "episodes": episodes, "seed": seed}
    if what is None or STEP.search(what):
        _refuse(given, _CAMPAIGN_ONLY + (_STAGES_ONLY if what else ("steps",)), "a pattern" if what else "--stage")
        raise typer.Exit(_evaluate_external(given, settings))
    if not Path(what).exists() and not what.endswith(".toml"):
        raise BadInput(
            f"{what}: no such campaign. A pattern of checkpoints must contain {{step}}, as in 'runs/*/ep{{step}}.pt'."
        )
    _refuse(given, _EXTERNAL_ONLY, f"{what}, which is read as a campaign since it has no {{step}}")
    campaign = evaluate_campaign(
        Path(what),
        dir,
        Selection(groups or (), exp or (), folds or (), seeds or ()),
        settings,
        slots=slots,
        fill_missing=fill_missing,
        force=force,
        stale=stale,
        inline=inline,
    )
    forgiven = allow_missing and all(is_complete(run, allow_missing=True) or not is_finished(run) for run in campaign)
    raise typer.Exit(0 if campaign.complete or forgiven else 1)


def _is_given(value: object) -> bool:
    return value is not None and value is not False and value not in ((), [])


def _refuse(given: dict[str, Any], names: tuple[str, ...], mode: str) -> None:
    for name in names:
        if _is_given(given[name]):
            raise BadInput(f"--{name.replace('_', '-')} does not apply to {mode}.")


def _cuda_index(value: str | None) -> int | None:
    if value is None or value == _ANY_GPU:
        return None
    if not (match := re.fullmatch(r"(?:cuda:)?([0-9]{1,3})", value)):
        raise BadInput(
            f'--cuda takes one GPU index, such as 1, or no value, but got "{value}". To use the CPU, omit --cuda.'
        )
    return int(match[1])


def _evaluate_external(given: dict[str, Any], settings: dict[str, Any]) -> int:
    from perdure.campaign.evaluate import FLAGS
    from perdure.config.file import from_flags
    from perdure.config.settings import Evaluate, Thermal, WindowTable
    from perdure.config.text import parse_duration
    from perdure.external import patterns, stages
    from perdure.external.evaluate import EvalOptions, evaluate_external

    command = guard.command_words("--command", given["command"])
    if (command is None) == (settings["function"] is None):
        raise BadInput('Give exactly one evaluator: --function "judge.py:evaluate", or --command "python judge.py".')
    evaluation = from_flags(WindowTable if command else Evaluate, settings, FLAGS).evaluation(command)
    try:
        timeout = None if given["timeout"] is None else parse_duration(given["timeout"]) or None
    except ValueError as error:
        raise BadInput(f"--timeout {given['timeout']}: {error}.") from None
    guarded = any(_is_given(given[name]) for name in _GUARD)
    chosen = EvalOptions(
        output=Path(given["output_dir"] or "runs/eval"),
        workers=given["slots"],
        cuda=given["cuda"] is not None,
        cuda_index=_cuda_index(given["cuda"]),
        gpu=guard.checked_gpu(given["gpu"]),
        thermal=from_flags(Thermal, guard.thermal_flags(given)) if guarded else None,
        guard_status=given["status_file"] and Path(given["status_file"]),
        timeout=timeout,
        retries=1 if given["retries"] is None else given["retries"],
        force=given["force"],
        stale=given["stale"],
    )
    if given["what"] is not None:
        found = patterns.find_by_pattern(given["what"], evaluation.window, evaluation.every, given["steps"])
    else:
        named = list(given["stage"]), list(given["recovery_stage"] or [])
        found = stages.find_in_stages(*named, given["job_pattern"], evaluation.window, evaluation.every)
    verdict = evaluate_external(found, evaluation, chosen)
    return int(verdict.failed or (verdict.missing and not given["allow_missing"]))
