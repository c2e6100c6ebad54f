"""A run's networks, for the tools."""

from pathlib import Path

import torch

from perdure.recipes import tools
from perdure.recipes.ataxx.config import Config
from perdure.recipes.ataxx.network import Network, Shape


def load_network(campaign: Path, player: str, dir: Path | None) -> Network:
    """`player` is RUN or RUN@SNAPSHOT."""
    run, _, snapshot = player.rpartition("@") if "@" in player else (player, "", "last")
    record = tools.open_run(campaign, run, dir, Config)
    network = Network(Shape(*(record.config[key] for key in ("network", "width", "layers", "heads", "feed_forward"))))
    network.load_state_dict(record.weights(pin=None if snapshot == "last" else snapshot))
    return network.to("cuda" if torch.cuda.is_available() else "cpu")
