"""Another program as a player, over the Universal Ataxx Interface."""

import contextlib
import queue
import shlex
import subprocess
import threading
import time
from collections.abc import Sequence

import numpy as np
import psutil

import perdure
from perdure.recipes.ataxx.board import NAMED, PASS
from perdure.recipes.ataxx.notation import after_move, fen_of, legal_moves
from perdure.recipes.ataxx.states import PLY
from perdure.recipes.kernels import Integers
from perdure.recipes.selfplay.search import Choice

#: A player whose name starts with this is a command to run.
PREFIX = "uai:"
#: A longer line is read as several, and so many lines may wait to be read.
_LINE, _WAITING = 1 << 16, 1000


class UaiPlayer:
    """Raises `BadInput` if the program fails or plays an illegal move. A forfeit would look like a real score."""

    def __init__(self, command: str, go: str, options: Sequence[tuple[str, str]], timeout: float) -> None:
        self._command, self._go, self._timeout = command, go, timeout
        try:
            arguments = shlex.split(command) or [""]
            self._process = psutil.Popen(
                arguments, stdin=subprocess.PIPE, stdout=subprocess.PIPE, encoding="utf-8", errors="replace"
            )
        except (OSError, ValueError) as error:
            raise self._error(f"cannot be started: {error}") from None
        self._lines: queue.Queue[str] = queue.Queue(_WAITING)
        threading.Thread(target=self._read, daemon=True).start()
        try:
            self._introduce(options)
        except BaseException:
            self.close()
            raise

    def _introduce(self, options: Sequence[tuple[str, str]]) -> None:
        offered: list[str] = []
        self._ask(["uai"], "uaiok", offered)
        for name, _ in options:
            # UAI programs ignore an option that they do not have.
            if name.lower() not in map(str.lower, offered):
                raise self._error(f'has no option "{name}". It has: {", ".join(offered) or "none"}')
        self._ask([*(f"setoption name {name} value {value}" for name, value in options), "isready"], "readyok")
        self._ask(["uainewgame", "isready"], "readyok")

    def __call__(self, states: Integers, keys: Integers) -> Choice:
        actions = np.array([self._move(state) for state in states])
        policy, values = np.ones((len(states), 1), np.float32), np.full(len(states), np.nan, np.float32)
        return Choice(actions, actions[:, None].astype(np.int16), policy, values)

    def _move(self, state: Integers) -> int:
        if legal_moves(state) == ["0000"]:  # UAI programs differ in how they write a pass.
            return PASS
        fen = f"{fen_of(state)} {1 + state[PLY] // 2}"
        move = "".join(self._ask([f"position fen {fen}", f"go {self._go}"], "bestmove")[:1])
        try:
            after_move(state, move)
        except perdure.BadInput as error:
            raise self._error(f"played an invalid move in {fen}: {str(error).rstrip('.')}") from None
        return NAMED[move.lower()]

    def _ask(self, lines: list[str], answer: str, options: list[str] | None = None) -> list[str]:
        """The words after `answer`. The names of the options that it offers meanwhile are added to `options`."""
        with contextlib.suppress(BrokenPipeError):
            print(*lines, sep="\n", file=self._process.stdin, flush=True)
        deadline = time.monotonic() + self._timeout
        with contextlib.suppress(queue.Empty):
            while (left := deadline - time.monotonic()) > 0:
                if not (line := self._lines.get(timeout=left)):
                    raise self._error(f'exited before it answered "{lines[-1]}"')
                match line.split():
                    case [first, *rest] if first == answer:
                        return list(rest)
                    case ["option", "name", *rest] if options is not None:
                        options.append(" ".join(rest).partition(" type ")[0])
        raise self._error(
            f'did not answer "{lines[-1]}" with {answer} in {self._timeout:g} s. Raise --timeout if it needs longer'
        )

    def _read(self) -> None:
        with self._process.stdout as output:
            while line := output.readline(_LINE):
                self._lines.put(line)
        self._lines.put("")

    def _error(self, what: str) -> perdure.BadInput:
        return perdure.BadInput(f"The UAI program {self._command!r:.200} {what}.")

    def close(self) -> None:
        """End the program and its child processes, since the command may be a wrapper script."""
        family = []
        with contextlib.suppress(psutil.Error):
            family = [self._process, *self._process.children(recursive=True)]
        with contextlib.suppress(BrokenPipeError), self._process.stdin as requests:
            requests.write("quit\n")
        for process in psutil.wait_procs(family, timeout=1)[1]:
            with contextlib.suppress(psutil.Error):
                process.kill()
        self._process.wait()
