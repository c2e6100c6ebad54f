"""What a script calls instead of its trainer's own method."""

import importlib
import re
import sys
from collections.abc import Iterable
from typing import Any

from perdure.errors import BadInput
from perdure.script.api import ignored_names
from perdure.script.process import ScriptProcess
from perdure.training.current import training_run
from perdure.training.state.objects import comes_from

#: By package: the file that drives its trainer, its extra, and the oldest and newest versions that have been tested.
LIBRARIES = {
    "lightning.pytorch": ("lightning", (2, 4), (2, 6)),
    "pytorch_lightning": ("lightning", (2, 4), (2, 6)),
    "transformers": ("transformers", (5, 3), (5, 27)),
}


def fit(trainer: Any, /, *arguments: Any, ignore: str | Iterable[str] = (), **keywords: Any) -> Any:
    """Train with a Lightning or Hugging Face `Trainer`, and resume exactly after any interruption.

    Call it instead of Lightning's `trainer.fit(...)` or the Hugging Face `trainer.train(...)`, and only once in a run.

    - `trainer`: the `Trainer`.
    - `arguments`, `keywords`: passed on to `trainer.fit` or `trainer.train`.
    - `ignore`: a name, or several names, that Perdure should not save, check or warn about, as in
      `ignore="model.cache"`. Write each name as it appears in the warning.

    Returns what `trainer.fit` or `trainer.train` returns. Raises `BadInput` for a version of the library that has not
    been tested, and for a trainer setting that cannot be resumed exactly.
    """
    script = None if training_run() else ScriptProcess.get()
    package = _package_of(trainer)
    driver = importlib.import_module(f"perdure.trainers.{LIBRARIES[package][0]}")
    return driver.Fit(trainer, package, ignored_names(ignore), script).train(*arguments, **keywords)


def _package_of(trainer: object) -> str:
    package = next((each for each in LIBRARIES if comes_from(type(trainer), [f"{each}.trainer"])), None)
    if package is None:
        raise BadInput(
            "perdure.fit takes a Lightning or Hugging Face Trainer as its first argument, not a "
            f"{type(trainer).__name__}. For your own training loop, use perdure.loop."
        )
    _, oldest, newest = LIBRARIES[package]
    version, name = sys.modules[package].__version__, package.partition(".")[0]
    if not oldest <= tuple(map(int, re.findall(r"\d+", version)[:2])) <= newest:
        wanted = f"{name}>={oldest[0]}.{oldest[1]},<{newest[0]}.{newest[1] + 1}"
        raise BadInput(
            f"perdure.fit has not been tested with {name} {version}, and might not resume it correctly. Install a "
            f"tested version: pip install '{wanted}'."
        )
    return package
