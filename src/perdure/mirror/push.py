"""The mirror of a `Remote`. Each upload is one run, whole, as of its newest checkpoint."""

import contextlib
import importlib
import shutil
from pathlib import Path

from perdure.config.file import CampaignFile
from perdure.errors import BadInput, Damaged
from perdure.mirror.bundle import Manifest, RunBundle
from perdure.mirror.remote import Remote, Upload
from perdure.mirror.sync import Delay, Destination, Postponed
from perdure.results.record import RunRecord
from perdure.store.layout import CampaignFolder
from perdure.store.mirrors import HUB, STORE, Ledger


class Uploader(Destination):
    def __init__(self, file: CampaignFile, folder: CampaignFolder, ledger: Ledger) -> None:
        super().__init__(file, folder, ledger)
        # Each is imported when it is needed, since each needs its own extra.
        module, name = {HUB: ("branches", "Branches"), STORE: ("bucket", "Bucket")}[ledger.kind]
        self.remote: Remote = getattr(importlib.import_module(f"perdure.mirror.{module}"), name)(self)
        #: Whether to overwrite a remote run that the local run does not continue.
        self._force = False
        self._table = file.settings.mirror
        self._staging = ledger.path / "staging"
        self._opened = False

    def check(self) -> None:
        self.remote.open_for_writing()
        self._opened = True

    def review(self, *, force: bool) -> None:
        self._force, heads = force, self.remote.heads()
        self.ledger.forget(lambda id, sent: sent.commit != heads.get(id) or (force and self._read(id, sent.commit)[1]))
        self.ledger.forget(lambda id, sent: sent.parts != self._table.optional_parts)

    def delay(self, run: RunRecord, *, finishing: bool) -> Delay:
        return self.remote.delay(run, finishing=finishing)

    def send(self, run: RunRecord, stamp: str, *, finishing: bool) -> None:
        shutil.rmtree(self._staging, ignore_errors=True)
        if not self._opened:
            self.check()
        head = self.remote.head(run.id)
        before, is_damaged = self._read(run.id, head)
        try:
            bundle = self._bundle(run, self._staging)
            manifest = bundle.manifest(before, self._table.keep)
            self._refuse_to_lose(run.id, before, manifest)
            upload = Upload(run, head, before, is_damaged, manifest, bundle.files, self._staging / "fetched")
            head = self.remote.write(upload)
        finally:
            shutil.rmtree(self._staging, ignore_errors=True)
        self.record(run.id, stamp, head, manifest)

    def record(self, id: str, stamp: str | None, head: str | None, manifest: Manifest) -> None:
        """Records that the remote and the runs directory now have the same version of the run."""
        parts = self._table.optional_parts
        self.ledger.record(id, stamp=stamp, step=manifest.step, commit=head, manifest=manifest.hashed(), parts=parts)

    def _bundle(self, run: RunRecord, staging: Path) -> RunBundle:
        for _ in range(20):
            shutil.rmtree(staging, ignore_errors=True)
            staging.mkdir()
            with contextlib.suppress(FileNotFoundError):  # The run has just pruned it, and so has a newer one.
                return RunBundle(run, staging, output=self._table.output, source=self._table.source)
        raise Damaged("a file that the run's checkpoint refers to is missing")

    def _read(self, id: str, head: str | None) -> tuple[Manifest | None, bool]:
        """The manifest, and whether that version is damaged. Only `--force` gets past damage."""
        try:
            return None if head is None else self.remote.manifest(id, head), False
        except Damaged as error:
            if self._force:
                return None, True
            if self.remote.head(id) != head:  # Another machine has just replaced that version.
                raise Postponed from None
            raise Damaged(
                f"the copy on {self.ledger.name} is unusable: {error}. Use perdure push --force to replace it"
            ) from None

    def _refuse_to_lose(self, id: str, before: Manifest | None, manifest: Manifest) -> None:
        sent = self.ledger.sent(id)
        if before and not (self._force or manifest.continues(before) or (sent and sent.manifest == before.hashed())):
            raise BadInput(
                f"{self.ledger.name} has a conflicting version of this run, {before.progress_text}. "
                "Use perdure pull --force to take that version, or perdure push --force to replace it"
            )
