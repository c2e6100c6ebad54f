"""The [mirror] table."""

from typing import Annotated

from pydantic import BaseModel, Field

from perdure.config.tables import Duration, matching

_HUB_NAME = r"\b[\w.-]{1,96}\b"
Repository = Annotated[str, matching(rf"(?a)(?!.*(--|\.\.|\.git$)){_HUB_NAME}/{_HUB_NAME}", 'like "user/repo"')]
Project = Annotated[str, matching(r"([\w.-]{1,128}/)?[^/\\#?%:\x00-\x1f]{1,128}", 'like "project" or "team/project"')]


class Mirror(BaseModel, frozen=True):
    #: A repository, as "user/repo".
    hub: Repository | None = None
    #: How the repository is made. A public one is refused unless this is false.
    private: bool = True
    #: Checkpoints that stay on a run's branch.
    keep: int = Field(default=2, ge=1)
    #: Whether run.folder goes to the Hub.
    output: bool = True
    #: The whole campaign's budget on the Hub.
    commits_per_hour: int = Field(default=100, ge=1)
    #: Write event files in the folder of runs.
    tensorboard: bool = False
    #: "project" or "team/project".
    wandb: Project | None = None
    #: How long perdure run waits for the mirrors at its end. By default "2m".
    wait: Duration = 120.0
    #: Whether perdure run exits 1 if a mirror is still behind then.
    strict: bool = False
