"""A network as a Universal Ataxx Interface program. An invalid line gets an error message and changes nothing."""

import functools
import math
import re
import threading
import time
from collections.abc import Callable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor

import numpy as np

import perdure
from perdure.recipes.ataxx.board import NAMES
from perdure.recipes.ataxx.notation import START, after_move, legal_moves, parse_fen
from perdure.recipes.ataxx.rules import MAX_DEPTH
from perdure.recipes.ataxx.states import TURN, Ataxx, ways_from
from perdure.recipes.kernels import Integers, key_of
from perdure.recipes.selfplay.search import C_PUCT, Network, Search

MAX_SIMULATIONS = 100_000
_LIMITS = ("movetime", "btime", "wtime", "binc", "winc", "movestogo", "nodes", "simulations", "depth")
#: Milliseconds that are left for the answer to arrive.
_LAG = 10


class UaiServer:
    def __init__(self, network: Network, name: str, simulations: int, seed: int, c_puct: float = C_PUCT) -> None:
        self._c_puct = c_puct
        self._network, self._name, self._simulations, self._seed = network, name, simulations, seed
        self._state, self._searches = parse_fen(START), 0
        self._stop, self._speaking = threading.Event(), threading.Lock()
        self._thinker = ThreadPoolExecutor(1)
        self._thought: Future[None] | None = None
        self._endless = False
        # So that loading the compiled code is not on the first move's clock.
        Search(Ataxx(), network, 2)(self._state[None], np.zeros(1, np.int64))

    def serve(self, lines: Iterable[str]) -> None:
        try:
            for command, *words in filter(None, map(str.split, lines)):
                if command == "quit":
                    return
                try:
                    self._obey(command, words)
                except perdure.BadInput as error:
                    self._say(f"info string error: {error}")
            self._finish()
        finally:
            self._stop.set()
            self._thinker.shutdown()

    def _say(self, *lines: str) -> None:
        with self._speaking:
            print(*lines, sep="\n", flush=True)

    def _finish(self) -> None:
        if self._endless:
            self._stop.set()
        thought, self._thought = self._thought, None
        if thought:
            thought.result()

    def _begin(self, work: Callable[[], None], endless: bool = False) -> None:
        self._finish()
        self._stop.clear()
        self._endless = endless
        self._thought = self._thinker.submit(work)

    def _count(self, state: Integers, depth: int) -> None:
        ways = ways_from(state, depth, stopped := self._stop.is_set)
        self._say("info string perft was stopped" if stopped() else f"info depth {depth} nodes {ways}")

    def _obey(self, command: str, words: list[str]) -> None:
        match command:
            case "uai":
                option = f"option name Simulations type spin default {self._simulations} min 1 max {MAX_SIMULATIONS}"
                self._say(f"id name {self._name}", "id author Perdure", option, "uaiok")
            case "isready":
                self._say("readyok")
            case "stop":
                self._stop.set()
                self._finish()
            case "uainewgame":
                self._state = parse_fen(START)
            case "position":
                self._state = _position(words)
            case "setoption":
                if [word.lower() for word in words[:-1]] != ["name", "simulations", "value"]:
                    raise perdure.BadInput("The only option is: setoption name Simulations value N")
                self._simulations = _number("Simulations", words[-1:], 1, MAX_SIMULATIONS)
            case "perft":
                depth = _number("perft", words, 0, MAX_DEPTH)
                self._begin(functools.partial(self._count, self._state, depth))
            case "go":
                self._go(words)
            case _:
                raise perdure.BadInput(f"There is no command {command!r:.40}.")

    def _go(self, words: list[str]) -> None:
        """It always ends in a move, since the other side is waiting for one."""
        began, limits = time.monotonic(), {}
        for at, word in enumerate(words):
            try:
                if word in _LIMITS:
                    limits[word] = _number(word, words[at + 1 : at + 2], -(10**12), 10**12)
                elif word != "infinite" and not (at and words[at - 1] in _LIMITS):
                    raise perdure.BadInput(f"go has no limit {word!r:.40}.")
            except perdure.BadInput as error:
                self._say(f"info string error: {error}")
        seconds, endless = _seconds(limits, "bw"[self._state[TURN]]), "infinite" in words
        unlimited = MAX_SIMULATIONS if endless or seconds < math.inf else self._simulations
        simulations = min(max(limits.get("nodes", limits.get("simulations", unlimited)), 1), MAX_SIMULATIONS)
        self._searches += 1
        self._begin(
            functools.partial(self._think, self._state, simulations, began, began + seconds, self._searches), endless
        )

    def _think(self, state: Integers, simulations: int, began: float, deadline: float, number: int) -> None:
        move = "0000"
        try:
            if not legal_moves(state):
                raise perdure.BadInput("The game is over.")
            search = Search(Ataxx(), self._network, simulations, c_puct=self._c_puct)
            keys = np.array([key_of(self._seed, number)])
            choice = search(state[None], keys, lambda: self._stop.is_set() or time.monotonic() >= deadline)
            move, taken = NAMES[choice.actions[0]], round(1000 * (time.monotonic() - began))
            self._say(f"info nodes {search.nodes} time {taken} score cp {round(1000 * choice.values[0])} pv {move}")
        except (perdure.BadInput, perdure.Diverged) as error:
            self._say(f"info string error: {error}")
        finally:
            if self._endless:
                self._stop.wait()
            self._say(f"bestmove {move}")


def _number(name: str, words: list[str], low: int, high: int) -> int:
    if not (re.fullmatch("-?[0-9]{1,13}", " ".join(words)) and low <= int(words[0]) <= high):
        bounds = f" from {low:,} to {high:,}" if low >= 0 else ""
        raise perdure.BadInput(f"{name} takes a whole number{bounds}, not {' '.join(words)!r:.40}.")
    return int(words[0])


def _seconds(limits: dict[str, int], side: str) -> float:
    allowed = limits.get("movetime", math.inf)
    if (left := limits.get(f"{side}time")) is not None:
        allowed = min(allowed, left / 2, left / max(limits.get("movestogo", 40), 1) + 0.8 * limits.get(f"{side}inc", 0))
    return (allowed - _LAG) / 1000


def _position(words: list[str]) -> Integers:
    at = words.index("moves") if "moves" in words else len(words)
    if words[:at] != ["startpos"] and words[:1] != ["fen"]:
        raise perdure.BadInput("position takes startpos or fen FEN, optionally followed by: moves MOVE...")
    state = parse_fen(" ".join(words[:at]).removeprefix("fen "))
    for move in words[at + 1 :]:
        state = after_move(state, move)
    return state
