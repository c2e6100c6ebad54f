"""Work that a fork server does once, so that each of its workers need not do it again.

None of it may compute with tensors or start a thread, since neither survives a fork.
"""

import contextlib
import importlib
import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import msgspec

from perdure import modules
from perdure.config.fingerprints import PARSED
from perdure.store.records import Outcome, Spec, Start
from perdure.worker.jobs import Job
from perdure.worker.provenance.git import SHARED
from perdure.worker.provenance.hardware import describe_hardware
from perdure.worker.provenance.packages import IMPORTED
from perdure.worker.usercode import UserCode

#: An optimizer imports torch._dynamo on first use, which would cost every worker most of a second.
TRAINING_MODULES = ("torch._dynamo", "perdure.worker.train", "perdure.worker.evaluate", "perdure.training.data")


@dataclass
class _Config:
    steps: int = 1


@contextlib.contextmanager
def torch_loaded(root: str, function: str, pythonpath: Sequence[str], *, trains: bool) -> Iterator[UserCode]:
    """Yields what imports the user's `preload` modules. Call `after_preloading` once it has."""
    import torch

    for name in ("perdure.worker.resolve", *(TRAINING_MODULES if trains else ())):
        importlib.import_module(name)

    from perdure.config.schema import ConfigType
    from perdure.training.rng import seed_globals

    # Each of these loads more at its first use than a whole fork costs.
    ConfigType(_Config)
    for record in (Spec, Start, Outcome):
        msgspec.json.Decoder(record)
    with torch.autograd.profiler.record_function("first use"):
        pass
    with UserCode.of(Path(root), function, pythonpath) as code:
        seed_globals(0)  # As a worker that imported them itself would.
        yield code


def after_preloading() -> None:
    describe_hardware("cpu")  # It caches what is slow to find out.
    IMPORTED.look()
    modules.note_inherited()


def before_fork(job: Job) -> None:
    SHARED.refresh(job.root)


def after_reply(reply: str) -> None:
    """A worker that was killed has left no reply."""
    with contextlib.suppress(ValueError):
        PARSED.update(json.loads(reply)["parsed"])
