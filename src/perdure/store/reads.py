"""The runs that an attempt has read through `perdure.load`. Its result is stale once one of them is trained again."""

import contextlib
import json
import os
from pathlib import Path

from perdure.config.fingerprints import CurrentCode, Source, Sources
from perdure.config.identity import text_digest
from perdure.errors import BadInput, Damaged
from perdure.store import files, layout
from perdure.store.history import read_start
from perdure.store.layout import AttemptFolder, CampaignFolder, RunFolder
from perdure.store.plan import Plan

#: A worker sets it to its attempt's folder, so that the programs which it starts know that too.
ATTEMPT_VARIABLE = "_PERDURE_ATTEMPT"

_PREFIX = "the run "
_ALL = ""


def _training(id: str, run: RunFolder | None) -> str:
    """A token that changes when the run is trained from scratch, and stays the same across resumes."""
    starts = [read_start(attempt) for attempt in run.attempts()[:1]] if run else []
    return " ".join([id, *(f"{start.token}@{start.time!r}" for start in starts)])


def _ids_and_runs(folder: CampaignFolder) -> tuple[dict[str, str], dict[str, RunFolder]]:
    plan = Plan.read(folder.plan_file)
    return {run.name: run.id for variant in (plan.variants if plan else []) for run in variant.runs}, folder.runs()


def _of_all(ids: dict[str, str], runs: dict[str, RunFolder]) -> str:
    return text_digest(" ".join(_training(id, runs.get(id)) for id in ids.values()).encode())


def note_reads(campaign: CampaignFolder, runs: list[tuple[str, str, RunFolder]], *, listed: bool = False) -> None:
    """`runs` has names, ids and folders. `listed` is whether all were asked for, so that a further one counts too."""
    if attempt := os.environ.get(ATTEMPT_VARIABLE):
        others = [run for run in runs if not Path(attempt).is_relative_to(run[2].path)]
        lines = [json.dumps([str(campaign.path), name, _training(id, run)]) + "\n" for name, id, run in others]
        if listed and not Path(attempt).is_relative_to(campaign.path):
            with contextlib.suppress(Damaged):
                lines.append(json.dumps([str(campaign.path), _ALL, _of_all(*_ids_and_runs(campaign))]) + "\n")
        with contextlib.suppress(FileNotFoundError), open(f"{attempt}/{layout.READS}", "a+") as file:
            file.seek(0)
            known = set(file)
            file.write("".join(line for line in lines if line not in known))


def read_by(attempt: AttemptFolder, root: Path) -> Sources:
    """If the file is damaged, they never equal the present runs."""
    lines = files.tail_of(attempt / layout.READS, 1 << 28).splitlines()
    try:
        return {
            _PREFIX + json.dumps([name, os.path.relpath(campaign, root)]): Source(path=None, fingerprint=training)
            for campaign, name, training in map(json.loads, reversed(lines))
        }
    except (TypeError, ValueError):
        return {f"an unknown run ({layout.READS} is damaged)": Source(path="", fingerprint="lost")}


def describe_source(name: str) -> str:
    if not name.startswith(f"{_PREFIX}["):
        return name
    run, place = json.loads(name.removeprefix(_PREFIX))
    return f"the runs in {place}" if run == _ALL else f"the run {run} in {place}"


def read_campaigns(sources: Sources) -> dict[str, str]:
    """By the name of each source that is a run, or all of a campaign's: that campaign's folder, from the root."""
    return {name: json.loads(name.removeprefix(_PREFIX))[1] for name in sources if name.startswith(f"{_PREFIX}[")}


def read_ids(sources: Sources) -> set[str]:
    """The ids of the runs that were read."""
    return {sources[name]["fingerprint"].partition(" ")[0] for name in read_campaigns(sources)}


class CurrentSources(CurrentCode):
    """Also checks the runs of other campaigns. A run that can no longer be found counts as unchanged."""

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
                if place not in self._campaigns:
                    self._campaigns[place] = _ids_and_runs(CampaignFolder(self._root / place))
                ids, runs = self._campaigns[place]
                id = ids.get(run_name, then.partition(" ")[0])
                if run_name == _ALL and ids:
                    self._trainings[name, then] = _of_all(ids, runs)
                elif run_name in ids or id in runs:
                    self._trainings[name, then] = _training(id, runs.get(id))
        return self._trainings[name, then]
