"""A run's images, texts and histograms, as far as the page has room for them."""

import base64
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

from perdure.formatting import strict_json
from perdure.store.history import History
from perdure.store.media import Medium, read_image, read_media

#: The limits for a whole report, and for one run in it. In the dashboard, one run gets the larger limit.
ROOM_BYTES, RUN_BYTES = 4_000_000, 1_000_000


def media_of(history: History, room: int, address: str | None = None) -> tuple[dict[str, Any], int]:
    """Returns the media and their size. With an `address`, images are linked instead of embedded."""
    by_name: dict[str, list[Medium]] = {}
    for medium in read_media(history):
        by_name.setdefault(medium.name, []).append(medium)
    shown, used, total = [], 0, sum(map(len, by_name.values()))
    for medium in filter(None, itertools.chain(*itertools.zip_longest(*map(_spread, by_name.values())))):
        if medium.path and not address and used + medium.path.stat().st_size * 4 // 3 > room:
            continue
        if (entry := _entry(medium, address)) and used + (size := len(strict_json(entry))) <= room:
            shown.append(entry)
            used += size
    fix = "In Python, run.media() returns them all." if address else "Use perdure ui to see more."
    note = f"Showing only {len(shown):,} of this run's {total:,} images, texts and histograms. {fix}"
    places = {name: place for place, name in enumerate(by_name)}
    shown.sort(key=lambda entry: (places[entry["name"]], entry["step"]))
    return {"media": shown, "mediaNote": note if len(shown) < total else None} if total else {}, used


def _spread(media: Sequence[Medium]) -> Iterator[Medium]:
    """The last, the first, and then ever more closely in between."""
    order = sorted(range(1, len(media) - 1), key=lambda index: -(index & -index))
    return (media[index] for index in dict.fromkeys([len(media) - 1, 0, *order]))


def _entry(medium: Medium, address: str | None) -> dict[str, Any] | None:
    entry = {name: value for name, value in vars(medium).items() if value is not None and name != "path"}
    if medium.path is None:
        return entry
    if address is not None:
        return entry | {"source": f"{address}/{medium.path.name}"}
    png = read_image(medium.path)
    return entry | {"source": f"data:image/png;base64,{base64.b64encode(png).decode()}"} if png else None
