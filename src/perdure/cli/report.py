"""`perdure report`, `perdure ui` and `perdure export`."""

import contextlib
import importlib.util
import secrets
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import typer

from perdure import disk
from perdure.campaign.api import Campaign, load
from perdure.cli import options
from perdure.cli.inspect import read_runs
from perdure.errors import BadInput
from perdure.formatting import counted, missing_extra, printable, strict_json
from perdure.store import files

if TYPE_CHECKING:
    from perdure.report.campaigns import Campaigns

Several = Annotated[
    list[Path], typer.Argument(metavar="CAMPAIGN...", help="One or more campaign files or runs directories, up to 50.")
]
Metric = Annotated[
    str | None,
    typer.Option(
        metavar="NAME",
        help=(
            'The metric to rank by. By default, the goal, or else the first result. Write "min NAME" or "max NAME" to '
            "give the direction. Otherwise names such as loss and error are minimized."
        ),
    ),
]
Baseline = Annotated[
    str | None,
    typer.Option(
        metavar="GROUP", help="Compare every other group with this group only. Choose it before you see the results."
    ),
]
Steered = Annotated[bool, typer.Option("--steered", help="Include steered runs in the statistics.")]
Partial = Annotated[
    bool, typer.Option("--allow-missing", help="Include runs whose final window is missing some snapshots.")
]


def report(
    campaigns: Several,
    json: options.Json = False,
    format: Annotated[
        Literal["table", "csv", "markdown", "latex"] | None,
        typer.Option(
            help=(
                "Print the ranking in this format, and write no HTML page unless --html is given. LaTeX output needs "
                "the booktabs package."
            )
        ),
    ] = None,
    html: Annotated[
        Path | None,
        typer.Option(
            metavar="FILE",
            help=(
                "Where to write the HTML page. By default, report.html in the runs directory, or in the current "
                "folder if there are several campaigns."
            ),
        ),
    ] = None,
    metric: Metric = None,
    baseline: Baseline = None,
    comparisons: Annotated[
        bool,
        typer.Option(
            "--comparisons", help="With --format csv, print the comparisons between groups instead of the groups."
        ),
    ] = False,
    steered: Steered = False,
    allow_missing: Partial = False,
    all: options.All = False,
    dir: options.Dir = None,
    figures: Annotated[
        Path | None,
        typer.Option(metavar="FOLDER", help="Also save the figures as files in this folder. Needs the figures extra."),
    ] = None,
    figure_format: Annotated[Literal["pdf", "svg", "png"], typer.Option(help="The file format for --figures.")] = "pdf",
) -> None:
    """Rank the groups of runs, and write an HTML report.

    Prints each group's mean with a 95% confidence interval, and tests which differences are significant. The HTML page
    adds figures and opens offline. Exits 0 whatever state the runs are in.
    """
    if json and format is not None:
        raise BadInput("Give either --json or --format.")
    if comparisons and format != "csv":
        raise BadInput("--comparisons applies only to --format csv. The other formats always include the comparisons.")
    if html is not None and (html.is_dir() or (disk.exists(html) and html.suffix.lower() not in (".html", ".htm"))):
        raise BadInput(f"--html {html} already exists and is not an HTML file. Give a file name such as report.html.")
    if figures is not None and importlib.util.find_spec("matplotlib") is None:
        raise BadInput(missing_extra("--figures", "figures"))
    found = _read(campaigns, dir, all=all)

    from perdure.report import formats, groups, page, ranking, views

    choices = groups.Choices(metric=metric, baseline=baseline, steered=steered, allow_missing=allow_missing)
    ranked = ranking.rankings_of(found, choices)
    writers = {"table": formats.as_terminal, "markdown": formats.as_markdown, "latex": formats.as_latex}
    if json:
        print(strict_json(ranked[0].json() | {"other_goals": [each.json() for each in ranked[1:]]}))
    elif format == "csv":
        print(formats.as_csv(*ranked, comparisons=comparisons), flush=True)
    else:
        print("\n\n".join(map(writers[format or "table"], ranked)), flush=True)
    has_page, say_to = html is not None or not (json or format), sys.stderr if json or format else sys.stdout
    view = views.Views(choices).report(found, ranked) if has_page or figures else {}
    if has_page:
        path = html or (found.indexes[0].folder.path if len(found.indexes) == 1 else Path()) / "report.html"
        with _writing(path, "--html"):
            files.make_folder(path.absolute().parent)
            files.write_file(path, [page.render(view["title"], view)])
        print(printable(f"\nThe report is {path.absolute()}"), file=say_to)
    if figures is not None:
        from perdure.report.paper import save_figures

        with _writing(figures, "--figures"):
            saved = save_figures(view, figures, figure_format)
        print(printable(f"Saved {counted(len(saved), 'figure')} in {figures.absolute()}"), file=say_to)


@contextlib.contextmanager
def _writing(path: Path, flag: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise BadInput(f"{path} cannot be written: {error.strerror}. Pass {flag} with another path.") from None


def _read(paths: list[Path], dir: Path | None, *, all: bool) -> "Campaigns":
    if dir is not None and len(paths) > 1:
        raise BadInput(
            "--dir works with only one campaign. For several, give their runs directories instead of their files."
        )
    indexes = [read_runs(path, dir, all=all) for path in paths]

    from perdure.report.campaigns import Campaigns

    return Campaigns(indexes)


def ui(
    campaigns: Several,
    port: Annotated[
        int | None,
        typer.Option(
            min=0, max=65535, help="The port to listen on. By default 8470, or any free port if that is taken."
        ),
    ] = None,
    metric: Metric = None,
    baseline: Baseline = None,
    steered: Steered = False,
    allow_missing: Partial = False,
    all: options.All = False,
    dir: options.Dir = None,
) -> None:
    """Watch and steer a campaign in a browser.

    Serves a live version of the report on 127.0.0.1, and prints the address to open. The dashboard trains nothing, and
    stopping it does not stop any run.
    """
    found = _read(campaigns, dir, all=all)

    from perdure.report import dashboard, groups, ranking

    def current() -> list[Campaign]:
        return list({each.folder: each for each in (load(path, dir=dir, all=all) for path in campaigns)}.values())

    choices = groups.Choices(metric=metric, baseline=baseline, steered=steered, allow_missing=allow_missing)
    if metric or baseline:
        ranking.rankings_of(found, choices)  # Refuses a wrong name now.
    token, listener = secrets.token_urlsafe(24), dashboard.listen(port)
    # In the fragment, which a browser sends to no server and keeps out of Referer.
    print(f"http://127.0.0.1:{listener.getsockname()[1]}/#token={token}", flush=True)
    print(
        "Open this address in a browser. Its token lets you steer runs. Ctrl-C stops only the dashboard, not the runs.",
        file=sys.stderr,
    )
    dashboard.serve(dashboard.Dashboard(current, choices, token), listener)


def export(
    campaign: options.CampaignPath,
    run: options.OnlyRun = None,
    best: Annotated[
        bool,
        typer.Option(
            "--best/--last", help="Export the weights with the best value of the goal metric, or the last weights."
        ),
    ] = False,
    pin: Annotated[
        str | None, typer.Option(metavar="NAME", help="Export the weights that the run pinned under this name.")
    ] = None,
    state: Annotated[
        str,
        typer.Option(
            metavar="NAME",
            help="Which object to export, by the name that it has in run.steps, such as an EMA of the model.",
        ),
    ] = "model",
    output: Annotated[
        Path | None,
        typer.Option(
            "--output",
            "-o",
            help=(
                "The folder to write to, or a file that ends in .safetensors. By default, a new folder named after "
                "the run."
            ),
        ),
    ] = None,
    force: Annotated[bool, typer.Option("--force", help="Overwrite existing files.")] = False,
    dir: options.Dir = None,
    trainable: Annotated[
        bool,
        typer.Option(
            "--trainable",
            help="Export only the tensors that training has changed. A PEFT model is written in PEFT's adapter format.",
        ),
    ] = False,
    shard_size: Annotated[
        str,
        typer.Option(
            metavar="SIZE", help="When writing to a folder, split weights that are larger than this into several files."
        ),
    ] = "5GB",
) -> None:
    """Write a run's weights as a plain safetensors file.

    The config that trained those weights is written beside them, as JSON.
    """
    from perdure.export.command import export_weights

    record = read_runs(campaign, dir).named_or_only(run)
    weights, config, step = export_weights(
        record, output, best=best, pin=pin, state=state, force=force, trainable=trainable, shard_size=shard_size
    )
    print(
        printable(f"{record.name}: its {pin or ('best' if best else 'last')} weights, from step {step}"),
        file=sys.stderr,
    )
    print(printable(f"{weights}\n{config}"))
