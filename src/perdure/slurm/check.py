"""The node check: a short job that tests a node before the first runs start. Its result is kept in files."""

from dataclasses import dataclass
from pathlib import Path

from perdure.slurm.client import SlurmJob
from perdure.slurm.shared_disk import is_there
from perdure.store.files import tail


@dataclass(frozen=True)
class Check:
    #: `slurm/` in the runs directory.
    folder: Path
    name: str
    marker_name: str

    @property
    def log(self) -> Path:
        return self.folder / f"{self.name}.log"

    @property
    def marker(self) -> Path:
        """The file that the check writes if it passes."""
        return self.folder / self.marker_name

    def problem(self, job: SlurmJob | None) -> str | None:
        """Why it has failed, if it has. `job` is None once Slurm has forgotten it."""
        if job is None and is_there(self.marker):
            return None
        if job is not None and (job.is_live or job.state in ("COMPLETED", "CANCELLED")):
            return None
        if is_there(self.log):
            lines = tail(self.log, 4096).decode(errors="replace").strip().splitlines()
            # When a task fails, srun adds lines of its own.
            own = [line for line in lines if not line.startswith(("srun: ", "slurmstepd"))] or lines
            return (
                f"a job cannot start on the nodes: {own[-1][-300:] if own else 'a setup line failed'} (see {self.log})"
            )
        unless = "" if job else "the node check left no log. Either it was cancelled, or "
        return (
            f"{unless}the nodes cannot see or write to {self.folder.parent}. Keep the campaign and its runs on a file "
            "system that the nodes share"
        )
