"""How many runs go at once on this machine, and on which cards."""

import math
import os

from perdure import processes
from perdure.engines.devices import visible_cards
from perdure.errors import BadInput, counted


def local_slots(cores: int, gpus: float, asked: int | None) -> list[list[str]]:
    """The cards of each slot. `asked` may oversubscribe the cores, but never a card."""
    if not gpus:
        return [[] for _ in range(asked or max(1, processes.usable_cores() // cores))]
    cards = visible_cards()
    slots = gpu_slots(cards, gpus)
    if not slots:
        visible = os.environ.get("CUDA_VISIBLE_DEVICES")
        within = "" if visible is None else f' within CUDA_VISIBLE_DEVICES="{visible}"'
        raise BadInput(
            f'[resources] has "gpus" = {gpus:g}, but this machine has {counted(len(cards), "GPU")}{within}. '
            "Lower it; 0 trains on the CPU."
        )
    return slots[:asked]


def gpu_slots(cards: list[str], gpus: float) -> list[list[str]]:
    if gpus >= 1:
        each = int(gpus)
        return [cards[first : first + each] for first in range(0, len(cards) - each + 1, each)]
    # Every card gets one run before any gets a second.
    return [[card] for _ in range(math.floor(1 / gpus + 1e-9)) for card in cards]
