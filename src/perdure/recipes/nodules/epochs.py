"""Copies of another trainer's checkpoints that a kill cannot tear, each with the rows of the epochs up to it."""

import json
from pathlib import Path

import xxhash

import perdure
from perdure.recipes.files import is_there, write_whole

FITNESS = "val/fitness"
#: The newest are kept, and the best as of each.
_KEPT = 2


class Epochs:
    """It opens at the newest epoch whose own weights and best weights are whole."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self.rows: list[dict[str, float]] = []
        self._digests: list[str] = []
        paths = folder.iterdir() if is_there(folder) else ()
        records = sorted((path for path in paths if path.match("[0-9]*.json")), reverse=True)
        for record in records:
            try:
                kept = json.loads(record.read_bytes())
                self.rows, self._digests = kept["rows"], kept["digests"]
                if all(
                    _digest(self._path(n).read_bytes()) == self._digests[n - 1] for n in self._needed(len(self.rows))
                ):
                    return
            except (FileNotFoundError, ValueError, LookupError):
                pass
            print(f"warning: the checkpoint of epoch {record.stem.lstrip('0')} is damaged.")
        if records:
            raise perdure.BadInput(
                f"Every checkpoint in {folder} is damaged. Pass --force to train the run from scratch."
            )

    def _path(self, epoch: int) -> Path:
        return self._folder / f"{epoch:06}.pt"

    def _best(self, epochs: int) -> int:
        return max(range(epochs, 0, -1), key=lambda epoch: self.rows[epoch - 1][FITNESS])

    def _needed(self, epochs: int) -> set[int]:
        return {epochs, self._best(epochs)}

    @property
    def last(self) -> Path | None:
        return self._path(len(self.rows)) if self.rows else None

    @property
    def best_epoch(self) -> int:
        return self._best(len(self.rows))

    @property
    def best(self) -> Path:
        return self._path(self.best_epoch)

    def add(self, checkpoint: bytes, row: dict[str, float]) -> None:
        self.rows.append(row)
        self._digests.append(_digest(checkpoint))
        self._folder.mkdir(exist_ok=True)
        write_whole(path := self._path(len(self.rows)), checkpoint)
        write_whole(path.with_suffix(".json"), json.dumps({"rows": self.rows, "digests": self._digests}).encode())
        newest = range(1, len(self.rows) + 1)[-_KEPT:]
        kept = {self._path(n).with_suffix(".json") for n in newest} | {
            self._path(m) for n in newest for m in self._needed(n)
        }
        for old in sorted(set(self._folder.iterdir()) - kept, key=lambda file: file.suffix):
            old.unlink()


def _digest(content: bytes) -> str:
    return xxhash.xxh3_64_hexdigest(content)
