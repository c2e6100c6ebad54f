"""Tree search in many games at once. Each call of the network has one new leaf from each game. It needs Numba."""

import math
from collections.abc import Callable
from typing import Literal, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

import perdure
from perdure.recipes.kernels import Integers
from perdure.recipes.selfplay.trees import Floats, Trees, conclude, descend, expand, gumbel_draws

#: PUCT's exploration: Dirichlet noise and its weight at the root, and the temperature of the choice from the visits.
NOISE, NOISE_WEIGHT, TEMPERATURE = 0.3, 0.25, 0.25
#: PUCT's weight on exploration, by default.
C_PUCT = 1.5
#: More games than this many nodes allow are searched in turns.
MAX_NODES = 1 << 18

Exploration = Literal["puct", "gumbel"]
#: From states, [state, action] logits and [state] values from -1 to 1, for whoever is to move.
Network = Callable[[Integers], tuple[Floats, Floats]]


class Moves(NamedTuple):
    """The legal moves in a batch of states, as `Game.moves` returns them."""

    #: Shape [state, most moves]. In row `i`, the first `counts[i]` entries are the legal actions.
    actions: NDArray[np.int16]
    #: The number of legal actions in each state. It is 0 where the game is over.
    counts: Integers
    #: Where the game is over: 1 for a win, 0 for a draw and -1 for a loss of the player who would move next.
    results: Integers


class Game(Protocol):
    """The rules of a two-player game, as `Search` needs them.

    The players strictly alternate, so a pass must be an action. A state is a row of 64-bit integers, which only the
    game interprets. An action is an index into the network's logits.
    """

    def moves(self, states: Integers) -> Moves:
        """Return the legal moves in each row of `states`, and the result of each game that is over."""

    def after(self, states: Integers, actions: Integers) -> Integers:
        """Return the states that result from playing `actions[i]` in `states[i]`."""


class Choice(NamedTuple):
    """What a `Search` found for each state of a batch."""

    #: The action chosen in each state.
    actions: Integers
    #: Shape [state, most moves]: the legal actions of each state, in any order.
    moves: NDArray[np.int16]
    #: The probability of each entry of `moves`, as a training target. It is 0 after the last legal action.
    policy: Floats
    #: The value of each state for the player to move, from -1 to 1. NaN from a player that estimates no values.
    values: Floats


class Search:
    """Monte Carlo tree search in many games at once, guided by a policy and value network. It needs Numba.

    Proven wins and losses are passed up the tree. A search reuses the memory of its trees, but no call depends on an
    earlier one, so list it in `ignore=` of `run.steps`.

    - `game`: the rules, as a `Game`.
    - `network`: a function from a batch of states to float32 arrays of logits, with shape [state, action], and of
      values from -1 to 1 for the player to move.
    - `simulations`: the number of simulations for each move, from 1 to 262,143.
    - `exploration`: `"gumbel"` for Gumbel search, or `"puct"` for PUCT with noise at the root. With `None`, the
      search plays its best move by PUCT, without noise.
    - `c_puct`: the weight of exploration in PUCT, above 0.

    Raises `BadInput` if `simulations` or `c_puct` is out of range.
    """

    def __init__(
        self,
        game: Game,
        network: Network,
        simulations: int,
        exploration: Exploration | None = None,
        *,
        c_puct: float = C_PUCT,
    ) -> None:
        if not 0 < c_puct < math.inf:
            raise perdure.BadInput(f"c_puct must be a number above 0, not {c_puct}.")
        if not 1 <= simulations < MAX_NODES:
            raise perdure.BadInput(f"A search may have from 1 to {MAX_NODES - 1:,} simulations, not {simulations:,}.")
        self._game, self._network, self._simulations, self._exploration = game, network, simulations, exploration
        self._c_puct = float(c_puct)
        self._trees, self._states = Trees.empty(0, 0, 0), np.empty((0, 0, 0), np.int64)
        #: How many nodes all calls have created so far, not counting the roots.
        self.nodes = 0

    def __call__(self, states: Integers, keys: Integers, stop: Callable[[], bool] = lambda: False) -> Choice:
        """Search each state, and return the `Choice` of moves.

        - `states`: one row for each game.
        - `keys`: a 64-bit integer for each state, which seeds everything random in that state's search.
        - `stop`: called before each simulation. The search ends early when it returns true.

        Raises `BadInput` if a game is already over, and `Diverged` if the network's output is not finite.
        """
        most = MAX_NODES // (1 + self._simulations)
        turns = [self._search(states[at : at + most], keys[at : at + most], stop) for at in range(0, len(keys), most)]
        return Choice(*map(np.concatenate, zip(*turns, strict=True)))

    def _search(self, roots: Integers, keys: Integers, stop: Callable[[], bool]) -> Choice:
        games, moves = len(roots), self._game.moves(roots)
        if not moves.counts.all():
            raise perdure.BadInput("A game that is over cannot be searched.")
        if len(self._states) < games:
            self._trees = Trees.empty(games, 1 + self._simulations, moves.actions.shape[1])
            self._states = np.empty((games, 1 + self._simulations, roots.shape[1]), np.int64)
        trees = self._trees
        trees.size[:games] = 1
        self._expand(np.array([(tree, 0, -1, 0) for tree in range(games)]), roots, moves, keys)
        draws = gumbel_draws(trees, keys) if self._exploration == "gumbel" else np.empty((0, 0), np.float32)
        if self._exploration == "puct":
            self._add_noise(moves.counts, keys)

        while not stop() and len(leaves := descend(trees, games, self._simulations, draws, self._c_puct)):
            states = self._game.after(self._states[leaves[:, 0], leaves[:, 2]], leaves[:, 3].copy())
            self._expand(leaves, states, self._game.moves(states), keys)
            self.nodes += len(leaves)

        actions, policy = np.empty(games, np.int64), np.zeros(moves.actions.shape, np.float32)
        values = conclude(trees, keys, draws, TEMPERATURE if self._exploration else 0.0, actions, policy)
        return Choice(actions, np.where(policy > 0, trees.action[:games, 0], 0).astype(np.int16), policy, values)

    def _expand(self, leaves: Integers, states: Integers, moves: Moves, keys: Integers) -> None:
        self._states[leaves[:, 0], leaves[:, 1]] = states
        live = states if moves.counts.all() else states[moves.counts > 0]
        logits, values = self._network(live) if len(live) else (np.empty((0, 0), np.float32), np.empty(0, np.float32))
        if not np.isfinite(values.sum() + logits[:, :1].sum()):
            raise perdure.Diverged("the network's output is not finite")
        expand(self._trees, leaves, keys, *moves, logits, values)

    def _add_noise(self, counts: Integers, keys: Integers) -> None:
        for tree, count in enumerate(counts):
            prior = self._trees.prior[tree, 0, :count]
            noise = np.random.default_rng(keys[tree].view(np.uint64)).dirichlet(np.full(count, NOISE))
            prior += NOISE_WEIGHT * (noise - prior)
