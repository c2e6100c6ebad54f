"""The Hub as a `Remote`: a branch for each run, written within the budget of commits and the quota."""

import contextlib
import time
from collections.abc import Iterable, Sequence
from pathlib import Path

from perdure.errors import Damaged
from perdure.mirror.bundle import RUN, Manifest
from perdure.mirror.commits import Commit, changes, commits
from perdure.mirror.hub import Repository, commit_title, model_card
from perdure.mirror.quota import GB, Quota
from perdure.mirror.remote import Upload
from perdure.mirror.sync import Delay, Destination, Postponed, Unavailable
from perdure.results.index import read_folder
from perdure.results.record import RunRecord, is_complete
from perdure.store import files
from perdure.store.records import State

HOUR = 3600.0


def budget_delay(commits: Sequence[float], now: float, per_hour: int, *, urgent: bool) -> float:
    """After 10% of the budget is used, unfinished runs upload at half its rate, to leave room for results."""
    recent = sorted(min(at, now) for at in commits if now - at < HOUR)
    delay = recent[-per_hour] + HOUR - now if len(recent) >= per_hour else 0.0
    paced = not urgent and len(recent) >= per_hour / 10
    return max(delay, recent[-1] + 2 * HOUR / per_hour - now) if paced else delay


class Branches:
    def __init__(self, mirror: Destination) -> None:
        self.repository = Repository(mirror.file)
        self.ledger = ledger = mirror.ledger
        self.warn_once = mirror.warn_once
        self._folder = mirror.folder
        self._table = mirror.file.settings.mirror
        self._commits_file = ledger.path / "commits.json"
        self._quota = Quota(ledger.path / "replaced.json", self._table.history_gb * GB)

    def open_for_writing(self) -> None:
        self.repository.open_for_writing()

    def heads(self) -> dict[str, str]:
        return self.repository.heads()

    def head(self, id: str) -> str | None:
        return self.heads().get(id)

    def place(self, id: str) -> str:
        return f"the branch {self.repository.branch(id)}"

    def manifest(self, id: str, head: str) -> Manifest | None:
        return self.repository.manifest(head)

    def fetch(self, id: str, head: str, name: str, scratch: Path) -> Path | None:
        return self.repository.download(head, f"{RUN}/{name}", scratch)

    def _commits(self) -> list[float]:
        with contextlib.suppress(Damaged):
            return [at for at in files.read_json(self._commits_file) or [] if abs(time.time() - at) < HOUR]
        return []

    def _commit_delay(self, *, urgent: bool) -> float:
        return budget_delay(self._commits(), time.time(), self._table.commits_per_hour, urgent=urgent)

    def delay(self, run: RunRecord, *, finishing: bool) -> Delay:
        delay = Delay(self._commit_delay(urgent=finishing or is_complete(run)), "commits_per_hour")
        sent = self.ledger.sent(run.id)
        # What a run has ended with is always sent, and so is its first checkpoint, which replaces nothing.
        if run.state == State.RUNNING and not finishing and sent is not None and sent.step is not None:
            return max(delay, Delay(self._quota.delay(run.id), "history_gb"))
        return delay

    def write(self, upload: Upload) -> str | None:
        run, head, manifest = upload.run, upload.head, upload.manifest
        begun = self.repository.unfinished(None if upload.replaces_damage else head)
        if manifest != upload.before or begun.changed:
            self._forecast(upload)
            changed = changes(upload.before, begun, manifest)
            paths = {
                name: upload.paths.get(name) or self._fetch_back(upload, name) for name in changed if changed[name]
            }
            parts = commits(changed, paths, begun, manifest, model_card(run, manifest))
            head = self._upload(run, head, manifest, parts)
        return self._bound_history(run.id, head)

    def _fetch_back(self, upload: Upload, name: str) -> Path:
        """A file that is to stay on the branch, but that an unfinished upload has replaced and this folder lacks."""
        path = self.fetch(upload.run.id, upload.head, name, upload.scratch) if upload.head else None
        if path is None:
            raise Damaged(f"{name} is missing on the Hub")
        return path

    def _forecast(self, upload: Upload) -> None:
        manifest = upload.manifest
        if self._table.private and manifest.checkpoints:
            names = (name for name in manifest.checkpoints[-1].files if name in upload.paths)
            sizes = {manifest.files[name]: upload.paths[name].stat().st_size for name in names}
            if warning := self._quota.forecast(sizes, len(read_folder(self._folder).planned), self._table.keep):
                self.warn_once(warning, "forecast")

    def _upload(self, run: RunRecord, head: str | None, manifest: Manifest, parts: Iterable[Commit]) -> str | None:
        replaced = 0
        try:
            for number, part in enumerate(parts):
                if number and self._commit_delay(urgent=True) > 0:
                    raise Postponed
                there = self.repository.sizes(head, [*part.add, *part.delete])
                delete = [name for name in part.delete if name in there]
                # It is counted first, since one that times out may have succeeded.
                files.write_json(self._commits_file, [*self._commits(), time.time()])
                title = commit_title(run, manifest, is_last=part.is_last)
                head = self.repository.commit(run.id, head, part.add, delete, title)
                replaced += sum(there.values())
        finally:
            self._quota.count_upload(run.id, replaced)
        return head

    def _bound_history(self, id: str, head: str | None) -> str | None:
        """Returns the head, which a squash changes."""
        if self._quota.should_squash(id):
            try:
                why_not = self.repository.why_not_to_squash(id)
                if why_not is None:
                    head = self._squash(id)
            except Unavailable as error:  # The run itself has been sent, and its next upload tries again.
                why_not = str(error)
            if why_not is not None:
                self.warn_once(
                    f"the history of the branch {self.repository.branch(id)} was not squashed, since {why_not}. The "
                    "old checkpoints in it count against your quota. Use perdure push --squash to squash it anyway",
                    id,
                )
        if (projection := self._quota.projection(id)) is not None:
            self.warn_once(projection, "projection")
        return head

    def _squash(self, id: str) -> str | None:
        self.repository.squash(id)
        self._quota.count_squash(id)
        return self.head(id)

    def squash_all(self) -> int:
        """Returns the number of branches squashed. Skips unfinished uploads, which need their earlier commits."""
        heads = self.repository.heads()
        whole = [id for id, head in heads.items() if not self.repository.unfinished(head).changed]
        for id in whole:
            head = self._squash(id)
            if (sent := self.ledger.sent(id)) and sent.commit == heads[id]:
                self.ledger.record(
                    id, stamp=sent.stamp, step=sent.step, commit=head, manifest=sent.manifest, parts=sent.parts
                )
        return len(whole)
