"""The warnings about state, each with its fix."""

import os
from collections.abc import Iterator

from torch.utils.data import DataLoader

from perdure.training.exactness.carried import Carried, How
from perdure.training.state.codec import Unsaveable
from perdure.training.state.objects import Kind, has_state_dict, kind_of

CONFIG = "run.config"

_WRAPPERS = {
    "enumerate": "restarts its count after a resume. Use the step number that run.steps yields instead",
    "islice": (
        "restarts its count after a resume, so the run would train too long. Pass the number of steps to run.steps "
        "instead"
    ),
    "zip": (
        "restarts its other iterators after a resume. Pass a perdure.Stream to run.steps, and call next() on it in "
        "the loop"
    ),
}


def of_variable(found: Carried, *, is_given: bool) -> str:
    name = found.name
    if name == CONFIG:
        return (
            f"the loop changes {CONFIG}, and a resume would undo the change. Keep the value in a dict, and pass the "
            "dict to run.steps"
        )
    verb = "assigned" if found.how is How.REBOUND else "used"
    places = [f"created at {found.made_at}"] * bool(found.made_at) + [f"{verb} at {found.used_at}"] * bool(
        found.used_at
    )
    subject = f'"{name}"' + (f" ({', '.join(places)})" if places else "")
    key = name.rpartition(".")[2]
    if found.how is How.REBOUND and is_given:
        problem = (
            "was passed to run.steps, but the loop assigns a new object to that name, and the new object is not saved"
        )
        fix = "Change the object in place, or keep it in a dict and pass the dict to run.steps"
    elif found.how is How.REBOUND and not isinstance(found.value, Iterator):
        problem = "is carried from step to step but is not saved, so a resume would reset it"
        fix = f'Keep it in a dict, as state["{key}"], and pass state=state to run.steps'
    elif found.how is How.CHANGED and not isinstance(found.value, Iterator):
        where = f" (in {found.part})" if found.part != name else ""
        problem = f"changes in the loop{where} but is not saved, so a resume would reset it"
        fix = f"Pass it to run.steps, as {key}={name}" if name.isidentifier() else "Pass it to run.steps"
        if isinstance(found.value, DataLoader):
            fix = f"Use perdure.Stream({name}) instead, and pass the stream to run.steps"
    elif found.part != name or not isinstance(found.value, Iterator):
        problem = f"{'contains' if found.part != name else 'is'} an iterator or a simulator whose state cannot be saved"
        fix = "Wrap it in an object with state_dict and load_state_dict methods, and pass that object to run.steps"
    else:
        problem = "is an iterator, so a resume would restart it from its first item"
        fix = "For data, use perdure.Stream(loader), and pass the stream to run.steps"
    is_foreign = kind_of(found.value) is Kind.FOREIGN and not isinstance(found.value, Iterator)
    if is_foreign and found.how is not How.OPAQUE and not has_state_dict(found.value):
        fix = (
            f"A {type(found.value).__name__} cannot be saved, so keep its data in a list, and pass the list to "
            "run.steps"
        )
    return f'{subject} {problem}. {fix}. If it cannot affect the result, pass ignore="{name}" instead'


def of_open_file(name: str, path: str, mode: str) -> str:
    effect = "would append the steps since the last checkpoint a second time" if "a" in mode else "would empty it"
    return (
        f'"{name}" is the file {os.path.basename(path)}, which is open during the loop, and a resume {effect}. Use '
        "run.log, or collect the lines in a list that you pass to run.steps and write the file after the loop. If the "
        f'file does not matter, pass ignore="{name}" instead'
    )


def of_wrapper(name: str, place: str, *, is_found: bool) -> str:
    if is_found:
        fix = f"Move it inside, as in perdure.loop(list({name}(...)))"
        return f"{name} around perdure.loop ({place}) restarts from its beginning after a resume. {fix}"
    return f"{name} around run.steps ({place}) {_WRAPPERS.get(name, _WRAPPERS['zip'])}"


def of_collector(name: str, place: str, *, is_found: bool) -> str:
    if is_found:
        return (
            f"the {name} over perdure.loop ({place}) would include only the steps since the last resume. Use a for "
            "loop instead"
        )
    return (
        f"the {name} over run.steps ({place}) would include only the steps since the last resume. Use a for loop "
        "instead, and collect the values in a list that you pass to run.steps"
    )


def of_left_out(problem: Unsaveable) -> str:
    name = dotted(problem.path)
    return (
        f'"{name}" is {problem.what}, so it cannot be saved, and a resume would not restore it. '
        f"{problem.hint.rstrip('.')}"
    )


def dotted(path: str) -> str:
    return path.replace("/", ".")
