"""Arguments that several commands share."""

from pathlib import Path
from typing import Annotated

import typer

File = Annotated[Path, typer.Argument(metavar="FILE", help="The campaign file.")]
CampaignPath = Annotated[
    Path, typer.Argument(metavar="CAMPAIGN", help="The campaign file or the script, or its runs directory.")
]
RunName = Annotated[str, typer.Argument(metavar="RUN", help="The run's name or id, or a unique prefix of either.")]
OnlyRun = Annotated[
    str | None,
    typer.Argument(metavar="RUN", help="The run's name or id. You can omit it if the campaign has only one run."),
]
Dir = Annotated[
    Path | None,
    typer.Option(
        "--dir",
        help="The runs directory. The default is runs/NAME beside the file, where NAME is the file's name without its "
        "extension.",
    ),
]
All = Annotated[
    bool,
    typer.Option(
        "--all",
        help="Also include the runs that are not in the plan: those made by fork or --set, and those from before "
        "an edit.",
    ),
]
Json = Annotated[bool, typer.Option("--json", help="Print JSON instead of text.")]
Groups = Annotated[
    list[str] | None,
    typer.Option(metavar="TAG...", help='Select only the experiments whose "groups" key lists one of these tags.'),
]
Experiments = Annotated[list[str] | None, typer.Option(metavar="NAME...", help="Select only these experiments.")]
Folds = Annotated[list[int] | None, typer.Option(metavar="N...", help="Select only these folds, as in --folds 0 1.")]
Seeds = Annotated[list[int] | None, typer.Option(metavar="N...", help="Select only these seeds, as in --seeds 0 1.")]
FillMissing = Annotated[
    bool,
    typer.Option(
        "--fill-missing", help="If a final window lacks snapshots that were never saved, replay the run to get them."
    ),
]
AllowMissing = Annotated[
    bool,
    typer.Option(
        "--allow-missing", help="Exit with status 0 even if a final window lacks snapshots that were never saved."
    ),
]
Set = Annotated[
    list[str] | None,
    typer.Option(
        "--set",
        metavar="KEY=VALUE...",
        help="Override config values, as in --set lr=0.01 steps=100. If the values match a grid point, that "
        "planned run is used. Otherwise an extra run is made. A value is read as TOML or as null, or else as "
        "a string.",
    ),
]
