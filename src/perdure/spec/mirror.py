"""The [mirror] table."""

from typing import Annotated

from pydantic import BaseModel, Field

from perdure.spec.tables import Duration, matching

_HUB_NAME = r"\b[\w.-]{1,96}\b"
Repository = Annotated[str, matching(rf"(?a)(?!.*(--|\.\.|\.git$)){_HUB_NAME}/{_HUB_NAME}", 'like "user/repo"')]
Project = Annotated[str, matching(r"([\w.-]{1,128}/)?[^/\\#?%:\x00-\x1f]{1,128}", 'like "project" or "team/project"')]


class Mirror(BaseModel, frozen=True):
    hub: Repository | None = None
    private: bool = True
    keep: int = Field(default=2, ge=1)
    output: bool = True
    commits_per_hour: int = Field(default=100, ge=1)
    tensorboard: bool = False
    wandb: Project | None = None
    wait: Duration = 120.0
    strict: bool = False
