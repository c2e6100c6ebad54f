"""A candidate's tournament: the levels and the league's best, then the gate, and a rollback if it has regressed."""

import dataclasses
import statistics
from collections.abc import Sequence
from typing import Any

import torch

import perdure
from perdure.recipes.ataxx.config import Config
from perdure.recipes.ataxx.matches import Match, Players, varied_openings
from perdure.recipes.ataxx.network import Network
from perdure.recipes.ataxx.onnx_files import write_onnx
from perdure.recipes.ataxx.plan import Span, StepPlan
from perdure.recipes.kernels import key_of
from perdure.recipes.selfplay import Gate, League

UNTRAINED, WARM_UP, CHAMPION, BEST = "untrained", "warm-up", "champion", "best"


@dataclasses.dataclass
class Standing:
    #: For each member's name, the iteration after which it joined the league.
    members: dict[str, int] = dataclasses.field(default_factory=dict)
    #: The highest rated of them.
    top: list[str] = dataclasses.field(default_factory=list)
    champion: str = UNTRAINED
    best: str = UNTRAINED
    best_score: float = -1.0
    #: The last candidate's mean score against the ladder, and how many in a row have been well below the best.
    score: float = 0.0
    streak: int = 0
    promotions: int = 0
    rollbacks: int = 0

    def state_dict(self) -> dict[str, Any]:
        return dataclasses.asdict(self)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        vars(self).update(state)


class Tournaments:
    def __init__(
        self,
        run: perdure.Run[Config],
        plan: StepPlan,
        players: Players,
        model: Network,
        optimizer: torch.optim.Optimizer,
    ) -> None:
        self._run, self._plan, self._players, self._model, self._optimizer = run, plan, players, model, optimizer
        config = run.config
        self.standing, self.league, self.match = Standing(), League(config.levels[0]), Match(config.game())
        self.gate = Gate(alpha=config.gate_alpha, beta=config.gate_beta, margin=config.gate_margin)

    @property
    def state(self) -> dict[str, Any]:
        """For `run.steps`."""
        return {"standing": self.standing, "league": self.league, "match": self.match, "gate": self.gate}

    def results(self) -> dict[str, Any]:
        standing = self.standing
        if standing.best_score < 0:  # It was stopped before any tournament.
            return {}
        ratings = {name: rating._asdict() for name, rating in self.league.ratings().items()}
        return {"score": standing.score, "best": standing.best, "champion": standing.champion, "league": ratings}

    def advance(self, step: int, span: Span) -> None:
        candidate = f"iteration-{span.iteration}" if span.iteration else WARM_UP
        if step == span.first:
            self._begin(candidate, span)
        if self.match.opponents and not self.match.advance(self._players, self._plan.match_plies):
            for opponent in self.match.opponents:
                self.league.record(candidate, opponent, self.match.tally(opponent))
            if span.stage == "ladder":
                self._score(candidate)
            else:
                for pair in self.match.pairs(self.standing.champion):
                    self.gate.add(pair)
            self.match.clear()
        if step == span.last and span.round == self._run.config.gate_rounds:
            self._judge(candidate)
            self._roll_back()
            self._rate(candidate)

    def _begin(self, candidate: str, span: Span) -> None:
        config, standing = self._run.config, self.standing
        if span.stage == "ladder":
            self._run.pin(candidate)
            standing.members[candidate] = span.iteration
            self.gate.reset()
            # Always the same openings, so that two candidates' scores differ less by chance.
            self._meet(candidate, [*config.levels, *(name for name in standing.top if name != standing.champion)], 0, 0)
        elif self.gate.verdict == "undecided":
            self._meet(candidate, [standing.champion], 1 + span.iteration, span.round - 1)

    def _meet(self, candidate: str, opponents: Sequence[str], series: int, part: int) -> None:
        """No two parts of a series have an opening in common."""
        config, key = self._run.config, key_of(self._run.seed, 2, series)
        starts = varied_openings(
            config.game(), config.starts, config.opening_plies, key, config.gate_rounds * config.pairs
        )
        self.match.begin(candidate, opponents, starts[part * config.pairs :][: config.pairs], key_of(key, part))

    def _score(self, candidate: str) -> None:
        config, standing = self._run.config, self.standing
        tallies = {level: self.match.tally(level) for level in config.levels}
        for level, tally in tallies.items():
            figures = {"score": tally.score, "low": tally.interval[0], "high": tally.interval[1], **tally._asdict()}
            self._run.log({f"{level}/{name}": value for name, value in figures.items()})
        standing.score = statistics.fmean(tally.score for tally in tallies.values())
        self._run.log(score=standing.score)
        standing.streak = standing.streak + 1 if standing.score < standing.best_score - config.delta else 0
        if standing.score >= standing.best_score:
            standing.best, standing.best_score = candidate, standing.score
            self._run.pin(BEST)

    def _judge(self, candidate: str) -> None:
        gate, standing = self.gate, self.standing
        verdict = f"{gate.verdict} after {len(gate.scores)} pairs"
        self._say(f"{candidate} scores {standing.score:.3f}. Against {standing.champion}: {verdict}.")
        if gate.repeats:
            self._say(f"warning: {gate.repeats} pairs repeated earlier games, and did not count. Raise opening_plies.")
        if gate.verdict == "promoted":
            standing.champion = candidate
            standing.promotions += 1
            self._run.pin(CHAMPION)
            if self._run.config.onnx_at_promotion:
                write_onnx(self._run, self._model, f"onnx/{candidate}.onnx")
        self._run.log(
            {"gate/score": statistics.fmean(gate.scores), "gate/pairs": len(gate.scores), "gate/repeats": gate.repeats}
        )
        self._run.log(promotions=standing.promotions)

    def _roll_back(self) -> None:
        standing = self.standing
        if standing.streak >= self._run.config.patience:
            self._say(f"Going back to {standing.best}, which scored {standing.best_score:.3f}.")
            best = self._run.pinned(BEST)
            self._model.load_state_dict(best.weights)
            self._optimizer.load_state_dict(best.state["optimizer"])
            standing.score, standing.streak = standing.best_score, 0
            standing.rollbacks += 1
        self._run.log(rollbacks=standing.rollbacks)

    def _rate(self, candidate: str) -> None:
        ratings, members = self.league.ratings(), self.standing.members
        self.standing.top = [name for name in ratings if name in members][: self._run.config.league_top]
        self._run.log(elo=ratings[candidate].elo)
        if self._run.rank == 0:
            self.league.save_figures(self._run.folder, members, "iteration")

    def _say(self, text: str) -> None:
        if self._run.rank == 0:
            print(text)
