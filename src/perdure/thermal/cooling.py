"""Which GPUs a driver watches, and whether a slot is too hot to work."""

import contextlib
import os
from collections.abc import Callable, Iterable, Iterator

from perdure.config.file import CampaignFile
from perdure.config.settings import Thermal
from perdure.errors import BadInput
from perdure.thermal.watcher import Watcher, check_sensor


class Cooling:
    """The watchers of a driver's slots."""

    def __init__(self, watchers: Iterable[Watcher] = (), *, shared: bool = False) -> None:
        """With `shared`, every watcher stands for every slot, whatever its GPUs."""
        self.watchers = list(watchers)
        self._shared = shared

    def is_hot(self, gpus: list[str]) -> bool:
        return any(watcher.heat.paused and (self._shared or watcher.gpu in gpus) for watcher in self.watchers)


def limits_of(file: CampaignFile) -> Thermal | None:
    """With the sensor's files found beside the campaign file, as every other path in it is."""
    limits = file.settings.thermal
    if limits is None or limits.sensor is None:
        return limits
    program, *rest = limits.sensor
    program = str(file.root / program) if os.sep in program else program
    rest = [str(file.root / part) if os.path.isfile(file.root / part) else part for part in rest]
    limits = limits.model_copy(update={"sensor": [program, *rest]})
    try:
        check_sensor(limits)
    except BadInput as error:
        raise file.error(f"[thermal]: {error}") from None
    return limits


@contextlib.contextmanager
def watching(
    limits: Thermal | None, slots: list[list[str]], say: Callable[[str], None], gpu: str | None = None
) -> Iterator[Cooling]:
    """One watcher for each GPU of the slots. Slots without GPUs all go by `gpu`, or a sensor's GPU 0."""
    gpus = list(dict.fromkeys(gpu for slot in slots for gpu in slot))
    stand_in = gpu or ("0" if limits and limits.sensor else None)
    if limits is not None and not gpus and stand_in is None:
        say("note: these runs use no GPU, so there is no temperature to watch")
    with contextlib.ExitStack() as stack:
        names = gpus or ([stand_in] if stand_in else [])
        yield Cooling([stack.enter_context(Watcher(name, limits)) for name in names if limits], shared=not gpus)
