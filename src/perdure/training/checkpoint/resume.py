"""Finding the checkpoint to resume from, and each rank's state in it."""

from dataclasses import dataclass

from perdure.errors import Damaged
from perdure.store import forks
from perdure.store.history import History
from perdure.store.layout import CheckpointFile
from perdure.training.checkpoint.file import Saved, read_followers, read_saved
from perdure.training.checkpoint.reshard import resharded
from perdure.training.state.codec import Packed
from perdure.training.state.digest import all_hashes


@dataclass(frozen=True, kw_only=True)
class Checkpoint(Saved):
    """Rank 0's part."""

    step: int

    @classmethod
    def read(cls, file: CheckpointFile, *, may_lack_frozen: bool = False) -> "Checkpoint":
        """Raises `Damaged`."""
        return cls(**vars(read_saved(file.path, may_lack_frozen=may_lack_frozen)), step=file.step)


def open_newest(history: History, skip: int | None = None) -> tuple[Checkpoint | None, list[str]]:
    """The newest checkpoint that is whole, other than that at step `skip`, and a warning for each one that is not.

    Raises `Damaged` rather than let a run that had saved begin again from step 0.
    """
    problems: list[str] = []
    found = history.resumable()
    for file in reversed([file for file in found if file.step != skip]):
        try:
            checkpoint = Checkpoint.read(file, may_lack_frozen=True)
            lacks = _lacks(checkpoint)
            for key in checkpoint.about["snapshots"]:
                lacks += _lacks(read_saved(history.snapshot(key), may_lack_frozen=True))
        except Damaged as error:
            problems.append(f"the checkpoint at step {file.step} is damaged: {error}")
        else:
            warnings = [f"{problem}; resuming from step {file.step}" for problem in problems]
            repaired = [f"{each}; its frozen weights are taken from the setup and written again" for each in lacks[:1]]
            return checkpoint, warnings + repaired
    if [segment.start.token for segment in history.segments] == [forks.INHERITED]:
        return None, [f"{problem}; replaying the parent from its beginning" for problem in problems]
    if problems or (history.has_saved() and not found):
        raise Damaged(
            f"No checkpoint is readable: {'; '.join(problems) or 'the ones that the run saved are missing'}. Nothing "
            "was deleted. Restore a checkpoint, or train from scratch with --force."
        )
    return None, []


def _lacks(first: Saved) -> list[str]:
    """Verifies the other ranks' files too, since all ranks must agree on the step before any of them is started."""
    others = read_followers(first.path, may_lack_frozen=True) if first.ranks > 1 else ()
    return first.lacks + [lack for saved in others for lack in saved.lacks]


def state_to_restore(saved: Saved, set_up: Packed, ranks: int) -> Packed:
    """For a rank whose setup has made `set_up`, and which is one of `ranks`."""
    if saved.ranks != ranks:
        return resharded(read_saved(saved.path), saved, set_up)
    state = saved.state
    if saved.lacks:
        made = {digest: name for name, digest in all_hashes(set_up).items()}
        for name in state.hashes.keys() - state.tensors.keys():
            if state.hashes[name] not in made:
                raise Damaged(
                    f'{saved.lacks[0]}, and the setup did not recreate "{name}" with the same values. Restore the '
                    "file, or train from scratch with --force."
                )
            state.tensors[name] = set_up.tensors[made[state.hashes[name]]].clone()
    return state
