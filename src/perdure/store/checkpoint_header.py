"""The header of a checkpoint or a snapshot, which can be read without torch."""

import json
from pathlib import Path
from typing import Any, BinaryIO

from perdure.disk import retried
from perdure.errors import Damaged
from perdure.store import layout

#: One key, since safetensors keeps several in no fixed order.
METADATA_KEY = "perdure"
#: The safetensors library refuses to read a larger header.
MAX_HEADER = 100_000_000


def parse_header(file: BinaryIO) -> dict[str, Any]:
    """Read a safetensors header, leaving the file at its first tensor. Raises `TypeError` or `ValueError`."""
    return dict(json.loads(file.read(min(int.from_bytes(file.read(8), "little"), MAX_HEADER))))


@retried
def read_content(path: Path) -> dict[str, Any]:
    """Everything in the file except its tensors, unverified. Raises `Damaged`."""
    try:
        with path.open("rb") as file:
            content = dict(json.loads(parse_header(file)["__metadata__"][METADATA_KEY]))
        lists = {"files": list(map(str, content["files"])), "ranks": list(content.get("ranks", ()))}
        return content | lists | {"about": dict(content["about"])}
    except (FileNotFoundError, KeyError, TypeError, ValueError) as error:
        raise Damaged(f"{path} cannot be read ({error})") from None


def read_about(path: Path) -> dict[str, Any]:
    """Perdure's own part of the state, unverified. Raises `Damaged`."""
    return dict(read_content(path)["about"])


def further_files(path: Path) -> list[Path]:
    """The other ranks' files, and the files of frozen tensors that any rank's needs. Raises `Damaged`."""
    content = read_content(path)
    ranks = [layout.rank_file(path, 1 + number) for number in range(len(content["ranks"]))]
    frozen = {name for each in (content, *map(read_content, ranks)) for name in each["files"]}
    return ranks + [layout.frozen_folder(path) / Path(name).name for name in sorted(frozen)]
