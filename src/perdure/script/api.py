"""What a script calls."""

import contextlib
import sys
from collections.abc import Generator, Iterable, Mapping, Sequence, Sized
from typing import Any, TypeVar, cast

from torch.utils.data import DataLoader

from perdure.errors import BadInput
from perdure.script.process import ScriptProcess
from perdure.training.current import training_run
from perdure.training.found.state import FoundState
from perdure.training.run import Run
from perdure.training.steps import Steps

T = TypeVar("T")


def current_run() -> Run[Any]:
    """The run that this process is training. A script's own begins at the first call."""
    return training_run() or ScriptProcess.get().run


def loop(items: Sequence[T], *, ignore: str | Iterable[str] = ()) -> Iterable[T]:
    """Loop over `items`, saving checkpoints so that the loop resumes exactly after any interruption.

    ```python
    for epoch in perdure.loop(range(1, 21)):
        ...
    ```

    Perdure finds the state to save by itself: every variable that a later step, or the code after the loop, needs from
    an earlier step. Use it directly in a `for` statement, and only once in a run.

    - `items`: a range, or another sequence that has a length and can be indexed. The first item is step 1. The items
      must be the same every time the script starts.
    - `ignore`: a name, or several names, that Perdure should not save, check or warn about, as in
      `ignore=("cache", "agent.last_output")`. A metric with one of these names is not compared after a resume.

    Returns an iterable of the items that are still to do. Raises `BadInput` if `items` is not a sequence, if the run
    already has a loop, or if the code before the loop produced different data than it did for the checkpoint.
    """
    script = None if training_run() else ScriptProcess.get()
    bar = items if hasattr(items, "iterable") and hasattr(items, "update") else None
    sequence, names = _sequence(getattr(bar, "iterable", items)), ignored_names(ignore)
    module = sys._getframe(1).f_globals.get("__name__", "")  # noqa: SLF001
    done = current_run()._steps_done()  # noqa: SLF001
    steps = _items(sequence, module, names, script, bar)
    return cast(Iterable[T], Steps(steps, max(0, len(sequence) - done), lambda: None))


def _items(
    items: Sequence[Any], module: str, ignore: list[str], script: ScriptProcess | None, bar: Any
) -> Generator[Any, None, None]:
    """The state is looked for at the first `next`, when the caller's frame stands at its `for` statement."""
    run, total = current_run(), len(items)
    state = FoundState(items, module, ignore, cuda=run.device.type == "cuda")
    run = script.run_for(state) if script else run
    with contextlib.closing(run._steps_with(total, state)) as steps:  # noqa: SLF001
        for step in steps:
            if bar is not None:
                bar.update(step - 1 - bar.n)
            yield items[step - 1]
            if len(items) != total:
                steps.throw(
                    BadInput(
                        "The loop changed the length of the sequence that it loops over. Pass a range to perdure.loop "
                        "instead."
                    )
                )
    if bar is not None:
        bar.update(total - bar.n)
        bar.close()


def _sequence(items: Any) -> Sequence[Any]:
    what = f"a {type(items).__name__}"
    if isinstance(items, DataLoader):
        fix = (
            "Loop over a range of epochs. Or loop over a range of steps, and take each batch from "
            "perdure.Stream(loader)"
        )
    elif isinstance(items, int):
        fix = f"Write perdure.loop(range({items}))"
    elif not isinstance(items, Sized):
        what, fix = f"{what} with no length", "Use list(...), or a long range such as range(1, 10**9) with break"
    elif isinstance(items, Mapping) or not hasattr(items, "__getitem__") or hasattr(items, "iloc"):
        fix = "Use list(...), or sorted(...) for a set"
    else:
        return cast(Sequence[Any], items)
    raise BadInput(
        f"perdure.loop takes a range or another sequence that has a length and can be indexed, not {what}. {fix}."
    )


def ignored_names(ignore: Any) -> list[str]:
    names = list(ignore) if isinstance(ignore, list | tuple | set | frozenset) else [ignore]
    if not all(isinstance(name, str) for name in names):
        raise BadInput('ignore takes the names of variables, in quotes, as in ignore=("cache", "agent.last_output").')
    return sorted(names)


def log(mapping: Mapping[str, Any] | None = None, **values: Any) -> None:
    """Log metrics for the current step, as in `perdure.log(loss=loss)`.

    This is `Run.log` for code that has no `run` object, such as a script or a callback.

    - `mapping`: a dict of metrics, for names that are not Python identifiers, such as `"val/accuracy"`.
    - `values`: metrics as keyword arguments. Each value is a number or a one-element tensor.
    """
    current_run().log(mapping, **values)


def log_media(mapping: Mapping[str, Any] | None = None, **values: Any) -> None:
    """Log images, text and histograms for the current step.

    This is `Run.log_media` for code that has no `run` object, such as a script or a callback.

    - `mapping`: a dict of media, for names that are not Python identifiers, such as `"val/samples"`.
    - `values`: media as keyword arguments.
    """
    current_run().log_media(mapping, **values)
