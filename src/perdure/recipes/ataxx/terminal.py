"""A game between a person and a player."""

import numpy as np

import perdure
from perdure.recipes.ataxx.board import NAMES
from perdure.recipes.ataxx.matches import Player
from perdure.recipes.ataxx.notation import after_move, fen_of, legal_moves, picture
from perdure.recipes.ataxx.states import PLY, THEM, TURN, US, Ataxx
from perdure.recipes.kernels import Integers, key_of

HELP = "Type a move: b2 clones to b2, and a1c3 jumps. Or: moves, undo, quit."


def play(state: Integers, side: str, opponent: Player, seed: int) -> None:
    print(f"You are {side}. {HELP}")
    earlier: list[Integers] = []
    while legal := legal_moves(state):
        mover = "xo"[state[TURN]]
        if mover != side or legal == ["0000"]:
            move = NAMES[opponent(state[None], np.array([key_of(seed, state[PLY])])).actions[0]]
            print(f"{mover} has to pass." if move == "0000" else f"{mover} plays {move}.")
            state = after_move(state, move)
        elif (reached := _turn(state, earlier)) is not None:
            state = reached
        else:
            print(f'To continue from here: --side {side} --fen "{fen_of(state)}"')
            return
    result = Ataxx().moves(state[None]).results[0] * (1 if "xo"[state[TURN]] == side else -1)
    print(_shown(state), ("A draw.", "You win.", "You lose.")[result], sep="\n")


def _turn(state: Integers, earlier: list[Integers]) -> Integers | None:
    print(_shown(state))
    while True:
        try:
            typed = "".join(input("> ").lower().replace("-", "").split())
        except (EOFError, KeyboardInterrupt):
            print()
            return None
        if typed in ("quit", "exit", "q"):
            return None
        if typed == "undo" and earlier:
            return earlier.pop()
        if answer := {
            "moves": " ".join(legal_moves(state)),
            "undo": "There is no move to undo.",
            "": HELP,
            "help": HELP,
        }.get(typed):
            print(answer)
            continue
        try:
            reached = after_move(state, typed)
        except perdure.BadInput as error:
            print(error)
        else:
            earlier.append(state)
            return reached


def _shown(state: Integers) -> str:
    x, o = (int(state[column]).bit_count() for column in ((THEM, US) if state[TURN] else (US, THEM)))
    return f"\n{picture(state)}    x {x}, o {o}"
