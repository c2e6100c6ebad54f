"""`perdure agent`."""

import contextlib
import functools
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any, Literal

import typer

from perdure.config.values import parse_assignments
from perdure.errors import BadInput
from perdure.formatting import missing_extra, printable, strict_json

app = typer.Typer(help="Let an agent tune a model, or steer your own runs.", no_args_is_help=True)

_TASKS = "easy_digits, easy_mnist, medium_fashion or hard_cifar."
EPISODES = Path("episodes")
Episodes = Annotated[Path, typer.Option("--dir", help="The folder in which episodes are stored.")]
Seed = Annotated[int | None, typer.Option(help="The random seed of the episode. By default, the task's own seed.")]
Gpus = Annotated[
    float, typer.Option(min=0, max=1, help="Pass 1 to train on the first visible GPU, or 0 to train on the CPU.")
]
Data = Annotated[
    list[str] | None,
    typer.Option(
        "--set",
        metavar="[TASK.]KEY=VALUE...",
        help=(
            "Set a task's data_dir (a folder that already has the data), train_size or val_size. perdure agent serve "
            "needs the TASK prefix, as in easy_mnist.train_size=2000."
        ),
    ),
]


@contextlib.contextmanager
def _needing_the_extra() -> Iterator[None]:
    # OpenEnv's dependencies send telemetry unless it is turned off.
    quiet = {"GRADIO_ANALYTICS_ENABLED": "False", "HF_HUB_DISABLE_TELEMETRY": "1", "FASTMCP_CHECK_FOR_UPDATES": "off"}
    os.environ.update(quiet | dict(os.environ))
    try:
        yield
    except ModuleNotFoundError as error:
        raise BadInput(missing_extra(f"There is no module {error.name}. This command", "agent")) from None


@app.command()
def serve(
    task: Annotated[
        str, typer.Option(help=f"The task to use when a client's reset gives none: {_TASKS}")
    ] = "easy_digits",
    host: Annotated[
        str,
        typer.Option(
            help=(
                "The address to listen on. Any address other than loopback needs a secret of at least 16 characters "
                "in PERDURE_TOKEN."
            )
        ),
    ] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, help="The port to listen on. 0 picks a free port.")] = 8000,
    max_episodes: Annotated[
        int, typer.Option(min=1, max=64, help="How many client sessions may be open at a time. Each plays one episode.")
    ] = 4,
    call_seconds: Annotated[
        float | None,
        typer.Option(
            help=(
                'How many seconds a call may train before it answers "pending". Raise this for clients that expect '
                "every answer to be final. [default: 20]"
            )
        ),
    ] = None,
    assignments: Data = None,
    gpus: Gpus = 0,
    dir: Episodes = EPISODES,
) -> None:
    """Serve the tuning environment to OpenEnv clients."""
    if call_seconds is not None and not 0 <= call_seconds <= 86_400:
        raise BadInput(f"--call-seconds takes 0 to 86400, not {call_seconds:g}.")
    with _needing_the_extra():
        from perdure.agent import openenv_server
        from perdure.agent.toolbox import CALL_SECONDS
        from perdure.agent.training import Setup

    setup = Setup.parse(dir, parse_assignments(assignments or []), None, gpus)
    token, patience = os.environ.get("PERDURE_TOKEN") or None, CALL_SECONDS if call_seconds is None else call_seconds
    openenv_server.serve(setup, task, host, port, token, max_episodes, patience)


@app.command()
def mcp(
    task: Annotated[str | None, typer.Option(help=f"Serve one episode of this tuning task: {_TASKS}")] = None,
    campaign: Annotated[
        Path | None, typer.Option(help="Serve tools that read and steer the runs of this campaign.")
    ] = None,
    seed: Seed = None,
    assignments: Data = None,
    gpus: Gpus = 0,
    dir: Annotated[
        Path | None,
        typer.Option(
            help=(
                "With --task, the folder in which episodes are stored (by default, episodes). With --campaign, the "
                "runs directory."
            )
        ),
    ] = None,
) -> None:
    """Run an MCP server on standard input and output.

    Give either --campaign, to let an agent read and steer your own runs, or --task, to let it play one episode of the
    tuning environment.
    """
    if (task is None) == (campaign is None):
        raise BadInput("Give either --task TASK or --campaign CAMPAIGN.")
    if campaign is not None and (seed is not None or assignments or gpus):
        raise BadInput("--seed, --set and --gpus apply only to --task, not to --campaign.")
    with _needing_the_extra():
        from perdure.agent.mcp_server import serve_stdio
    from perdure.agent.campaign_tools import CampaignTools
    from perdure.agent.episode import Episode
    from perdure.agent.tasks import task_named
    from perdure.agent.training import Setup

    if campaign is not None:
        serve_stdio(CampaignTools(campaign, dir))
    else:
        chosen = task_named(task)
        serve_stdio(
            Episode(Setup.parse(dir or EPISODES, parse_assignments(assignments or []), task, gpus), chosen, seed)
        )


@app.command()
def play(
    task: Annotated[str, typer.Option(help=f"The task to play: {_TASKS}")] = "easy_digits",
    agent: Annotated[
        Literal["rules", "defaults"] | None,
        typer.Option(
            help=(
                'The baseline agent. "rules" adds regularization when the model overfits, and "defaults" changes '
                'nothing. Without --model, the default is "rules".'
            )
        ),
    ] = None,
    model: Annotated[
        str | None,
        typer.Option(
            help=(
                "Let this language model at --base-url play instead of a baseline. The API key is read from "
                "OPENAI_API_KEY."
            )
        ),
    ] = None,
    base_url: Annotated[
        str | None, typer.Option(help="The OpenAI-compatible endpoint for --model, ending in /v1.")
    ] = None,
    seed: Seed = None,
    assignments: Data = None,
    gpus: Gpus = 0,
    dir: Episodes = EPISODES,
) -> None:
    """Play one tuning episode, and print its score as JSON."""
    from perdure.agent import baselines
    from perdure.agent.episode import Episode
    from perdure.agent.tasks import task_named
    from perdure.agent.training import Setup

    if (model is None) != (base_url is None) or (model is not None and agent is not None):
        raise BadInput("Give either --agent, or both --model and --base-url.")
    player: Any = baselines.leave_defaults if agent == "defaults" else baselines.follow_rules
    if model is not None and base_url is not None:
        with _needing_the_extra():
            from perdure.agent.model_agent import ask_model
        player = functools.partial(ask_model, base_url=base_url, model=model, key=os.environ.get("OPENAI_API_KEY"))

    def tell(name: str, arguments: dict[str, Any], answer: dict[str, Any]) -> None:
        seen = (
            f"epoch {answer['current_epoch']}, best {answer['best_val_accuracy']:.4f}, {answer['convergence_signal']}"
        )
        print(printable(f"{name} {strict_json(arguments)}: {seen}"), file=sys.stderr)

    chosen = task_named(task)
    setup = Setup.parse(dir, parse_assignments(assignments or []), task, gpus)
    with contextlib.closing(Episode(setup, chosen, seed)) as episode:
        last = player(episode, baselines.acting(episode, tell))
    results = {key: last[key] for key in ("score", "test_accuracy", "best_val_accuracy", "current_epoch")}
    about = {"task": task, "agent": model or agent or "rules", "actions": len(episode.actions)}
    print(strict_json(about | results | {"campaign": episode.campaign_file}))
