"""The Hub's mirror. Each commit is one run, whole, as of its newest checkpoint."""

import contextlib
import shutil
import time
from collections.abc import Sequence
from pathlib import Path

from perdure.config.file import CampaignFile
from perdure.errors import BadInput, Damaged
from perdure.mirror.bundle import MANIFEST, RUN, Manifest, RunBundle
from perdure.mirror.hub import Repository, model_card
from perdure.mirror.sync import Destination
from perdure.results.record import RunRecord, is_complete
from perdure.store import files
from perdure.store.layout import CampaignFolder
from perdure.store.mirrors import Ledger

HOUR = 3600.0


def budget_delay(commits: Sequence[float], now: float, per_hour: int, *, urgent: bool) -> float:
    """Past a tenth of the budget, runs that are still training go at half its pace, and leave the rest to results."""
    recent = sorted(min(at, now) for at in commits if now - at < HOUR)
    delay = recent[-per_hour] + HOUR - now if len(recent) >= per_hour else 0.0
    paced = not urgent and len(recent) >= per_hour / 10
    return max(delay, recent[-1] + 2 * HOUR / per_hour - now) if paced else delay


class Uploader(Destination):
    def __init__(self, file: CampaignFile, folder: CampaignFolder, ledger: Ledger) -> None:
        super().__init__(file, folder, ledger)
        self.repository = Repository(file)
        #: Whether to replace a training on the Hub that this folder's does not go on from.
        self._force = False
        self._table = file.settings.mirror
        self._commits_file = ledger.path / "commits.json"
        self._opened = False

    def check(self) -> None:
        self.repository.open_for_writing()
        self._opened = True

    def review(self, *, force: bool) -> None:
        self._force, heads = force, self.repository.heads()
        self.ledger.forget(lambda id, sent: sent.commit != heads.get(id))

    def _commits(self) -> list[float]:
        with contextlib.suppress(Damaged):
            return [at for at in files.read_json(self._commits_file) or [] if abs(time.time() - at) < HOUR]
        return []

    def delay(self, run: RunRecord, *, finishing: bool) -> float:
        return budget_delay(
            self._commits(), time.time(), self._table.commits_per_hour, urgent=finishing or is_complete(run)
        )

    def send(self, run: RunRecord, stamp: str, *, finishing: bool) -> None:
        staging = self.ledger.path / "staging"
        shutil.rmtree(staging, ignore_errors=True)
        if not self._opened:
            self.check()
        head = self.repository.heads().get(run.id)
        before = self._manifest_at(head)
        try:
            bundle = self._bundle(run, staging)
            manifest = bundle.manifest(before, self._table.keep)
            self._refuse_to_lose(run.id, before, manifest)
            if manifest != before:
                head = self._commit(run, head, before.files if before else {}, bundle, manifest)
        finally:
            shutil.rmtree(staging, ignore_errors=True)
        self.ledger.record(run.id, stamp=stamp, step=manifest.step, commit=head, manifest=manifest.hashed())

    def _bundle(self, run: RunRecord, staging: Path) -> RunBundle:
        for _ in range(20):
            shutil.rmtree(staging, ignore_errors=True)
            staging.mkdir()
            with contextlib.suppress(FileNotFoundError):  # The run has just pruned it, and so has a newer one.
                return RunBundle(run, staging, output=self._table.output)
        raise Damaged("a file that its checkpoint names is missing")

    def _manifest_at(self, head: str | None) -> Manifest | None:
        try:
            return None if head is None else self.repository.manifest(head)
        except Damaged as error:
            if self._force:
                return None
            raise Damaged(f"on the Hub {error}. perdure push --force replaces it") from None

    def _refuse_to_lose(self, id: str, before: Manifest | None, manifest: Manifest) -> None:
        sent = self.ledger.sent(id)
        if before and not (self._force or manifest.goes_on_from(before) or (sent and sent.manifest == before.hashed())):
            raise BadInput(
                f"the Hub has another training of it, {before.progress_text}. perdure pull --force takes that one, and "
                "perdure push --force replaces it"
            )

    def _commit(
        self, run: RunRecord, head: str | None, there: dict[str, str], bundle: RunBundle, manifest: Manifest
    ) -> str:
        add: dict[str, Path | bytes] = {
            f"{RUN}/{name}": path for name, path in bundle.files.items() if there.get(name) != manifest.files[name]
        }
        add |= {"README.md": model_card(run, manifest), MANIFEST: manifest.encoded()}
        delete = [f"{RUN}/{name}" for name in there if name not in manifest.files]
        # It is counted first, since one that times out may have succeeded.
        files.write_json(self._commits_file, [*self._commits(), time.time()])
        return self.repository.commit(
            run.id, head, add, delete, f"{run.state.capitalize()} at step {manifest.progress[1]}"
        )
