"""The keys of [slurm]. The comment on each is its description in campaign.schema.json."""

import math
import re
from typing import Annotated, Any, Self

from pydantic import AfterValidator, BaseModel, Field, PlainValidator, model_validator

from perdure.config.text import PositiveDuration, Text, matching, parse_duration, positive

MAX_WARNING = 18 * 3600
_CLOCK = re.compile(r"(?:(\d{1,4})-)?(\d{1,5}):(\d\d):(\d\d)")
#: Perdure sets these itself.
_OWN_OPTION = re.compile(
    "array|chdir|clusters|cpus-per-task|dependency|error|job-name|kill-on-invalid-dep|no-requeue|nodes|ntasks|"
    "open-mode|output|parsable|requeue|signal|test-only|wait|wrap"
)

Name = Annotated[str, matching(r"[\w.,@+-]{1,200}", "a name of letters, digits and . , @ + - _")]


def parse_minutes(text: Any) -> int:
    """Whole minutes, from a duration or from Slurm's own "days-hours:minutes:seconds"."""
    if isinstance(text, str) and (clock := _CLOCK.fullmatch(text)):
        days, hours, minutes, seconds = (int(part or 0) for part in clock.groups())
        text = f"{days}d{hours}h{minutes}m{seconds}s"
    try:
        return math.ceil(positive(parse_duration(text)) / 60)
    except ValueError:
        raise ValueError('it should be a duration such as "30m" or "4h", or "1-12:00:00"') from None


def _memory(text: Any) -> str:
    if not isinstance(text, str) or not (size := re.fullmatch(r"(\d{1,9}) ?([KMGT])(?:I?B)?", text.upper())):
        raise ValueError('it should be a size such as "16G" or "500M"')
    return size[1] + size[2]


def _option(text: str) -> str:
    if not (option := re.fullmatch(r"""--([a-z][a-z-]*)(?:=[^\x00-\x1f\x7f"'\\]{1,1000})?""", text)):
        raise ValueError(
            'it should be one option in its long form, such as "--qos=high", without quotes or backslashes'
        )
    if _OWN_OPTION.fullmatch(option[1]):
        key = {"cpus-per-task": "cores", "nodes": "nodes", "ntasks": "processes"}.get(option[1])
        raise ValueError(
            f"Perdure sets --{option[1]} itself. Remove it" + (f', and set "{key}" under [resources]' if key else "")
        )
    return text


class Slurm(BaseModel, frozen=True):
    #: The partition to submit jobs to, as for sbatch --partition.
    partition: Name | None = None
    #: The account to charge, as for sbatch --account.
    account: Name | None = None
    #: The time limit of one job, as a duration or as "1-12:00:00". A run may take longer than one job.
    time: Annotated[int | None, PlainValidator(parse_minutes, json_schema_input_type=str)] = None
    #: The memory for one job, such as "32G".
    memory: Annotated[str | None, PlainValidator(_memory, json_schema_input_type=str)] = None
    #: Lines of bash that each job runs first, in the campaign's folder.
    setup: list[Text] = []
    #: More options for sbatch, such as "--qos=high".
    options: list[Annotated[str, AfterValidator(_option)]] = []
    #: The most jobs that may run at a time.
    max_jobs: int | None = Field(default=None, ge=1)
    #: How many runs each job trains. Raise it for short runs.
    pack: int = Field(default=1, ge=1)
    #: How long before the time limit a run is told to save. The default is "2m", or a quarter of time if that is less.
    warning: PositiveDuration | None = None

    @model_validator(mode="after")
    def _agree(self) -> Self:
        if self.warning and self.warning >= min(MAX_WARNING, 60 * (self.time or math.inf)):
            raise ValueError('"warning" comes before the time limit, so it must be shorter than "time", and than 18h')
        return self

    @property
    def warning_seconds(self) -> int:
        return math.ceil(self.warning or min(120, 15 * (self.time or math.inf)))
