"""Finding the run that another comes after."""

from pathlib import Path

from perdure.store.layout import CampaignFolder, RunFolder
from perdure.store.reads import note_reads
from perdure.store.records import Cause, Spec, State
from perdure.worker.jobs import TrainJob
from perdure.worker.work import Failure


def find_parent(job: TrainJob, spec: Spec) -> RunFolder | None:
    """The attempt counts as having read it, and the run that an experiment's fork has branched off from."""
    after = spec.identity.after
    trunk = spec.parent["id"] if spec.parent and spec.identity.last_step else None
    if after is None and trunk is None:
        return None
    campaign = CampaignFolder(Path(job.campaign or RunFolder(Path(job.run)).campaign))
    runs = campaign.runs()
    note_reads(campaign, [(id, id, runs[id]) for id in (after, trunk) if id in runs and id is not None])
    if after is None:
        return None
    outcome = runs[after].latest_outcome() if after in runs else None
    if outcome is None or outcome.state is not State.DONE:
        raise Failure(f"the parent run, {after}, is not done. Train it first with perdure run", Cause.CONFIG)
    return runs[after]
