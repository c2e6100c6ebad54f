"""The runs that an attempt has read through `perdure.load`. Its result is stale once one of them is trained anew."""

import contextlib
import json
import os
from pathlib import Path

from perdure.config.fingerprints import CurrentCode, Source, Sources
from perdure.errors import BadInput, Damaged
from perdure.store import files, layout
from perdure.store.history import read_start
from perdure.store.layout import AttemptFolder, CampaignFolder, RunFolder
from perdure.store.plan import Plan

#: A worker sets it to its attempt's folder, so that the programs which it starts know that too.
ATTEMPT_VARIABLE = "_PERDURE_ATTEMPT"

_PREFIX = "the run "


def _training(id: str, run: RunFolder | None) -> str:
    """It differs for each training of a run, and stays through resumes."""
    starts = [read_start(attempt) for attempt in run.attempts()[:1]] if run else []
    return " ".join([id, *(f"{start.token}@{start.time!r}" for start in starts)])


def note_reads(campaign: CampaignFolder, runs: list[tuple[str, str, RunFolder]]) -> None:
    """`runs` has names, ids and folders. Outside an attempt, this does nothing."""
    if attempt := os.environ.get(ATTEMPT_VARIABLE):
        others = [run for run in runs if not Path(attempt).is_relative_to(run[2].path)]
        lines = [json.dumps([str(campaign.path), name, _training(id, run)]) + "\n" for name, id, run in others]
        with contextlib.suppress(FileNotFoundError), open(f"{attempt}/{layout.READS}", "a+") as file:
            file.seek(0)
            known = set(file)
            file.write("".join(line for line in lines if line not in known))


def read_by(attempt: AttemptFolder, root: Path) -> Sources:
    lines = files.tail_of(attempt / layout.READS, 1 << 28).split(b"\n")[:-1]
    return {
        _PREFIX + json.dumps([name, os.path.relpath(campaign, root)]): Source(path=None, fingerprint=training)
        for campaign, name, training in map(json.loads, reversed(lines))
    }


def describe_source(name: str) -> str:
    return _PREFIX + " in ".join(json.loads(name.removeprefix(_PREFIX))) if name.startswith(f"{_PREFIX}[") else name


class CurrentSources(CurrentCode):
    """Also the runs of other campaigns. One that can no longer be found has not been trained anew."""

    def __init__(self, root: Path | None, planned: Sources) -> None:
        super().__init__(root, planned)
        self._campaigns: dict[str, tuple[dict[str, str], dict[str, RunFolder]]] = {}
        self._trainings: dict[tuple[str, str], str] = {}

    def _fingerprint(self, name: str, recorded: Source) -> str:
        then = recorded["fingerprint"]
        if self._root is None or not name.startswith(f"{_PREFIX}["):
            return super()._fingerprint(name, recorded)
        if (name, then) not in self._trainings:
            self._trainings[name, then] = then
            with contextlib.suppress(BadInput, Damaged, OSError):
                run_name, place = json.loads(name.removeprefix(_PREFIX))
                ids, runs = self._campaign(self._root, place)
                id = ids.get(run_name, then.partition(" ")[0])
                if run_name in ids or id in runs:
                    self._trainings[name, then] = _training(id, runs.get(id))
        return self._trainings[name, then]

    def _campaign(self, root: Path, place: str) -> tuple[dict[str, str], dict[str, RunFolder]]:
        if place not in self._campaigns:
            folder = CampaignFolder(root / place)
            plan = Plan.read(folder.plan_file)
            ids = {run.name: run.id for variant in (plan.variants if plan else []) for run in variant.runs}
            self._campaigns[place] = ids, folder.runs()
        return self._campaigns[place]
