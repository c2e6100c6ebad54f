"""Keeping one mirror up to date with a campaign."""

import abc
import contextlib
import importlib
import math
import os
import re
import time
from collections.abc import Callable
from typing import NamedTuple

import filelock

from perdure.config.file import CampaignFile
from perdure.errors import BadInput, Damaged
from perdure.results.index import read_folder
from perdure.results.record import RunRecord, is_finished
from perdure.scheduler.policy import backoff
from perdure.store import files
from perdure.store.layout import CampaignFolder
from perdure.store.mirrors import REMOTES, TENSORBOARD, WANDB, Ledger

LOOK_SECONDS = 0.5
#: Consecutive failures before a warning. A single failure is not worth one.
FAILURES_TO_WARN = 2


class Unavailable(Exception):
    """A failure of the service that may be temporary. The message contains no secret."""

    def __init__(self, error: object, seconds: float = 0.0, secret: str | None = None) -> None:
        text = re.sub(r"\?\S+", "", " ".join(str(error).split()))  # A signed address is a secret too.
        for value in filter(None, (secret, os.environ.get("HF_TOKEN"), os.environ.get("WANDB_API_KEY"))):
            text = text.replace(value.strip(), "[token]") if value.strip() else text
        super().__init__(text[:300] or type(error).__name__)
        #: How long the service has asked clients to wait.
        self.seconds = seconds


class Unwritable(BadInput):
    """The mirror accepts no uploads. It can still be read, so training does not risk repeating its runs."""


class Postponed(Exception):
    """Retry the upload when `delay` allows: only a part was sent, or another machine uploaded first."""


class Delay(NamedTuple):
    seconds: float = 0.0
    #: The key under [mirror] whose limit causes the delay, if any.
    key: str = ""

    @property
    def reason(self) -> str:
        if self.seconds == math.inf:
            return f"the next upload is when the run stops, to stay within {self.key}"
        form = "%H:%M" if self.seconds < 12 * 3600 else "%a %H:%M"
        when = time.strftime(form, time.localtime(time.time() + self.seconds))
        return f"the next upload is at {when}, to stay within {self.key}"


class Destination(abc.ABC):
    def __init__(self, file: CampaignFile, folder: CampaignFolder, ledger: Ledger) -> None:
        self.file = file
        self.folder = folder
        self.ledger = ledger
        #: Shows the user a line.
        self.say: Callable[[str], None] = lambda text: None
        self._warned: set[str] = set()

    def warn_once(self, text: str, about: str) -> None:
        if about not in self._warned:
            self._warned.add(about)
            self.say(f"warning: {self.ledger.title}: {text}.")

    def check(self) -> None:  # noqa: B027 - not all have credentials
        """Raises `BadInput` if uploads can never work, and `Unavailable` if that cannot be checked now."""

    @abc.abstractmethod
    def review(self, *, force: bool) -> None:
        """Called at the start. Drops the ledger's entries for runs that were deleted or changed in the mirror."""

    def delay(self, run: RunRecord, *, finishing: bool) -> Delay:
        """How long to wait before this run may be uploaded."""
        return Delay()

    @abc.abstractmethod
    def send(self, run: RunRecord, stamp: str, *, finishing: bool) -> None:
        """Raises `Unavailable`, or `BadInput` if trying again would not help."""

    def close(self) -> None:  # noqa: B027
        """Called only after a clean finish. A mirror may instead be killed at any moment."""


def mirror_of(file: CampaignFile, folder: CampaignFolder, ledger: Ledger, say: Callable[[str], None]) -> Destination:
    """Imports the mirror's module on demand, because each needs its own extra."""
    homes = dict.fromkeys(REMOTES, "push.Uploader") | {TENSORBOARD: "tensorboard.EventFiles", WANDB: "wandb.Tracker"}
    module, _, name = homes[ledger.kind].partition(".")
    mirror: Destination = getattr(importlib.import_module(f"perdure.mirror.{module}"), name)(file, folder, ledger)
    mirror.say = say
    return mirror


class MirrorSync:
    def __init__(self, mirror: Destination, say: Callable[[str], None] = lambda text: None) -> None:
        self._mirror = mirror
        self._ledger = mirror.ledger
        self._say = say
        #: By run: its stamp when it was refused, and why.
        self._refused: dict[str, tuple[str, str]] = {}
        self._tried: dict[str, float] = {}
        #: Consecutive failures; the runs whose last upload failed; and until when the service has asked us to wait.
        self._failures = 0
        self._failed: set[str] = set()
        self._quiet_until = 0.0

    def serve(self, finishing: Callable[[], bool], tries: int | None = None) -> None:
        """Uploads until `finishing`, then sends what is left and returns. Gives up after `tries` failures in a row."""
        files.make_folder(self._ledger.path)
        lock, left = filelock.FileLock(self._ledger.path / "lock"), None
        while tries is None or self._failures < tries:
            began, last = time.monotonic(), finishing()
            behind = {id: at for id, at in self._ledger.behind().items() if self._refused.get(id, [""])[0] != at}
            if last:
                if left is None:  # The final wait is short, so reset the back-off.
                    left, self._failures = set(behind), 0
                left &= set(behind)
                if not left:
                    break
            pause = max(LOOK_SECONDS, 10 * (time.monotonic() - began))  # It takes a tenth of a core at most.
            with contextlib.suppress(filelock.Timeout):  # Another driver's mirror serves the campaign.
                if behind and (lock.is_locked or lock.acquire(blocking=False)):
                    sent, rest = self._send(behind if left is None else {id: behind[id] for id in left}, last)
                    left, pause = left and left - sent, rest or (0 if last and sent else pause)
            until = time.monotonic() + pause
            while time.monotonic() < max(self._quiet_until, until if finishing() == last else 0):
                time.sleep(0.05)
        self._mirror.close()
        lock.release()

    def _send(self, behind: dict[str, str], finishing: bool) -> tuple[set[str], float]:
        """Sends finished runs first, then those that waited longest. Returns the ids sent and the seconds to wait."""
        sent: set[str] = set()
        waits: list[Delay] = []
        campaign = read_folder(self._mirror.folder)
        runs = [campaign.on_disk(id) for id in behind if id in campaign.run_folders]
        runs.sort(key=lambda run: (run.id in self._failed, not is_finished(run), self._tried.get(run.id, 0)))
        for run in runs:
            if (delay := self._mirror.delay(run, finishing=finishing)).seconds > 0:
                if finishing:
                    self._note(delay.reason)
                    return sent, min(delay.seconds, 60)
                waits.append(delay)
                continue
            self._tried[run.id] = time.monotonic()
            try:
                # Read the run again: it may have advanced while others were uploaded.
                if stamp := self._ledger.unsent(run.id, campaign.run_folders[run.id]):
                    self._mirror.send(campaign.on_disk(run.id), stamp, finishing=finishing)
            except Postponed:
                continue
            except (BadInput, Damaged) as error:
                self._refused[run.id] = behind[run.id], f"{run.name}: {error}"
                if not finishing:  # At the end, the summary reports it instead.
                    self._mirror.warn_once(f"{run.name} was not uploaded: {str(error).rstrip('.')}", str(error))
            except (Unavailable, OSError) as error:
                self._failures += 1
                self._failed.add(run.id)  # So that a run that always fails does not block the others.
                self._quiet_until = time.monotonic() + getattr(error, "seconds", 0)
                self._note(str(error))
                if self._failures == FAILURES_TO_WARN and not finishing:
                    self._mirror.warn_once(f"{error}. Training continues, and the mirror keeps retrying", "unavailable")
                return sent, backoff(self._failures)
            else:
                self._refused.pop(run.id, None)
            sent.add(run.id)
            self._failed.discard(run.id)
            self._failures = 0
            self._note(next((why for _, why in self._refused.values()), None), quietly=True)
        if waits and min(waits).key and not (self._refused or self._failed):
            self._note(min(waits).reason, quietly=True)
        return sent, 0

    def _note(self, error: str | None, *, quietly: bool = False) -> None:
        with contextlib.suppress(OSError):  # A full disk.
            if error and not quietly and (status := self._ledger.status()) and status.error != error:
                self._say(error)
            self._ledger.note(error)
