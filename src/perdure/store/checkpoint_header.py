"""The header of a checkpoint or a snapshot, which can be read without torch."""

import json
from pathlib import Path
from typing import Any

from perdure.errors import Damaged
from perdure.store.files import retried

#: One key, since safetensors keeps several in no fixed order.
METADATA_KEY = "perdure"
#: The safetensors library refuses to read a larger header.
MAX_HEADER = 100_000_000


@retried
def read_about(path: Path) -> dict[str, Any]:
    """Perdure's own part of the state, unverified. Raises `Damaged`."""
    try:
        with path.open("rb") as file:
            header = json.loads(file.read(min(int.from_bytes(file.read(8), "little"), MAX_HEADER)))
        return dict(json.loads(header["__metadata__"][METADATA_KEY])["about"])
    except (FileNotFoundError, KeyError, TypeError, ValueError) as error:
        raise Damaged(f"{path} cannot be read ({error})") from None
