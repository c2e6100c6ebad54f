"""Judging a model by its two runs: one that was uninterrupted, and one that was killed."""

from perdure.doctor.campaign import KILLED_IN, SAVED_AT, STEPS
from perdure.doctor.report import Check
from perdure.formatting import listing
from perdure.results.record import RunRecord, stored
from perdure.store import files, layout
from perdure.store.records import Cause, State

REPORT_IT = "Please report this as a bug, and include all of this output."
LOG_LINES = 6

_FIXES: dict[str | None, str] = {
    Cause.MEMORY: "The models need under 1 GB. Check what else uses the memory, or raise memory under [slurm].",
    Cause.HUNG: "Look for a GPU that has stopped answering, or a firewall between the nodes.",
    Cause.CONFIG: "",  # Such an error says how to fix it.
}


def unfinished(name: str, run: RunRecord, said: list[str]) -> Check:
    """`said` has the errors that have been shown with their logs, and gets this one."""
    error = run.error or f"the run did not finish, and is {run.state} at step {run.step}"
    if error in said:
        return Check.failed(name, "failed in the same way as above", "")
    said.append(error)
    folder = stored(run).folder
    log = files.tail(folder.attempt(run.attempts) / layout.LOG, 2000) if folder and run.attempts else b""
    lines = [line for line in log.decode(errors="replace").splitlines() if not line.startswith("perdure: failed")]
    fix = _FIXES.get(
        run.cause, "If plain PyTorch fails there too, repair its installation. Otherwise please report this."
    )
    return Check.failed(name, "\n".join([error, *lines[-LOG_LINES:]]), fix)


def compare(name: str, uninterrupted: RunRecord, killed: RunRecord, said: list[str], *, deterministic: bool) -> Check:
    for run in (uninterrupted, killed):
        if run.state != State.DONE:
            return unfinished(name, run, said)
    if not killed.resumes:
        return Check.failed(
            name, f"after a kill in step {KILLED_IN}, the run did not resume from its checkpoint", REPORT_IT
        )
    rows = zip(uninterrupted.metrics(), killed.metrics(), strict=False)
    differs_at = next((ours["step"] for ours, theirs in rows if repr(ours) != repr(theirs)), None)
    if differs_at is None and uninterrupted.digest == killed.digest and len(killed.metrics()) == STEPS:
        precision = (uninterrupted.results or {})["precision"]
        found = f"killed in step {KILLED_IN} and resumed from step {SAVED_AT}: identical results in {precision}"
        return Check.ok(name, f"{found} ({str(killed.digest)[:8]})")
    where = f"from step {differs_at}" if differs_at else "in their final state"
    if len(machines := _machines(uninterrupted, killed)) > 1:
        found = f"two runs differ {where}, and their attempts had different hardware: {listing(machines, between='; ')}"
        fix = "Select one kind of hardware with CUDA_VISIBLE_DEVICES, Slurm's --constraint or a resource under [ray]."
    elif differs_at is not None and differs_at <= SAVED_AT:
        found = f"two runs differ {where}, before any kill, so this device is not deterministic"
        fix = f"Try another device or another version of torch. {REPORT_IT}"
    else:
        found = f"two runs agree until one is resumed from step {SAVED_AT}, and differ {where}"
        fix = f"Do not count on exact resumes of such a model here. {REPORT_IT}"
    found = "\n".join([found, *killed.warnings])
    return Check.failed(name, found, fix if deterministic else "Set deterministic = true under [resources].")


def _machines(*runs: RunRecord) -> list[str]:
    used = (start.environment for run in runs for start in stored(run).history().starts)
    return sorted({f"{each.get('device')} on {each.get('processor')}" for each in used})
