"""W&B's mirror. Online it follows each run; offline, where nobody watches, it writes each whole at its end."""

import contextlib
import heapq
import html
import itertools
import math
import os
import shutil
import time
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from perdure.results.record import is_complete, is_finished, stored

os.environ.setdefault("WANDB_ERROR_REPORTING", "false")  # Its own telemetry, which it sets up at import.
os.environ.setdefault("WANDB_SILENT", "true")

import wandb
from wandb.apis.public.runs import RunNotFoundError

from perdure.config.file import CampaignFile
from perdure.errors import BadInput
from perdure.mirror.scalars import media_tag, numbers, settings, summary
from perdure.mirror.sync import Delay, Destination, Unavailable
from perdure.results.record import RunRecord
from perdure.store import files
from perdure.store.history import History
from perdure.store.layout import CampaignFolder
from perdure.store.media import MediaTail, Medium, has_loop_media, read_image, read_media
from perdure.store.metrics import Row, has_loop_rows, reported_rows
from perdure.store.mirrors import Ledger, origin
from perdure.store.records import State
from perdure.store.tail import RowTail

ANSWER_SECONDS = 30
#: How often to check that a W&B run still exists. The client silently drops the rows of a deleted run.
ASK_SECONDS = 60
#: The service refuses a deleted run's id for good: with 410, or with 409, which the client retries until it times out.
_WAS_DELETED = "previously created and deleted"
MAX_DELETED = 20
_WITH_FILES = (wandb.Image, wandb.Html)

#: Turns off what the client would record about this process, which is not the one that trains.
_NO_PROCESS_RECORDING: dict[str, Any] = {
    "console": "off",
    "disable_code": True,
    "disable_git": True,
    "symlink": False,
    "x_disable_machine_info": True,
    "x_disable_meta": True,
    "x_disable_stats": True,
    "x_save_requirements": False,
}


@contextlib.contextmanager
def _calling() -> Iterator[None]:
    try:
        yield
    except (wandb.Error, TimeoutError) as error:
        raise Unavailable(error) from None


class Tracked:
    """One W&B run. W&B accepts each step only once, so this tracks the step that it has reached."""

    def __init__(self, target: str, run: RunRecord, id: str, folder: Path, *, resume: bool, confirmed: int = 0) -> None:
        """W&B is known to have all files of the steps before `confirmed`."""
        self._confirmed = confirmed
        entity, _, project = target.rpartition("/")
        self.id, self._rows, self._media = id, RowTail(), MediaTail()
        #: Media that have been read, and wait for the rows of their step.
        self._waiting: list[Medium] = []
        self._metrics: set[str] = set()
        self._sent: set[tuple[int, str]] = set()
        #: A medium that came after W&B had gone past its step.
        self.too_late: Medium | None = None
        self._run = wandb.init(
            entity=entity or None,
            project=project,
            id=id,
            name=run.name,
            group=run.experiment,
            config=dict(settings(run)),
            dir=folder,
            resume="allow" if resume else None,
            reinit="create_new",
            settings=wandb.Settings(**_NO_PROCESS_RECORDING, init_timeout=ANSWER_SECONDS),
        )
        self._first = self._next = self._run.step if resume else 0
        self.folder = Path(self._run.dir).parent
        self._path, self._asked_at = f"{self._run.entity}/{self._run.project}/{id}", time.monotonic()

    def is_gone(self, *, now: bool) -> bool:
        """Whether the run was deleted in W&B. Without `now`, asks only every ASK_SECONDS. False if unknown."""
        if not now and time.monotonic() - self._asked_at < ASK_SECONDS:
            return False
        self._asked_at = time.monotonic()
        try:
            wandb.Api(timeout=ANSWER_SECONDS).run(self._path)
        except wandb.Error as error:
            return isinstance(getattr(error, "exc", None), RunNotFoundError)
        return False

    def follow(self, history: History, *, has_ended: bool) -> None:
        """Send what is new. A medium waits until no row of an earlier step can still come.

        A loop writes a step's media after all earlier rows, and before that step's own.
        """
        self._rows.begins_again(history)
        is_loop, complete = has_loop_media(history), math.inf if has_ended else self._next
        self._read_media(history)
        if is_loop:
            complete = max(complete, history.resume_step(), *(medium.step - 1 for medium in self._waiting))
        for rows in self._rows.new_rows(history):
            self._read_media(history)
            self.add(rows, self._take_media(max((row["step"] for row in rows), default=-1)))
        self.add([], self._take_media(complete))

    def _read_media(self, history: History) -> None:
        if self._media.begins_again(history):
            self._waiting = []
        self._waiting += self._media.new_media(history)

    def _take_media(self, last: float) -> list[Medium]:
        due = sorted((medium for medium in self._waiting if medium.step <= last), key=lambda medium: medium.step)
        self._waiting = [medium for medium in self._waiting if medium.step > last]
        return due

    def add(self, rows: Iterable[Row], media: Iterable[Medium]) -> None:
        """A step stays open until a later one comes, so the code after the loop can add to the last."""
        both: list[Iterable[Row | Medium]] = [rows, media]
        for item in heapq.merge(*both, key=_step_of):
            if isinstance(item, Medium):
                self._add_medium(item)
            else:
                self._metrics.update(item)
                if self._next <= item["step"] < 2**63 and (values := numbers(item)):
                    self._run.log(values, step=item["step"])
                    self._next = item["step"]

    def _add_medium(self, medium: Medium) -> None:
        key, tag = (medium.step, medium.name), media_tag(medium, self._metrics)
        is_new = key not in self._sent
        self._sent.add(key)
        if medium.step >= self._next:
            if (shown := _shown(medium)) is not None:
                self._run.log({tag: shown}, step=medium.step)
                self._next = medium.step
        elif is_new and medium.step >= self._first:
            self.too_late = medium
        elif is_new and medium.step >= self._confirmed and isinstance(shown := _shown(medium), _WITH_FILES):
            # A mirror that was killed may have sent the row, and not the file that it names. This sends only the file.
            shown.bind_to_run(self._run, tag, medium.step)

    def finish(self, run: RunRecord | None = None) -> None:
        if run is not None:
            self._run.summary.update(summary(run))
        self._run.finish(int(run is None or run.state not in (State.DONE, State.PRUNED, State.PENDING)))


def _step_of(item: Row | Medium) -> int:
    return item.step if isinstance(item, Medium) else item["step"]


def _shown(medium: Medium) -> Any:
    """None for an image that is lost or damaged."""
    if medium.text is not None:
        page = f'<meta charset="utf-8"><pre style="white-space: pre-wrap">{html.escape(medium.text)}</pre>'
        return wandb.Html(page, inject=False, data_is_not_path=True)
    if medium.path is not None:
        return wandb.Image(str(medium.path)) if read_image(medium.path) else None
    histogram: Any = medium.counts, medium.edges
    return wandb.Histogram(np_histogram=histogram)


def _may_be_setting_up(run: RunRecord, history: History) -> bool:
    """What is logged before a loop stands at step 1 until the loop begins, and then at step 0. W&B cannot move it."""
    if run.state not in (State.RUNNING, State.INTERRUPTED) or has_loop_rows(history) or history.resume_step():
        return False
    return all(row["step"] <= 1 for row in reported_rows(history)) and all(m.step <= 1 for m in read_media(history))


class Tracker(Destination):
    def __init__(self, file: CampaignFile, folder: CampaignFolder, ledger: Ledger) -> None:
        super().__init__(file, folder, ledger)
        self._mode = wandb.setup().settings.mode
        self._open: dict[str, Tracked] = {}
        self._stack = contextlib.ExitStack()

    @property
    def _online(self) -> bool:
        return self._mode not in ("offline", "dryrun")

    def check(self) -> None:
        if self._mode == "disabled":
            raise BadInput(
                'W&B is disabled on this machine. Remove the "wandb" key, or set WANDB_MODE to online or offline.'
            )
        if self._online:
            with _calling():
                try:
                    wandb.login(verify=True)
                except (wandb.errors.UsageError, wandb.errors.AuthenticationError) as error:
                    hint = 'Set WANDB_API_KEY, run "wandb login", or set WANDB_MODE=offline.'
                    raise BadInput(f"there is no valid API key for W&B ({Unavailable(error)}). {hint}") from None

    def review(self, *, force: bool) -> None:
        if not self._online:
            self.ledger.forget(lambda id, sent: not any(self.folder.path.glob(f"wandb/offline-run-*-{id}-*")))

    def delay(self, run: RunRecord, *, finishing: bool) -> Delay:
        return Delay(0 if self._online or finishing or is_complete(run) else 1)

    def send(self, run: RunRecord, stamp: str, *, finishing: bool) -> None:
        history = stored(run).history()
        with _calling():
            whole = self._follow(run, history, finishing) if self._online else self._write(run, self._id(run, history))
        if whole:
            self.ledger.record(run.id, stamp=stamp, step=run.step, deleted=self._deleted(run))

    def _deleted(self, run: RunRecord) -> list[str]:
        return sent.deleted if (sent := self.ledger.sent(run.id)) else []

    def _id(self, run: RunRecord, history: History) -> str:
        """The W&B id. It is the same on every machine, so a machine that has lost its ledger finds the run again."""
        first, deleted = f"{run.id}-{origin(history)}", self._deleted(run)
        ids = itertools.chain([first], (f"{first}-{number}" for number in itertools.count(2)))
        return next(id for id in ids if id not in deleted)

    def _begin(self, run: RunRecord, history: History) -> Tracked:
        files.sweep(self.ledger.path, shared=True)
        while len(self._deleted(run)) < MAX_DELETED:
            id, scratch = self._id(run, history), self._stack.enter_context(files.scratch_folder(self.ledger.path))
            try:
                sent = self.ledger.sent(run.id)
                confirmed = sent.step if sent and sent.step else 0
                return Tracked(self.ledger.target, run, id, scratch, resume=True, confirmed=confirmed)
            except wandb.Error as error:
                if _WAS_DELETED not in str(error):
                    raise
            self.ledger.record(run.id, stamp=None, deleted=[*self._deleted(run), id])
            self.warn_once(f"{run.name} was deleted, so it is uploaded again as {self._id(run, history)}", id)
        raise BadInput(f"this run has been deleted in W&B {MAX_DELETED} times, which is the limit. Use another project")

    def _follow(self, run: RunRecord, history: History, finishing: bool) -> bool:
        """Uploads what is new. Returns whether W&B is known to have the whole run."""
        tracked, goes_on = self._open.pop(run.id, None), run.state == State.RUNNING and not finishing
        if tracked is not None and (tracked.id != self._id(run, history) or tracked.is_gone(now=not goes_on)):
            tracked.finish()
            tracked = None
        tracked = tracked or self._begin(run, history)
        if not _may_be_setting_up(run, history):
            tracked.follow(history, has_ended=is_finished(run) or run.state == State.FAILED)
        if late := tracked.too_late:
            text = f'{run.name} logged "{late.name}" for step {late.step} after a later step, so it is not uploaded'
            self.warn_once(text, f"late-{run.id}")
        if goes_on:
            self._open[run.id] = tracked
            return False
        tracked.finish(run)
        return True

    def _write(self, run: RunRecord, id: str) -> bool:
        files.make_folder(root := self.folder.path / "wandb")
        files.sweep(root)
        with files.scratch_folder(root) as scratch:
            tracked = Tracked(self.ledger.target, run, id, scratch, resume=False)
            tracked.add(run.rows(), read_media(stored(run).history()))
            tracked.finish(run)
            for old in root.glob(f"offline-run-*-{id}"):
                shutil.rmtree(old)
            os.rename(tracked.folder, root / tracked.folder.name)
        return True

    def close(self) -> None:
        with self._stack:
            for tracked in self._open.values():
                tracked.finish()
