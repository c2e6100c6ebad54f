"""`perdure fork`: a new run that continues from a step of another."""

import dataclasses
import functools
from collections.abc import Mapping
from typing import Any

from perdure.campaign.backends import LocalBackend, require_one_node
from perdure.campaign.mirrors import mirrored
from perdure.campaign.session import Session
from perdure.campaign.summary import print_summary
from perdure.config.experiments import stages_of
from perdure.config.file import read_campaign
from perdure.config.grid import Variant, label
from perdure.config.identity import Era, complete
from perdure.config.steering import steered
from perdure.config.values import Values, flatten, from_dotted
from perdure.errors import BadInput
from perdure.formatting import listing
from perdure.results.index import RunIndex
from perdure.results.record import RunRecord, is_finished, stored
from perdure.scheduler.progress import Progress
from perdure.store import forks
from perdure.store.history import History
from perdure.store.inbox import read_journal, steered_values
from perdure.store.records import Spec, State


def fork(
    index: RunIndex, parent: RunRecord, at: int | None, values: Mapping[str, Any], *, train: bool, force: bool
) -> RunRecord:
    """The same arguments give the same fork, so after an interruption the same command continues with it."""
    if index.file is None:
        raise BadInput(
            f"A fork needs the campaign file and its code, but they cannot be found from {index.folder.path}. Move "
            "the runs directory back beside the campaign file."
        )
    file, folder = read_campaign(index.file), index.folder
    if stored(parent).folder is None:
        raise BadInput(
            f"{parent.name} has not begun, so there is nothing to fork. To try other values, use perdure run --set."
        )
    history = stored(parent).history()
    function = history.run.spec().identity.function
    if function is None or function not in {stage.function for stage in stages_of(file, {})}:
        raise BadInput(f"{parent.name} does not use the campaign's training function, so it cannot be forked.")
    step, overrides = _checked_step(parent, history, at, values), from_dotted(values)
    if train:
        require_one_node(file, "Pass --no-train, and then use perdure run with --engine slurm or --engine ray")
    backend = LocalBackend(file, 1) if train else None
    with Progress(bars=True) as progress, Session.open(file, folder, progress, trains=train) as session:
        spec = _fork_spec(session, parent, history, step, overrides)
        session.has_planned_runs, session.forks = False, [spec]
        before = session.runs()
        session.prepare(before, before.runs if force else [])
        if spec.id not in folder.runs():
            folder.create(spec, functools.partial(forks.inherit, history, step))
        if backend is not None:
            with mirrored(session, str(index.file)):
                session.drive(backend, session.runs())
    after = session.runs()
    if train:
        print_summary(after, str(index.file), progress)
    return after.runs[0]


def _checked_step(parent: RunRecord, history: History, at: int | None, values: Mapping[str, Any]) -> int:
    if parent.steps is None and not parent.checkpoints:
        raise BadInput(f"{parent.name} has not looped over run.steps, so it has no state to fork.")
    if is_finished(parent):
        last = parent.step - (parent.state == State.DIVERGED)
    else:
        logged = max((row["step"] for row in parent.rows()), default=0)
        last = max(logged, history.resume_step(), parent.step if parent.state == State.RUNNING else 0)
        last = last if parent.steps is None else min(last, parent.steps - 1)
    if at is None:
        at = last if is_finished(parent) else history.resume_step()
    if not 1 <= at <= last:
        have = f"its steps 1 to {last}" if last else "no step yet"
        raise BadInput(f"{parent.name} cannot be forked at step {at}: it can be forked at {have}. Pass --at STEP.")
    if at == parent.steps and not values:
        raise BadInput(f"Step {at} is the last of {parent.name}. Give the fork more steps, as in steps={2 * at}.")
    return at


def _fork_spec(session: Session, parent: RunRecord, history: History, step: int, overrides: Values) -> Spec:
    spec = history.run.spec()
    configs, function = session.study.configs, spec.identity.function
    own = complete(spec.identity.config, history.run.assumed(), configs.classes[function].fields, {})[0]
    journal = steered_values(read_journal(history))
    eras = [*(spec.identity.lineage or []), Era(until=step, config=own, changes=list(map(list, journal)))]
    last = next(era for era in eras if era["until"] >= step)
    changes = [change for change in last["changes"] if change[0] <= step]
    lineage = [era for era in eras if era["until"] < step] + [Era(until=step, config=last["config"], changes=changes)]
    inputs = next((era["inputs"] for era in eras if era["until"] >= step and "inputs" in era), spec.identity.inputs)
    if inputs != session.study.planner.input_digests:
        saved = [checkpoint.step for checkpoint in history.checkpoints()]
        changed = f'"inputs" has changed since {parent.name} was trained'
        if step not in saved:
            raise BadInput(
                f"{changed}, so its steps cannot be replayed up to {step}. "
                f"Put the old data back, or fork at a checkpoint: {listing(saved)}."
            )
        session.progress.say(f"note: {changed}. The fork continues with the new data.")
        lineage[-1]["inputs"] = inputs

    # It begins with what the parent had at that step, steering included.
    layers = {"the parent's config": steered(last["config"], [values for _, values in changes]), "fork": overrides}
    name = ",".join([f"{parent.name}@{step}", *(label(path, value) for path, value in flatten(overrides))])
    stage = next(stage for stage in stages_of(session.file, {}) if stage.function == function)
    (config,) = configs.resolve([Variant(stage, [name], layers)])
    identity = dataclasses.replace(
        spec.identity, config=config, lineage=lineage, inputs=session.study.planner.input_digests, last_step=None
    )
    return forks.with_origin(
        dataclasses.replace(spec, id=identity.hashed(), name=name, identity=identity), history, spec.id
    )
