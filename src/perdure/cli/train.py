"""`perdure init`, `perdure run` and `perdure verify`."""

import sys
from importlib import resources
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated, Literal

import typer

from perdure import disk
from perdure.cli import options
from perdure.config.values import from_dotted, parse_assignments
from perdure.errors import BadInput
from perdure.formatting import listing, missing_extra, printable, suggest

#: What to do next with an example that is not a campaign.
NEXT_COMMANDS = {
    **dict.fromkeys(("script", "lightning", "transformers"), "python train.py"),
    "tuning": "openenv validate --level static",
}
#: The extra that an example needs, and the modules which show that it is installed.
EXTRAS = {
    "lightning": ("lightning", ["lightning"]),
    "transformers": ("transformers", ["transformers", "accelerate"]),
    "search": ("search", ["optuna"]),
    "marl": ("marl", ["gymnasium", "mpe2"]),
    **dict.fromkeys(("chess", "chess-gpu"), ("chess", ["numba"])),
    **dict.fromkeys(("ataxx", "ataxx-gpu"), ("ataxx", ["numba"])),
    **dict.fromkeys(("phantoms", "luna16"), ("yolo", ["SimpleITK", "ultralytics"])),
    "tuning": ("agent", ["openenv"]),
}


def init(example: Annotated[str, typer.Argument(metavar="EXAMPLE", help="One of the names above.")]) -> None:
    """Write a working example into the current folder.

    It never overwrites a file, so give each example a folder of its own. The examples are these, with the extra that
    each needs:

    \b
    script        A plain script with perdure.loop
    lightning     A Lightning script with perdure.fit [lightning]
    transformers  A Hugging Face Trainer with perdure.fit [transformers]
    own           A training function and its campaign, to start from
    digits        A grid of small image classifiers, over 4 folds
    search        A hyperparameter search on the same digits [search]
    stages        One pre-training run, and cool-downs that fork from it
    fashion       A residual network on Fashion-MNIST
    marl          Multi-agent PPO [marl]
    chess         A chess move model; chess-gpu has the full sizes [chess]
    ataxx         Ataxx self-play; ataxx-gpu has the full size [ataxx]
    phantoms      Lung-nodule detection on synthetic scans [yolo]
    luna16        Lung-nodule detection on LUNA16, for a GPU [yolo]
    tuning        An OpenEnv environment in which an agent tunes [agent]
    """
    shipped = resources.files("perdure") / "examples"
    examples = {
        folder.name: folder
        for folder in shipped.iterdir()
        if folder.name in NEXT_COMMANDS or (folder / f"{folder.name}.toml").is_file()
    }
    if example not in examples:
        raise BadInput(f'There is no example "{example}". {suggest(example, sorted(examples))}')
    contents = {Path(file.name): file.read_bytes() for file in examples[example].iterdir() if file.is_file()}
    if edited := [path for path, content in contents.items() if disk.exists(path) and path.read_bytes() != content]:
        raise BadInput(
            f"This folder already has {listing(edited)}, with different content. Move it, or use another folder."
        )
    for path, content in contents.items():
        path.write_bytes(content)
    following = NEXT_COMMANDS.get(example, f"perdure run {example}.toml")
    print(f"Wrote {listing(sorted(contents))}. Next: {following}", file=sys.stderr)
    extra, modules = EXTRAS.get(example, ("", []))
    if not all(map(find_spec, modules)):
        print(missing_extra("First, this example", extra), file=sys.stderr)


def run(
    file: Annotated[Path, typer.Argument(metavar="FILE", help="The campaign file, or its runs directory.")],
    groups: options.Groups = None,
    exp: options.Experiments = None,
    folds: options.Folds = None,
    seeds: options.Seeds = None,
    assignments: options.Set = None,
    slots: Annotated[
        int | None,
        typer.Option(
            help="How many runs train at a time, up to 400. The default is as many as fit on the usable CPU "
            "cores, or on the GPUs."
        ),
    ] = None,
    force: Annotated[
        bool,
        typer.Option(
            "--force",
            help="Move the selected runs to set-aside/ in the runs directory, and train them from scratch. Do not pass "
            "this when you resume.",
        ),
    ] = False,
    stale: Annotated[
        Literal["keep", "rerun", "accept"],
        typer.Option(
            help="What to do with stale runs, whose code has changed since they trained: keep leaves them marked "
            "as stale, rerun sets them aside and trains them from scratch, and accept removes the mark until "
            "the next edit."
        ),
    ] = "keep",
    take_over: Annotated[
        bool,
        typer.Option(
            "--take-over",
            help="Take over a run from a silent worker on another host, even if the run has no exact resume or has not "
            "reached its loop. Make sure that the other worker is dead first.",
        ),
    ] = False,
    pause_after: Annotated[
        int | None, typer.Option(metavar="STEPS", help="Pause each run after this step, until perdure resume.")
    ] = None,
    fill_missing: options.FillMissing = False,
    allow_missing: options.AllowMissing = False,
    dry_run: Annotated[
        bool,
        typer.Option(
            "--dry-run",
            help="List the runs that would be trained, with the config values that vary between runs. Nothing is "
            "written.",
        ),
    ] = False,
    inline: Annotated[
        bool,
        typer.Option(
            "--inline", help="Train in this process, one run at a time and with no timeout, so that breakpoint() works."
        ),
    ] = False,
    engine: Annotated[str, typer.Option(help="Where to train: local, slurm or ray.")] = "local",
    detach: Annotated[
        bool, typer.Option("--detach", help="With --engine slurm, exit as soon as the jobs are submitted.")
    ] = False,
    no_pull: Annotated[
        bool, typer.Option("--no-pull", help="Do not download runs from the Hub or the object store first.")
    ] = False,
    dir: options.Dir = None,
) -> None:
    """Train and evaluate a campaign's unfinished runs.

    After any interruption, run the same command again to resume. At the end, Perdure prints a table that ranks the
    groups of runs by the goal. To change a value of the config, such as epochs, pass --set epochs=3.
    """
    from perdure.campaign.api import index_of
    from perdure.campaign.run import run_campaign
    from perdure.results.record import is_complete

    campaign = run_campaign(
        file,
        groups=groups or (),
        exp=exp or (),
        folds=folds or (),
        seeds=seeds or (),
        set=parse_assignments(assignments or []),
        slots=slots,
        force=force,
        stale=stale,
        take_over=take_over,
        pause_after=pause_after,
        fill_missing=fill_missing,
        dry_run=dry_run,
        inline=inline,
        engine=engine,
        detach=detach,
        pull=not no_pull,
        dir=dir,
    )
    forgiven = allow_missing and all(is_complete(run, allow_missing=True) for run in campaign)
    forgiven &= not index_of(campaign).mirrors_behind
    forgiven &= not index_of(campaign).to_come
    submitted = detach and all(is_complete(run) or run.job or run.waits_for for run in campaign)
    submitted &= any(run.job for run in campaign)
    raise typer.Exit(0 if dry_run or submitted or campaign.complete or forgiven else 1)


def verify(
    file: Annotated[Path, typer.Argument(metavar="FILE", help="The campaign file, or a script.")],
    run: Annotated[
        str | None, typer.Argument(metavar="RUN", help="The run's name or id. The default is the first run.")
    ] = None,
    steps: Annotated[
        int | None, typer.Option(help="End the loop after this many steps, without changing the config.")
    ] = None,
    assignments: options.Set = None,
    ignore: Annotated[
        list[str] | None,
        typer.Option(
            metavar="NAME",
            help="Do not compare this part of the state, metric, result or file. NAME may contain *, and you can "
            "repeat the flag.",
        ),
    ] = None,
) -> None:
    """Check that your training code resumes exactly after a kill.

    Perdure trains one run twice in a temporary folder, once uninterrupted and once with kills. If the two differ, it
    reports the first difference and its likely cause, and exits with status 1.

    A script is given the arguments of one of its runs. To verify other arguments, start the script with them once,
    stop it after a step, and name that run.
    """
    from perdure.campaign import verify

    verdict = verify.verify(file, run, steps, from_dotted(parse_assignments(assignments or [])), ignore or [])
    print(printable(verdict.text))
    raise typer.Exit(0 if verdict.exact else 1)
