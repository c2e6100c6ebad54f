"""A trained model's choices, with no mask for legality."""

import warnings
from collections.abc import Iterator, Sequence
from typing import Any, Literal, NamedTuple

import torch

import perdure
from perdure.recipes.chess import tokens
from perdure.recipes.chess.config import Config
from perdure.recipes.chess.game import ChessGame
from perdure.recipes.chess.model import Decoder, Memory

#: Games that are sampled at a time.
SIDE_BY_SIDE = 32


class Prediction(NamedTuple):
    move: str
    probability: float
    legal: bool


class SampledGame(NamedTuple):
    #: Up to the first illegal token, which is not among them.
    moves: list[str]
    #: The outcome's name, or "illegal".
    end: str
    illegal: str | None


class Player:
    def __init__(self, record: perdure.RunRecord, which: Literal["last", "best"], outcome: str | None) -> None:
        settings: dict[str, Any] = {**record.config, "start_from": None}
        config = Config(**settings)
        self._max_ply = config.max_ply
        self._first = _first_token(config, outcome)
        self._model = Decoder(config.shape()).requires_grad_(False)
        self._model.load_state_dict(record.weights(which))

    def predict(self, moves: Sequence[str], top: int) -> list[Prediction]:
        game = ChessGame(self._max_ply)
        for move in moves:
            game.play(move)
        if game.outcome:
            warnings.warn(f"The game is over {tokens.NAMES[game.outcome]}, so only (end) is legal.", stacklevel=2)
        logits = self._model.head(self._model(torch.tensor([[self._first, *game.moves]]))[0, -1])
        likeliest = logits.topk(min(top, len(self._model.head.tokens))).indices.tolist()
        chances = logits.softmax(-1)[likeliest].tolist()
        return [
            Prediction(tokens.NAMES[token], chance, token in game.legal)
            for token, chance in zip(likeliest, chances, strict=True)
        ]

    def sample(self, games: int, temperature: float, seed: int) -> Iterator[SampledGame]:
        generator = torch.Generator().manual_seed(seed % (1 << 63))
        for first in range(0, games, SIDE_BY_SIDE):
            yield from self._sample(min(SIDE_BY_SIDE, games - first), temperature, generator)

    def _sample(self, count: int, temperature: float, generator: torch.Generator) -> list[SampledGame]:
        games = [ChessGame(self._max_ply) for _ in range(count)]
        illegal: dict[ChessGame, str] = {}
        memory: Memory = []
        last = torch.full((count, 1), self._first)
        while any(not game.outcome and game not in illegal for game in games):
            logits = self._model.head(self._model(last, memory)[:, -1])
            noise = -torch.empty_like(logits).exponential_(generator=generator).log()
            last = (logits + temperature * noise).argmax(-1, keepdim=True)
            for game, (token,) in zip(games, last.tolist(), strict=True):
                if game.outcome or game in illegal:
                    continue
                if token in game.legal:
                    game.play(tokens.NAMES[token])
                else:
                    illegal[game] = tokens.NAMES[token]
        return [
            SampledGame(
                [tokens.NAMES[move] for move in game.moves],
                "illegal" if game in illegal else tokens.NAMES[game.outcome].strip("()"),
                illegal.get(game),
            )
            for game in games
        ]


def _first_token(config: Config, outcome: str | None) -> int:
    if config.no_outcome_token:
        if outcome is not None:
            raise perdure.BadInput("This run was trained with no_outcome_token, so it cannot take --outcome.")
        return tokens.PADDING
    if config.discard_ply_limit and outcome == "ply-limit":
        raise perdure.BadInput(
            "This run was trained with discard_ply_limit, so it has never seen a game that reaches the limit. "
            "Choose another --outcome."
        )
    return tokens.OUTCOMES[outcome or ("white-mates" if config.discard_ply_limit else "ply-limit")]
