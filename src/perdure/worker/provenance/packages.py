"""The versions of the installed packages that this process has imported.

`importlib.metadata.packages_distributions` answers the same question, but takes a second in a large environment.
"""

import contextlib
import functools
import json
import os
import re
import sys
from collections.abc import Iterable, Iterator
from importlib.metadata import PathDistribution
from pathlib import Path

import perdure
from perdure import modules
from perdure.store.provenance import Provenance

NOT_INSTALLED = "not installed"
_METADATA = re.compile(r"([^-]+)(?:-([^-]+).*)?\.(?:dist|egg)-info")
#: The first part of each path in a RECORD.
_TOP = re.compile(r"\n(\w+)[./]")


class Imported:
    """A package keeps the version that it had when it was first seen, since the one on disk may be replaced."""

    def __init__(self) -> None:
        self.packages = {"perdure": perdure.__version__}
        #: For each top-level module, the folders from which it was imported.
        self.folders: dict[str, list[str]] = {}
        #: The folders of the packages that were found on a path which the user's code or campaign file has added.
        self.added_folders: dict[str, None] = {}
        self._first_path = {os.path.abspath(folder) for folder in sys.path}
        self._seen = set(sys.stdlib_module_names) | {"__main__", "__mp_main__", "perdure"}

    def look(self) -> None:
        if self._seen.issuperset(names := modules.not_inherited()):
            return
        new = [name for name in names if "." not in name and name not in self._seen]
        self._seen.update(names)
        for name in new:
            for folder in _folders_of(sys.modules.get(name)):
                providers = _providers(folder, _changed(folder)).get(name, [])
                self.packages |= {_name(each): _version(each) for each in providers if _name(each) not in self.packages}
                if providers and folder not in self._first_path:
                    self.added_folders[folder] = None
                self.folders.setdefault(name, []).append(folder)

    def version_of(self, package: str, added: Iterable[str]) -> str:
        """Also of one that has yet to be imported."""
        self.look()
        if package in self.packages:
            return self.packages[package]
        installed = (each for folder in (*added, *sys.path) for each in _installed(folder, _changed(folder)))
        return next((_version(each) for each in installed if _name(each) == package), NOT_INSTALLED)


#: A fork server looks once, and its workers start from what it saw.
IMPORTED = Imported()


def changes_since(before: Provenance, root: str) -> dict[str, tuple[str, str]]:
    """The packages whose version is now another, each with both. None of the user's code need have been imported."""
    added = [os.path.normpath(os.path.join(root, folder)) for folder in before.package_paths]
    now = {name: IMPORTED.version_of(name, added) for name in before.packages}
    return {name: (version, now[name]) for name, version in before.packages.items() if now[name] != version}


def _folders_of(module: object) -> Iterator[str]:
    """From its own attributes alone, since a lazy module does work when it is asked for one."""
    attributes = getattr(module, "__dict__", {})
    with contextlib.suppress(TypeError):
        for place in attributes.get("__path__") or [attributes.get("__file__")]:
            yield os.path.dirname(os.path.abspath(place))


def _changed(folder: str) -> int:
    try:
        return os.stat(folder or ".").st_mtime_ns
    except OSError:
        return 0


@functools.cache
def _installed(folder: str, changed: int) -> list[Path]:
    try:
        return [Path(folder, name) for name in os.listdir(folder or ".") if _METADATA.fullmatch(name)]
    except OSError:
        return []


@functools.cache
def _providers(folder: str, changed: int) -> dict[str, list[Path]]:
    found: dict[str, list[Path]] = {}
    for path in _installed(folder, changed):
        with contextlib.suppress(OSError, ValueError):
            package = PathDistribution(path)
            listed = (package.read_text("top_level.txt") or "").split()
            listed = listed or _TOP.findall("\n" + (package.read_text("RECORD") or ""))
            for name in {*listed, path.name.partition("-")[0]}:
                found.setdefault(name, []).append(path)
    return found


def _name(path: Path) -> str:
    return re.sub(r"[_.]+", "-", path.stem.partition("-")[0]).lower()


def _version(path: Path) -> str:
    """One that was installed from git has its commit too, since many commits share a version."""
    package, match = PathDistribution(path), _METADATA.fullmatch(path.name)
    version = (match and match[2]) or "unknown"
    with contextlib.suppress(KeyError, OSError, TypeError, ValueError):
        version = package.version if version == "unknown" else version
        return f"{version} (commit {json.loads(package.read_text('direct_url.json') or '')['vcs_info']['commit_id']})"
    return version
