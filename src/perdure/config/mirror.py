"""The keys under [mirror]. The comment on each is its description in campaign.schema.json."""

import re
from typing import Annotated

from pydantic import AfterValidator, BaseModel, Field

from perdure.config.text import Duration, matching

_HUB_NAME = r"\b[\w.-]{1,96}\b"
#: Azure's long form, "container@account.dfs.core.windows.net", is the only one in which an @ is no secret.
_BUCKET = r"(s3a?|gs|az|azure|adl|abfss?)://[\w.-]{1,255}|abfss?://[a-z0-9-]{3,63}@[\w.-]{1,255}"
_STORE = re.compile(rf"({_BUCKET}|file://(?=/))(/(?!\.\.?(/|$))[^/\\?#\x00-\x1f]{{1,255}}){{0,50}}")


def _store(text: str) -> str:
    if _STORE.fullmatch(address := text.strip().rstrip("/")):
        return address
    if "@" in text or "?" in text:
        raise ValueError(
            "it must not contain credentials or options. Set them in environment variables such as AWS_ACCESS_KEY_ID"
        )
    hint = ". The address of a server goes in AWS_ENDPOINT_URL" if text.startswith("http") else ""
    raise ValueError(
        f'it should be like "s3://bucket/prefix", "gs://bucket/prefix", "az://container/prefix" or "file:///path"{hint}'
    )


Repository = Annotated[str, matching(rf"(?a)(?!.*(--|\.\.|\.git$)){_HUB_NAME}/{_HUB_NAME}", 'like "user/repo"')]
Project = Annotated[str, matching(r"([\w.-]{1,128}/)?[^/\\#?%:\x00-\x1f]{1,128}", 'like "project" or "team/project"')]


class Mirror(BaseModel, frozen=True):
    #: The Hugging Face Hub repository to copy the runs to, as "user/repo".
    hub: Repository | None = None
    #: The object store to copy the runs to, as "s3://bucket/prefix". Credentials come from the environment.
    store: Annotated[str, AfterValidator(_store)] | None = None
    #: Whether to create the Hub repository as private. Perdure refuses a public one unless this is false.
    private: bool = True
    #: How many checkpoints of each run to keep on the Hub and in the object store.
    keep: int = Field(default=2, ge=1)
    #: Whether to upload each run's output folder, run.folder, to the Hub and the object store.
    output: bool = True
    #: Whether to upload the stored copies of your source files to the Hub and the object store.
    source: bool = False
    #: The most commits that the whole campaign may make on the Hub in one hour.
    commits_per_hour: int = Field(default=100, ge=1)
    #: How many gigabytes of the Hub's quota replaced checkpoints may use.
    history_gb: float = Field(default=50.0, gt=0, allow_inf_nan=False)
    #: Whether to write TensorBoard event files in the runs directory.
    tensorboard: bool = False
    #: The W&B project to log to, as "project" or "team/project".
    wandb: Project | None = None
    #: How long perdure run waits for the mirrors to catch up before it exits. The default is "2m".
    wait: Duration = 120.0
    #: Whether perdure run exits with status 1 if a mirror is still behind after that wait.
    strict: bool = False

    @property
    def optional_parts(self) -> list[str]:
        """The optional parts of a run that are to be uploaded."""
        return [name for name in ("output", "source") if getattr(self, name)]

    @property
    def holds_runs(self) -> bool:
        """Whether there is a mirror to pull from."""
        return bool(self.hub or self.store)
