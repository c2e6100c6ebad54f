"""Perft beside python-ataxx, and the search beside its own network, on one core."""

import sys

import ataxx
import numpy as np
import torch
from turns import seconds

from perdure.recipes.ataxx.inputs import planes_of
from perdure.recipes.ataxx.ladder import Opponent
from perdure.recipes.ataxx.matches import numbered_keys
from perdure.recipes.ataxx.network import Network, Shape
from perdure.recipes.ataxx.notation import START, parse_fen
from perdure.recipes.ataxx.states import Ataxx, ways_from
from perdure.recipes.selfplay.search import Exploration, Search

GAMES = 256


def perft() -> float:
    theirs, ours = seconds(lambda: ataxx.Board().perft(4), lambda: ways_from(parse_fen(START), 6))
    theirs, ours = ataxx.Board().perft(4) / theirs, ways_from(parse_fen(START), 6) / ours
    print(f"perft, million a second: python-ataxx {theirs / 1e6:.2f}, Perdure {ours / 1e6:.0f} ({ours / theirs:,.0f}x)")
    return ours / theirs


def search(shape: Shape, simulations: int, exploration: Exploration) -> float:
    """From every stage of a game, as in self-play. The network's own rate is that of its forward pass alone."""
    game, keys = Ataxx(400, threefold=True), numbered_keys(0, 0, GAMES)
    states = np.tile(parse_fen(START), (GAMES, 1))
    for ply in range(128):
        reached = game.after(states, Opponent("easy")(states, keys + ply).actions)
        going = (game.moves(reached).counts > 0) & (np.arange(GAMES) % 128 > ply)
        states[going] = reached[going]
    network = Network(shape).requires_grad_(False)
    planes, searcher = torch.from_numpy(planes_of(states)), Search(game, network.judge, simulations, exploration)
    searcher(states, keys)
    nodes = GAMES + searcher.nodes
    alone, searching = seconds(
        lambda: [len(network(planes)) for _ in range(simulations)], lambda: searcher(states, keys)
    )
    alone, searching = GAMES * simulations / alone, nodes / searching
    print(
        f"{shape.kind}, {exploration} with {simulations} simulations: {searching:,.0f} nodes a second, "
        f"the network alone {alone:,.0f} ({searching / alone:.2f}x)"
    )
    return searching / alone


def main() -> int:
    torch.set_num_threads(1)
    torch.manual_seed(0)
    fast = perft() >= 100
    shapes = Shape("conv", 32, 2), Shape("transformer", 32, 2, heads=4, feed_forward=128)
    ratios = [search(shape, *budget) for shape in shapes for budget in [(16, "gumbel"), (100, "puct")]]
    return 0 if fast and min(ratios) >= 0.8 else 1


if __name__ == "__main__":
    sys.exit(main())
