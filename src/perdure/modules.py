"""Which modules had been imported at a given moment, and where Python's own are.

In a forked worker, touching the thousands of names in `sys.modules` would copy much of the server's memory. So the
server notes its own once, and a worker reads only those that it has added.
"""

import itertools
import os
import sys
import sysconfig
from collections import ChainMap
from collections.abc import Container

STANDARD_LIBRARY = os.path.join(sysconfig.get_path("stdlib"), "")

_inherited: dict[str, None] = {}


def note_inherited() -> None:
    """For a fork server, once it has imported all that it will."""
    _inherited.clear()
    _inherited.update(dict.fromkeys(sys.modules))


def _added() -> list[str] | None:
    """None unless the inherited names are still the first ones."""
    if not _inherited or (count := len(sys.modules) - len(_inherited)) < 0:
        return None
    *added, before = itertools.islice(reversed(sys.modules), count + 1)
    return added[::-1] if before == next(reversed(_inherited)) else None


def not_inherited() -> list[str]:
    """At least those, in the order of their import."""
    return list(sys.modules) if (added := _added()) is None else added


def imported_so_far() -> Container[str]:
    return set(sys.modules) if (added := _added()) is None else ChainMap(dict.fromkeys(added), _inherited)
