"""The chess generator beside rust-chess on one core, and beside a step of the toy model. It needs rust-chess."""

import random
import sys

import rust_chess
import torch
from turns import seconds

from perdure.recipes.chess.data import Batch
from perdure.recipes.chess.generator import Generator
from perdure.recipes.chess.loss import head_loss
from perdure.recipes.chess.model import SIZES, Decoder


def peer(games: int) -> None:
    """It is spared the draws by rule, and writes no tokens."""
    for _ in range(games):
        board = rust_chess.Board(mode=rust_chess.RepetitionDetectionMode.NONE)
        for _ in range(255):
            if not (moves := list(board.generate_legal_moves())):
                break
            board.make_move(random.choice(moves), False)


def main() -> int:
    torch.set_num_threads(1)
    plain, boosted = Generator(), Generator(mate_boost=1)
    theirs, ours, two, mates = seconds(
        lambda: peer(500),
        lambda: plain.games(0, 0, 10_000),
        lambda: plain.games(0, 0, 10_000, threads=2),
        lambda: boosted.games(0, 0, 5000),
    )
    ratio = (10_000 / ours) / (500 / theirs)
    print(f"games a second: rust-chess {500 / theirs:,.0f}, Perdure {10_000 / ours:,.0f} ({ratio:.1f}x)")
    print(f"on two threads {10_000 / two:,.0f}; with mate_boost = 1, on one, {5000 / mates:,.0f}")

    model, batch = Decoder(SIZES["toy"]), Batch.of(plain.games(0, 0, 32))
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)

    def step() -> None:
        head_loss(model.vectors(batch.sequences, batch.positions), model.head.matrix(), batch.targets).backward()
        optimizer.step()
        optimizer.zero_grad()

    making, learning = seconds(lambda: Batch.of(plain.games(0, 0, 32)), step)
    print(
        f"32 games: made in {making * 1e3:.1f} ms, a toy step takes {learning * 1e3:.0f} ms ({making / learning:.2%})"
    )
    return 0 if ratio >= 5 and making < learning / 10 else 1


if __name__ == "__main__":
    sys.exit(main())
