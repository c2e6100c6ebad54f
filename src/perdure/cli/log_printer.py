"""Printing a log as it grows."""

import codecs
import sys
from pathlib import Path

from perdure.formatting import printable

CHUNK = 1 << 20


class LogPrinter:
    """A terminal sees a progress bar being redrawn, and a pipe gets only its last state."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._offset = 0
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        #: The last line, which may yet be redrawn.
        self._open = ""

    def print_more(self, *, is_whole: bool) -> None:
        if not self._path.exists():
            return
        with self._path.open("rb") as file:
            file.seek(self._offset)
            while chunk := file.read(CHUNK):
                self._print(self._decoder.decode(chunk))
            self._offset = file.tell()
        if is_whole:
            self._print_open_line()

    def _print(self, text: str) -> None:
        if sys.stdout.isatty():
            # It gets the returns, but no escape that could drive it.
            print("\r".join(map(printable, text.split("\r"))), end="", flush=True)
            return
        *lines, rest = (self._open + text).split("\n")
        print("".join(f"{_last_state(line)}\n" for line in lines), end="", flush=True)
        self._open = _last_state(rest) + "\r" * rest.endswith("\r")
        if len(self._open) > CHUNK:
            self._print_open_line()

    def _print_open_line(self) -> None:
        print(_last_state(self._open), end="", flush=True)
        self._open = ""


def _last_state(line: str) -> str:
    return line.rstrip("\r").rpartition("\r")[2]
