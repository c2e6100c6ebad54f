"""Writing an attempt's provenance, which grows as its code imports and reads more."""

import dataclasses
import os
import platform
import sys
import time
from collections.abc import Iterable, Mapping
from pathlib import Path

import psutil

from perdure.config.fingerprints import Sources
from perdure.opened import Openings
from perdure.store import files, layout, source
from perdure.store.layout import RunFolder
from perdure.store.provenance import Launch, Provenance
from perdure.store.source import SourceStore
from perdure.worker.jobs import AttemptJob, TrainJob
from perdure.worker.output import note
from perdure.worker.provenance.git import NO_REPOSITORY, SHARED, Checkout, ask_git
from perdure.worker.provenance.hardware import describe_hardware
from perdure.worker.provenance.packages import IMPORTED
from perdure.worker.provenance.reads import Reads


class Recorder:
    def __init__(
        self, job: AttemptJob, trained: RunFolder, inputs: Iterable[str] = (), *, of_program: bool = False
    ) -> None:
        """`trained` is the run that the attempt trains or evaluates. A program leaves git to its worker."""
        attempt = RunFolder(Path(job.run)).attempt(job.number)
        self._file = attempt / (layout.PROGRAM_PROVENANCE if of_program else layout.PROVENANCE)
        self._job = job
        self._store = SourceStore(trained.campaign)
        self._reads = Reads(job.root, trained.campaign, inputs)
        self._began = time.time()
        self._files: dict[str, str] = {}
        self._left_out: dict[str, str] = {}
        self._data: dict[str, str] = {}
        self._bytes = 0
        self._written: tuple[tuple[object, ...], bool] | None = None
        self.launch = _launch_of(job)
        #: It is replaced and never changed, since the heartbeat's thread reads it.
        self.warnings: list[str] = []
        shared = None if of_program else SHARED.recent(job.root)
        self._is_shared = shared is not None
        self._take(Checkout() if of_program else shared or ask_git(Path(job.root)))
        if job.campaign_file is not None:
            self.add_code({job.campaign_file: job.campaign_text.encode(errors="backslashreplace")})

    def _take(self, checkout: Checkout) -> None:
        self._checkout = checkout
        text = f"no git commit is recorded for this run, since {checkout.problem}. Its source files are still stored"
        if checkout.problem not in (None, NO_REPOSITORY) and text not in self.warnings:
            self._warn(text)

    def add_code(self, contents: Mapping[str, bytes]) -> None:
        """By their paths from the root."""
        for name, content in list(contents.items()):
            if name in self._files or name in self._left_out:
                continue
            if len(content) > source.MAX_FILE_BYTES:
                self._leave_out(name, f"it is over {source.MAX_FILE_BYTES // 10**6} MB, the limit for one file")
            elif len(self._files) >= source.MAX_FILES or self._bytes + len(content) > source.MAX_BYTES:
                limit = f"{source.MAX_FILES:,} files or {source.MAX_BYTES // 10**6} MB"
                self._leave_out(name, f"the source is over {limit}, the limit for one run")
            else:
                self._files[name] = self._store.keep(content)
                self._bytes += len(content)

    def add_reads(self, read: Openings, written: Openings, first_start: float) -> None:
        for name, found in self._reads.new(read, written, first_start):
            if isinstance(found, bytes):
                self.add_code({name: found})
            else:
                self._data[name] = found

    def add_scripts(self, sources: Sources) -> None:
        """Those of a command, before it starts."""
        for name in (os.path.normpath(each["path"]) for each in sources.values() if each["path"]):
            path = Path(self._job.root, name)
            self.add_code({os.path.relpath(path, self._job.root): path.read_bytes()})

    def _leave_out(self, name: str, why: str) -> None:
        if why not in self._left_out.values():
            self._warn(f"no copy of {name} is stored, since {why}. Keep one yourself to reproduce the run")
        self._left_out[name] = why

    def _warn(self, text: str) -> None:
        self.warnings = [*self.warnings, text]
        note(f"perdure: warning: {text}")

    def write(self, device: str, *, trains_here: bool = True, durable: bool = True) -> None:
        """If it has changed. Unless the run `trains_here`, this process's packages say nothing of it."""
        if trains_here:
            IMPORTED.look()
        known = len(self._files), len(self._left_out), len(self._data), len(IMPORTED.folders), device, self.launch
        if self._written is None or known != self._written[0]:
            files.write_json(self._file, self._provenance(device, trains_here), durable=durable)
            self._written = known, durable
        elif durable and not self._written[1]:
            files.sync(self._file)
            files.sync(self._file.parent)
            self._written = known, durable

    def _provenance(self, device: str, trains_here: bool) -> Provenance:
        job = self._job
        paths = [os.path.normpath(os.path.join(job.root, name)) for name in (*self._files, *self._left_out)]
        runs = os.path.join(self._store.campaign, "")
        if self._is_shared and SHARED.predates([*paths, *(os.path.join(job.root, name) for name in self._data)]):
            self._is_shared = False
            self._take(ask_git(Path(job.root)))
        checkout = self._checkout
        provenance = Provenance(
            commit=checkout.commit,
            dirty=checkout.is_dirty(path for path in paths if not path.startswith(runs)),
            remote=checkout.remote,
            no_commit=checkout.problem,
            hardware=describe_hardware(device),
            command=job.typed or sys.orig_argv,
            root=job.root,
            began=psutil.Process().create_time() if self.launch.script else self._began,
            launch=self.launch,
            campaign_file=job.campaign_file,
            files=dict(self._files),
            left_out=dict(self._left_out),
            data=dict(self._data),
        )
        if trains_here:
            provenance = dataclasses.replace(
                provenance,
                python=platform.python_version(),
                packages=dict(sorted(IMPORTED.packages.items())),
                package_paths=[os.path.relpath(folder, job.root) for folder in IMPORTED.added_folders],
                import_paths=_import_paths(paths, job.root),
            )
        return provenance


def _launch_of(job: AttemptJob) -> Launch:
    return Launch(
        threads=job.threads,
        deterministic=job.deterministic,
        processes=job.processes if isinstance(job, TrainJob) else 1,
        gpus=len(job.gpus) * (job.nodes if isinstance(job, TrainJob) else 1),
        preload=job.preload,
        pythonpath=job.pythonpath,
    )


def _import_paths(sources: list[str], root: str) -> list[str]:
    names = {part.partition(".")[0] for path in sources for part in path.split(os.sep)}
    folders = [
        folder
        for name, some in IMPORTED.folders.items()
        if name in names
        for folder in some
        if any(path.startswith(tuple(os.path.join(folder, name) + end for end in (".", os.sep))) for path in sources)
    ]
    return [os.path.relpath(folder, root) for folder in dict.fromkeys(folders)]
