"""A gate, ratings and a tree search for any game of two players. Only `search` needs more than the base install."""

from perdure.recipes.selfplay.gate import Gate, Pair
from perdure.recipes.selfplay.ratings import League, Rating, Tally

__all__ = ["Gate", "League", "Pair", "Rating", "Tally"]
