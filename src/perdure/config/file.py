"""Reading a campaign file, or one of its tables from flags."""

import json
import os
import re
import tomllib
import unicodedata
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from pydantic import BaseModel, TypeAdapter

from perdure.config.identity import text_digest
from perdure.config.settings import Settings
from perdure.config.validation import Invalid, validate
from perdure.config.values import MAX_DEPTH, too_deep
from perdure.errors import BadInput
from perdure.formatting import suggest

MAX_BYTES = 10_000_000

# The TOML parser takes quadratic time over the parts of one dotted key, so such a key is refused beforehand.
_ENDLESS_KEY = re.compile(r"""(?:\.[ \t]*+(?:[\w-]++|"[^"\n]{0,64}+"|'[^'\n]{0,64}+')[ \t]*+){200}""")


TableT = TypeVar("TableT", bound=BaseModel)


@dataclass(frozen=True)
class CampaignFile:
    path: Path  # Absolute.
    shown: str  # As the user typed it.
    digest: str
    text: str
    settings: Settings

    @property
    def root(self) -> Path:
        """What relative paths are relative to, and the working directory of every run."""
        return Path(os.path.normpath(self.path.parent / self.settings.root))

    @property
    def is_script(self) -> bool:
        """Whether it stands for a script that the user starts, whose settings come from environment variables."""
        return self.path.suffix == ".py"

    def error(self, message: str) -> BadInput:
        return BadInput(f"{self.shown}: {message}")


def read_campaign(path: Path) -> CampaignFile:
    return parse_campaign(path, _read_bytes(path))


def parse_campaign(path: Path, raw: bytes, shown: str | None = None) -> CampaignFile:
    """`shown` is the file's name in error messages. The default is its path."""
    shown = shown or str(path)
    text = _decode(path, raw)
    data = _parse(path, text)
    try:
        settings = validate(TypeAdapter(Settings), Settings, data, "a campaign file")
    except Invalid as problem:
        if not problem.path:
            raise BadInput(f"{shown}: {problem.complaint}") from None
        *tables, key = problem.path
        where = f"[{'.'.join(tables)}]" if tables else "the top level"
        complaint = problem.complaint
        if (
            tables
            and key in Settings.model_fields
            and complaint.startswith(", which")
            and "no default" not in complaint
        ):
            complaint = ", which belongs above the first [table]. Move it up."
        if not tables and key in ("sweep", "sweeps", "matrix"):
            complaint = ', which a campaign file does not. Did you mean "grid", or "search"?'
        has = "lacks" if "no default" in complaint else "has"
        raise BadInput(f'{shown}: {where} {has} "{key}"{complaint}') from None
    return CampaignFile(path.parent.resolve() / path.name, shown, text_digest(raw), text, settings)


def from_flags(table: type[TableT], values: dict[str, Any], names: Mapping[str, str] | None = None) -> TableT:
    """Build a table from the flags that were given. `names` maps a key to its flag, where the two differ."""
    try:
        return validate(TypeAdapter(table), table, {k: v for k, v in values.items() if v is not None}, "the command")
    except Invalid as problem:
        flags = [(names or {}).get(key, f"--{key.replace('_', '-')}") for key in problem.path[:1]]
        raise BadInput(
            f"{flags[0]}{problem.complaint}"
            if flags
            else re.sub(r"(\w+)_at", r"--\1-at", problem.complaint.capitalize())
        ) from None


def _read_bytes(path: Path) -> bytes:
    if path.is_dir():
        raise BadInput(f"{path} is a folder. Pass a campaign file, such as digits.toml.")
    if path.suffix == ".py":
        raise BadInput(f'{path} is a script. Run it with python, or put it in the "command" of a campaign file.')
    try:
        with path.open("rb") as file:
            raw = file.read(MAX_BYTES + 1)
    except FileNotFoundError:
        others = sorted(other.name for other in path.parent.glob("*.toml"))
        hint = suggest(path.name, others) if others else '"perdure init digits" writes an example.'
        raise BadInput(f"{path}: no such file. {hint}") from None
    except OSError as error:
        raise BadInput(f"{path}: {error.strerror}.") from None
    if len(raw) > MAX_BYTES:
        raise BadInput(
            f'{path} is over 10 MB, the limit for a campaign file. Keep data in files listed under "inputs".'
        )
    return raw


def _decode(path: Path, raw: bytes) -> str:
    try:
        return raw.decode(json.detect_encoding(raw))
    except UnicodeDecodeError as error:
        line = raw.count(b"\n", 0, error.start) + 1
        raise BadInput(f"{path}: line {line} is not UTF-8. Save the file as UTF-8.") from None


def _parse(path: Path, text: str) -> dict[str, Any]:
    nested = BadInput(f"{path} is nested more than {MAX_DEPTH} deep, which is the limit.")
    if _ENDLESS_KEY.search(text):
        raise nested
    try:
        data = tomllib.loads(text)
    except RecursionError:
        raise nested from None
    except ValueError as error:
        number = re.search(r"at line (\d+)", str(error))
        quoted = "\n    " + text.split("\n")[int(number[1]) - 1].strip()[:200] if number else ""
        quoted = quoted.partition("\r")[0]  # In a terminal, the rest would overwrite it.
        raise BadInput(f"{path} is not valid TOML: {error}.{_hint(text, str(error))}{quoted}") from None
    if too_deep(data):
        raise nested
    return data


def _hint(text: str, error: str) -> str:
    place = re.search(r"at line (\d+), column (\d+)", error)
    rest = text.split("\n")[int(place[1]) - 1][int(place[2]) - 1 :] if place else ""
    if "Invalid value" in error and (word := re.match(r"(none|null|nil)\b|(true|false)\b", rest, re.I)):
        return f" For {word[0]}, write {'{ none = true }' if word[1] else word[0].lower()}."
    if (found := rest[:1]) == "\r" and rest != found:
        return " Save the file with Unix or Windows line endings."
    if found.isascii():
        return ""
    # What is pasted from a web page or a word processor has spaces, quotes and dashes that only look plain.
    name = unicodedata.name(found, "character").lower()
    return f" The character there is a {name} (U+{ord(found):04X}). Type it again as plain text."
