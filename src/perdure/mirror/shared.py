"""Objects that several runs use, such as frozen tensors: stored once, and deleted when the last run has dropped them.

No write covers several runs. So a run writes its claim and then looks for a mark of retirement, while whoever deletes
writes that mark and then looks for claims. Whatever the timing, one of them sees the other. A copy's name is never used
again, so a late deletion cannot hit a later copy of the same content.
"""

import os
from collections.abc import Callable
from pathlib import Path

from perdure.mirror.objects import Objects

SHARED = "shared"
_RETIRED = ".retired"


class SharedObjects:
    def __init__(self, objects: Objects) -> None:
        self._objects = objects

    def add(self, checksum: str, path: Path, claim: Callable[[str], None]) -> str:
        """Returns the name of a copy, which is kept while it is claimed. Uploads the file only if no copy exists."""
        there = self._objects.listing(SHARED)
        for copy in there:
            if copy.partition(".")[0] == checksum and not copy.endswith(_RETIRED) and copy + _RETIRED not in there:
                claim(copy)
                # In this order, since the mark is deleted after the copy.
                is_retired = self._objects.size(f"{SHARED}/{copy}{_RETIRED}") is not None
                if not is_retired and self._objects.size(f"{SHARED}/{copy}") == path.stat().st_size:
                    return copy
        claim(copy := f"{checksum}.{os.urandom(8).hex()}")
        self._objects.put(f"{SHARED}/{copy}", path)
        return copy

    def delete_unclaimed(self, claimed: Callable[[], set[str]]) -> None:
        copies = {name.removesuffix(_RETIRED) for name in self._objects.listing(SHARED)}
        unclaimed = copies and copies - claimed()
        for copy in unclaimed:
            self._objects.put(f"{SHARED}/{copy}{_RETIRED}", b"")
        for copy in unclaimed and unclaimed - claimed():
            self._objects.delete([f"{SHARED}/{copy}", f"{SHARED}/{copy}{_RETIRED}"])
