"""Where recipes keep what they can make again."""

import os
from pathlib import Path


def cache_folder(name: str) -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "perdure"
    return Path(os.environ.get("PERDURE_CACHE") or default) / name
