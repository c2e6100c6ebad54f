"""Moves this process's memory into huge pages, which halves the time that a fork of it takes to start and to end.

The template processes run it once they have imported everything. Before Linux 6.1 it has no effect.
"""

import ctypes
from pathlib import Path

MADV_COLLAPSE, SIZE = 25, 2**21

madvise = ctypes.CDLL(None).madvise
madvise.argtypes = ctypes.c_size_t, ctypes.c_size_t, ctypes.c_int
for line in Path("/proc/self/maps").read_text().splitlines():
    addresses, access, _, _, _, *name = line.split()
    if access == "rw-p" and name in ([], ["[heap]"]):
        start, end = (int(address, 16) for address in addresses.split("-"))
        for page in range(start + -start % SIZE, end - SIZE + 1, SIZE):
            madvise(page, SIZE, MADV_COLLAPSE)
