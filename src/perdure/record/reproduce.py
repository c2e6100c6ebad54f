"""`perdure reproduce`: a run trained again from its stored source, and compared with what it was."""

import contextlib
import math
import tempfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from perdure.campaign.differences import Comparer, by_object
from perdure.campaign.verify import Verification
from perdure.engines.devices import gpu_slots, visible_gpus
from perdure.errors import BadInput, Damaged
from perdure.formatting import listing
from perdure.record import changes
from perdure.record.checkout import MAX_LOOKED_AT, ScratchCheckout, present_root
from perdure.record.retraining import Retraining, Unfinished, distinct
from perdure.record.source import gaps
from perdure.record.stored import Span, spans_of
from perdure.results.index import RunIndex
from perdure.results.record import RunRecord, stored
from perdure.scheduler.progress import Progress
from perdure.scheduler.signals import DriverSignals
from perdure.store.exactness import Exactness, read_checked
from perdure.store.forks import rows_up_to
from perdure.store.history import History
from perdure.store.layout import CampaignFolder
from perdure.store.provenance import made_by
from perdure.store.reads import read_campaigns
from perdure.store.records import State
from perdure.training.checkpoint.file import read_followers, read_saved
from perdure.training.state.digest import part_hashes

_NO_DIFFERENCE = "The packages, inputs and hardware here match the run's record."
_DATA_HINT = "If a file was missing, pass it with --data, or pass the project's current location with --root."


def reproduce(
    index: RunIndex,
    run: RunRecord,
    steps: int | None,
    root: Path | None,
    data: Sequence[str],
    say: Callable[[str], None],
) -> Verification:
    spans, history = spans_of(run), stored(run).history()
    limit = _limit(run, history, steps)
    # First, since a run that is training replaces its checkpoints.
    state = _state_at(history, limit)
    if limit != math.inf and state is None and not any(row["step"] for row in rows_up_to(history, limit)):
        saved = listing(dict.fromkeys(each.step for each in history.checkpoints()))
        raise BadInput(
            f"{run.name} has logged nothing up to step {limit}, so there is nothing to compare. "
            f"Pass --steps with a step that has a checkpoint: {saved}."
        )
    spans = [span for span in spans if span.made.first < limit]
    root = present_root(spans[0], index.plan.find_root(index.file) if index.plan and index.file else None, root)
    with (
        Progress(bars=False) as progress,
        DriverSignals() as signals,
        tempfile.TemporaryDirectory(prefix="perdure-reproduce-", ignore_cleanup_errors=True) as scratch,
    ):
        checkout, gpus = ScratchCheckout(Path(scratch, "code").resolve(), spans, root), _gpus_for(spans[-1])
        _fill(checkout, history, spans, data)
        differences = list(dict.fromkeys(_differences(history, spans, checkout, root, gpus)))
        say(f"{run.name} was trained from {spans[-1].commit_text()}.")
        say("\n- ".join(["Differences from the run's record:", *differences]) if differences else _NO_DIFFERENCE)
        parts = distinct(spans, every_resume=run.exactness in (Exactness.AT_RISK, Exactness.DIFFERS))
        until = "" if limit == math.inf else f" to step {limit:,}"
        steering = ", with the same steering" if run.steered else ""
        say(f"Training it again{until}{steering}.")
        training = Retraining(history, parts, checkout, CampaignFolder(Path(scratch, "runs")), gpus, signals, progress)
        try:
            again = training.train(limit)
        except Unfinished as error:
            return Verification(False, f"{run.name} could not be trained again:\n\n{error}\n\n{_DATA_HINT}")
        agrees, text = _compare(run, history, again, limit, state)
        if strays := _not_from_the_store(again, spans, Path(scratch).resolve()):
            text += (
                f"\nThe code loads {listing(strays, 5)} by absolute path, so it used the current version instead of "
                "the stored copy."
            )
        if not agrees:
            text += (
                "\nThe differences listed above may be the cause." if differences else f"\n{_other_causes(spans[0])}"
            )
        return Verification(agrees, text)


def _limit(run: RunRecord, history: History, steps: int | None) -> float:
    """The step to train to, or infinity for the whole run. An unfinished run is compared at its newest checkpoint."""
    has_ended = run.state in (State.DONE, State.DIVERGED)
    if steps is not None and steps < 1:
        raise BadInput(f"--steps must be at least 1, not {steps}.")
    if has_ended and (steps is None or steps >= run.step):
        return math.inf
    if has_ended and run.digest is None:
        raise BadInput(f"{run.name} does not loop over run.steps or perdure.loop, so it cannot be stopped at a step.")
    last = run.step if has_ended else history.resume_step()
    if not last:
        raise BadInput(f"{run.name} has not finished, and has no checkpoint yet to compare with.")
    return min(steps or last, last)


def _gpus_for(span: Span) -> list[str]:
    """Without enough GPUs the run trains on the CPU, and the list of differences says so."""
    made = span.provenance
    count = 0 if str(made.hardware.get("device")).startswith("cpu") else made.launch.gpus
    found = visible_gpus() if count else []
    return next(iter(gpu_slots(found, count) if count else []), found if made.launch.script else [])


def _fill(checkout: ScratchCheckout, history: History, spans: list[Span], data: Sequence[str]) -> None:
    if missing := [name for name in data if checkout.find(name) is None]:
        raise BadInput(f"--data: cannot find {listing(missing)}. Give the path relative to the project's folder.")
    for span in reversed(spans):
        checkout.put_code(span)
    campaigns = [place for span in spans for place in read_campaigns(span.made.attempt.sources()).values()]
    left_out = [name for span in spans for name in span.provenance.left_out]
    packages = [name for span in spans for name in span.provenance.package_paths if name != "."]
    read = [name for span in spans for name in span.provenance.data]
    checkout.put_data([*history.run.spec().identity.inputs, *data, *campaigns, *left_out, *packages], read)


def _differences(
    history: History, spans: list[Span], checkout: ScratchCheckout, root: Path | None, gpus: list[str]
) -> Iterator[str]:
    missing, changed = changes.in_inputs(history.run.spec().identity, checkout)
    if missing:
        raise BadInput(
            f'Cannot find {listing(missing)}, which is in the campaign\'s "inputs". Data is not stored with a run. '
            "Pass --root with the folder that contains it."
        )
    yield from changed
    for span in spans:
        yield from changes.in_packages(span, root)
        yield from changes.in_hardware(span, gpus)
        yield from changes.in_what_else_it_read(span, root)
        yield from gaps(span)
    for span in {str(span.provenance.data): span for span in spans}.values():
        yield from changes.in_data(span, checkout)
    if not checkout.has_looked_everywhere:
        yield (
            f"{root} has over {MAX_LOOKED_AT:,} files, so not all were linked. Pass any data that the run needs with "
            "--data"
        )


def _state_at(history: History, step: float) -> dict[str, object] | None:
    """A hash of each part of each rank's state. An infinite step stands for the end."""
    for file in history.checkpoints():
        if step == (math.inf if file.final else file.step):
            with contextlib.suppress(Damaged):
                first = read_saved(file.path)
                ranks = [first, *(read_followers(file.path) if first.ranks > 1 else ())]
                return {
                    f"rank {rank}: {path}" if rank else path: digest
                    for rank, saved in enumerate(ranks)
                    for path, digest in part_hashes(saved.state)
                }
    return None


def _compare(
    run: RunRecord, history: History, again: History, limit: float, state: dict[str, object] | None
) -> tuple[bool, str]:
    comparer = Comparer(history, [name for each in history.attempts for name in read_checked(each).timed])
    outcome, rows = again.attempts[-1].outcome(), comparer.in_metrics(again, limit)
    assert outcome is not None
    found = [f"Its rows first differ at step {rows.step}, in {listing(rows.names, 8)}."] if rows else []
    if limit != math.inf and outcome.state.finished:
        return False, " ".join([f"{run.name} is not reproduced: it ended at step {outcome.step}.", *found])
    if state is not None and (parts := comparer.differing(state, _state_at(again, limit) or {})):
        found.append(f"Its state differs in {listing(by_object(parts), 8)}.")
    if limit == math.inf and (results := comparer.differing(run.results or {}, outcome.results or {})):
        found.append(f"Its results differ in {listing(results, 8)}.")
    if limit != math.inf:
        agrees, what = not found, "rows" if state is None else "rows and state"
        same = f"is reproduced up to step {limit:,}: its {what} are the same."
    elif run.digest is not None:
        agrees, same = run.digest == outcome.digest, f"is reproduced: its digest is {run.digest} again."
        found += [] if agrees else [f"The new digest is {outcome.digest}, and the original is {run.digest}."]
    elif run.results or any(run.rows()):
        agrees, same = (
            not found,
            "is reproduced. It has no loop and so no digest, but its rows and results are the same.",
        )
    else:
        return False, f"{run.name} has been trained again, but has no digest, rows or results to compare."
    return agrees, " ".join([f"{run.name} {same if agrees else 'is not reproduced.'}", *found])


def _not_from_the_store(again: History, spans: list[Span], scratch: Path) -> list[str]:
    """The source files that the new run loaded from outside scratch space, and that have changed."""
    known = {digest for span in spans for digest in span.provenance.files.values()}
    used = [Span(each, each.provenance, spans[0].store) for each in made_by(again) if each.provenance]
    paths = {each.original(name) for each in used for name, copy in each.provenance.files.items() if copy not in known}
    return sorted(str(path) for path in paths if not path.is_relative_to(scratch))


def _other_causes(span: Span) -> str:
    seeds = "seeds every random generator that it uses" if span.provenance.launch.script else "is deterministic"
    return f"Use perdure verify to check that your code {seeds}. Also check that its data has not changed."
