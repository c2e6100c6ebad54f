"""A driver's side of its mirrors. Each is a process of its own, which can hang or die without harm to any run."""

import contextlib
import importlib.util
import json
import os
import shlex
import signal
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Self

from perdure.campaign.mirror_process import MirrorProcess, ServedMirror
from perdure.config.file import CampaignFile, from_flags, parse_campaign
from perdure.config.mirror import Mirror
from perdure.errors import BadInput
from perdure.formatting import missing_extra
from perdure.results.record import RunRecord, is_finished
from perdure.scheduler.signals import DriverSignals
from perdure.store.layout import CampaignFolder
from perdure.store.mirrors import HUB, KINDS, REMOTES, STORE, STORE_VARIABLE, TENSORBOARD, WANDB, Ledger

if TYPE_CHECKING:
    from perdure.campaign.session import Session

_PACKAGES = {HUB: "huggingface_hub", STORE: "obstore", TENSORBOARD: "tensorboard", WANDB: "wandb"}


def campaign_of_script(path: Path) -> CampaignFile | None:
    """A campaign that has the script as its command, for the mirror. None unless PERDURE_STORE is set."""
    if not (address := os.environ.get(STORE_VARIABLE, "").strip()):
        return None
    store = from_flags(Mirror, {"store": address}, {"store": STORE_VARIABLE}).store
    command, store = (json.dumps(each, ensure_ascii=False) for each in ([path.name], store))
    return parse_campaign(path, f"command = {command}\nmirror.store = {store}\n".encode())


def _setting(file: CampaignFile, key: str = "") -> str:
    return STORE_VARIABLE if file.is_script else f"[mirror] {key}".strip()


def refusal(file: CampaignFile, why: object) -> BadInput:
    return file.error(f"{_setting(file)}: {why}")


def ledgers(file: CampaignFile, folder: CampaignFolder) -> list[Ledger]:
    """The ledgers of the mirrors that the file asks for. Raises `BadInput` for a missing extra."""
    table = file.settings.mirror
    events = "events" if table.tensorboard else None
    targets = {HUB: table.hub, STORE: table.store, TENSORBOARD: events, WANDB: table.wandb}
    for kind in (kind for kind, target in targets.items() if target):
        if importlib.util.find_spec(_PACKAGES[kind]) is None:
            raise file.error(missing_extra(_setting(file, kind), kind))
    return [Ledger(folder, kind, target) for kind, target in targets.items() if target]


def has_work_here(run: RunRecord) -> bool:
    """Whether the run has local progress. If not, it would start from step 0, though a mirror may have it."""
    return bool(is_finished(run) or run.checkpoints or (run.step and run.steps is None))


@contextlib.contextmanager
def mirrored(session: "Session", shown: str) -> Iterator[None]:
    """Serve the mirrors beside a command that only adds to runs that are here, and so need not fetch any."""
    with contextlib.ExitStack() as stack:
        try:
            mirrors = stack.enter_context(Mirrors(session.file, session.folder, session.progress.say))
        except BadInput as error:
            session.progress.say(f"warning: the mirrors will not be updated. {error}")
        else:
            stack.enter_context(mirrors.serving(session.signals, shown))
        yield


class Mirrors:
    def __init__(self, file: CampaignFile, folder: CampaignFolder, say: Callable[[str], None]) -> None:
        self._file = file
        self._folder = folder
        self._say = say
        self._ledgers = ledgers(file, folder)
        self._served: list[ServedMirror] = []
        #: Whether a pull failed, so that the Hub or the store may have runs that are missing here.
        self.unreadable = False
        self.behind = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        for mirror in self._served:
            mirror.close()

    def open(self, *, pull: bool, only: str | None = None) -> None:
        """Check the credentials, and fetch the runs that the mirrors have, or `only` one. Raises `BadInput`."""
        arguments = ["pull" if pull else "check", *([only] if only else [])]
        for ledger in (ledger for ledger in self._ledgers if ledger.kind != TENSORBOARD):
            with contextlib.closing(MirrorProcess(self._file, self._folder, ledger.kind, *arguments)) as process:
                for kind, text in process.answers():
                    if kind == "refused":
                        raise refusal(self._file, text)
                    self._say(text)
                self.unreadable |= process.wait() != 0 and pull and ledger.kind in REMOTES

    @contextlib.contextmanager
    def serving(self, signals: DriverSignals, shown: str) -> Iterator[None]:
        self.begin()
        try:
            yield
        finally:
            self.finish(signals, shlex.quote(shown))

    def begin(self) -> None:
        for kind in KINDS.keys() - {ledger.kind for ledger in self._ledgers}:
            Ledger(self._folder, kind, "").status_file.unlink(missing_ok=True)
        for ledger in self._ledgers:
            ledger.note(None)
            self._served.append(ServedMirror(self._file, self._folder, ledger, self._say))

    def finish(self, signals: DriverSignals, shown: str) -> None:
        """Give them a bounded time to catch up, also after a signal, when the machine may be about to vanish."""
        began, before, told = time.monotonic(), len(signals.seen), False
        for mirror in self._served:
            mirror.finish()
        while not all(mirror.has_ended for mirror in self._served):
            waited = time.monotonic() - began
            if waited >= self._file.settings.mirror.wait or signals.at_once or signal.SIGINT in signals.seen[before:]:
                break
            if waited > 3 and not told:
                told = True
                self._say(
                    "Waiting for the mirrors. Press Ctrl-C to exit now, and upload the rest later with perdure push."
                )
            time.sleep(0.05)
        for text in filter(None, map(Ledger.shortfall, self._ledgers)):
            self.behind = True
            self._say(f"{text} To try again, run perdure push {shown}")
        if len(signals.seen) > before == 0:
            signals.check()
