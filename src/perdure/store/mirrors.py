"""A ledger of what each mirror has of each run. What is still to send follows from that and the run's files."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from perdure import disk
from perdure.config.identity import text_digest
from perdure.errors import Damaged
from perdure.formatting import counted
from perdure.store import files, layout
from perdure.store.history import History
from perdure.store.inbox import read_journal
from perdure.store.layout import CampaignFolder, RunFolder
from perdure.store.metrics import reported_files
from perdure.store.records import Record

HUB, STORE, TENSORBOARD, WANDB = "hub", "store", "tensorboard", "wandb"
KINDS = {HUB: "The Hub", STORE: "The store", TENSORBOARD: "TensorBoard", WANDB: "W&B"}
#: The mirrors that contain whole runs, which can be pulled.
REMOTES = (HUB, STORE)
#: For a script, instead of the key under [mirror].
STORE_VARIABLE = "PERDURE_STORE"


@dataclass(frozen=True, kw_only=True)
class Sent(Record):
    target: str
    #: The run's `stamp` when it was read.
    stamp: str | None
    step: int | None = None
    #: For the Hub and the store: the newest version of the run there, and the hash of its manifest.
    commit: str | None = None
    manifest: str | None = None
    #: For those too: the `optional_parts` of the settings at that time.
    parts: list[str] = field(default_factory=lambda: ["output"])
    #: For W&B: the ids under which it was sent, and has been deleted there.
    deleted: list[str] = field(default_factory=list)


@dataclass(frozen=True, kw_only=True)
class MirrorStatus(Record):
    target: str
    error: str | None = None


def origin(history: History) -> str:
    """Tells a run from one of the same id that was set aside."""
    return text_digest(repr([(start.token, start.time) for start in history.starts[:1]]).encode())[:8]


def stamp(run: RunFolder, *, rows: bool) -> str | None:
    """It changes whenever there is something new to send, and is None while there is nothing."""
    history = History(run)
    marks: list[Any] = [(file.path.parents[1].name, file.path.name) for file in history.checkpoints()[-1:]]
    for folder in (run, *run.evaluations()):
        ended = [attempt.number for attempt in folder.attempts() if disk.exists(attempt / layout.OUTCOME)]
        marks += [(folder.path.name, ended[-1], files.size_of(folder.accepted_file))] if ended else []
    if rows:
        logs = [*(attempt / layout.METRICS for attempt in history.attempts), *reported_files(history)]
        logs += [each / name for each in history.attempts for name in (layout.MEDIA_INDEX, layout.LOOSE_MEDIA_INDEX)]
        marks += filter(None, map(files.size_of, logs))
    else:
        marks += [*sorted(files.names_in(run.inbox)), *(entry.id for entry in read_journal(history))]
    return text_digest(repr([origin(history), marks]).encode()) if marks or run.spec().parent else None


class Ledger:
    """Losing any of it only makes a mirror send again."""

    def __init__(self, campaign: CampaignFolder, kind: str, target: str) -> None:
        self._campaign = campaign
        self.kind = kind
        self.title = KINDS[kind]
        #: For the middle of a sentence.
        self.name = self.title.replace("The ", "the ")
        self.target = target
        self.path = campaign.path / "mirror" / kind
        self.status_file = self.path / "standing.json"

    @classmethod
    def in_use(cls, campaign: CampaignFolder, kind: str) -> "Ledger | None":
        status = cls(campaign, kind, "").status()
        return cls(campaign, kind, status.target) if status else None

    def status(self) -> MirrorStatus | None:
        try:
            return MirrorStatus.read(self.status_file)
        except Damaged:
            return None

    def note(self, error: str | None) -> None:
        if self.status() != (now := MirrorStatus(target=self.target, error=error)):
            files.make_folder(self.path)
            files.write_json(self.status_file, now)

    def sent(self, id: str) -> Sent | None:
        try:
            sent = Sent.read(self.path / f"{id}.json")
        except Damaged:
            return None
        return sent if sent and sent.target == self.target else None

    def record(self, id: str, **details: Any) -> None:
        files.make_folder(self.path)
        files.write_json(self.path / f"{id}.json", Sent(target=self.target, **details))

    def forget(self, is_gone: Callable[[str, Sent], bool]) -> None:
        for id in self._campaign.runs():
            if (sent := self.sent(id)) and is_gone(id, sent):
                self.record(id, stamp=None, manifest=sent.manifest, deleted=sent.deleted)

    def unsent(self, id: str, run: RunFolder) -> str | None:
        """The run's stamp, if the mirror is behind it. A damaged run is always behind."""
        try:
            now = stamp(run, rows=self.kind not in REMOTES)
        except Damaged:
            return "damaged"
        return None if (sent := self.sent(id)) and sent.stamp == now else now

    def behind(self) -> dict[str, str]:
        return {id: now for id, run in self._campaign.runs().items() if (now := self.unsent(id, run))}

    def shortfall(self) -> str | None:
        if not (count := len(self.behind())):
            return None
        status = self.status()
        why = f": {status.error.rstrip('.')}" if status and status.error else ""
        return f"{self.title} is behind on {counted(count, 'run')}{why}."
