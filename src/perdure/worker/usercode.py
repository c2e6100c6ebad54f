"""Importing the user's function, and recording exactly the source that was run."""

import contextlib
import importlib
import importlib.abc
import importlib.util
import inspect
import os
import re
import sys
import tempfile
import traceback
import typing
from collections.abc import Callable, Iterator, Sequence
from importlib.machinery import ExtensionFileLoader, ModuleSpec, SourceFileLoader
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any, NoReturn

from perdure import disk, modules, opened
from perdure.config.fields import is_config_class
from perdure.config.fingerprints import Source, Sources, fingerprint
from perdure.config.scripts import scripts
from perdure.errors import BadInput
from perdure.formatting import suggest
from perdure.store.source import MAX_FILE_BYTES
from perdure.worker.loaded_by_path import listening

_PERDURE = f"{Path(__file__).parent.parent}{os.sep}"
_RECIPES = "perdure.recipes."
#: The modules of libraries. Looking up the files of thousands again would take half of a short inline run.
_INSTALLED: dict[str, ModuleType] = {}


class UserCode(importlib.abc.MetaPathFinder):
    """While entered, it fingerprints each of the user's own modules from the very bytes that it compiles.

    Reading the file again later could record an edit that the run never saw, and a cached `.pyc` could hide one.
    """

    active: "UserCode | None" = None
    #: True while a user's module is being imported.
    importing = False

    def __init__(self, root: Path, function: str) -> None:
        self._root = root
        #: Those that hold a function that the user named are the user's own, even where they are installed.
        self._packages = {_package_of(function)}
        self._sources: Sources = {}
        self._files: set[str] = set()
        self._commands: set[int] = set()
        self._seen: set[str] = set()
        #: The bytes of each source file, by its path from the root. One that is too large to store is cut short.
        self.contents: dict[str, bytes] = {}
        #: The other files that have been opened, except in `own_folders`, which are Perdure's.
        self.read: opened.Openings = {}
        self.written: opened.Openings = {}
        self.own_folders: tuple[str, ...] = ()

    @classmethod
    @contextlib.contextmanager
    def of(cls, root: Path, function: str, pythonpath: Sequence[str] = ()) -> Iterator["UserCode"]:
        """Enter the campaign's folder. A fork server's worker reuses the server's instance, which saw the preloads."""
        if cls.active is not None:
            yield cls.active
            return
        code, path = cls(root, function), sys.path.copy()
        # In the driver's own process, each attempt still gets modules of its own.
        folders = [os.path.normpath(root / folder) for folder in (*pythonpath, ".")]
        hidden = code._forget_modules(folders)
        sys.meta_path.insert(0, code)
        sys.path[:0] = folders
        importlib.invalidate_caches()
        cls.active = code
        try:
            with contextlib.chdir(root), listening(code._record_file, code._record_command, code._record_opening):
                yield code
        finally:
            cls.active = None
            sys.meta_path.remove(code)
            sys.path[:] = path
            code._forget_modules(folders)
            for name in code._sources:
                sys.modules.pop(name, None)
            sys.modules.update(hidden)

    def _forget_modules(self, folders: list[str]) -> dict[str, ModuleType]:
        inside, own = tuple(folder + os.sep for folder in folders), tuple(filter(None, self._packages))
        forgotten = {}
        for name, module in sys.modules.copy().items():
            if (_INSTALLED.get(name) is module and not (own and name.startswith(own))) or name == "__main__":
                continue
            if (place := _place_of(module)).startswith(inside) and self._owns(name, place):
                forgotten[name] = sys.modules.pop(name)
            elif place and _is_installed(place):
                _INSTALLED[name] = module
        return forgotten

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        for finder in sys.meta_path:
            spec = finder.find_spec(name, path, target) if finder is not self and hasattr(finder, "find_spec") else None
            if spec is not None:
                if isinstance(spec.loader, SourceFileLoader) and self._owns(name, spec.origin):
                    if type(spec.loader) is SourceFileLoader:
                        spec.loader = _RecordingLoader(name, spec.loader.path, self._record)
                    else:  # A library's, such as beartype's, may rewrite the code, so it stays.
                        self._record(name, spec.loader.path, spec.loader.get_data(spec.loader.path))
                        spec.loader.path_stats = _no_stats  # type: ignore[method-assign]
                elif isinstance(spec.loader, ExtensionFileLoader):
                    self._record_file(spec.loader.path)
                return spec
        return None

    def _record_file(self, file: str) -> None:
        """Of code that is not imported from its source."""
        path = os.path.abspath(file)
        if path not in self._files:
            self._files.add(path)
            if self._is_users_file(path):
                self._record(os.path.relpath(path, self._root), path, Path(path).read_bytes())

    def _record_command(self, command: list[str]) -> None:
        if (key := hash(tuple(command))) not in self._commands:
            self._commands.add(key)
            for name in scripts(command, self._root):
                self._record_file(str(self._root / name))

    def _record_opening(self, arguments: tuple[Any, ...]) -> None:
        opened.note(arguments, self.read, self.written, self.own_folders)

    def _is_users_file(self, path: str) -> bool:
        if not self._owns("", path):
            return False
        # Compilers, such as that of torch.compile, load what they generate by its path.
        is_generated = re.search("cache|inductor|triton", os.path.dirname(os.path.relpath(path, self._root)), re.I)
        return not is_generated and disk.is_file(path)

    def _owns(self, name: str, file: Any) -> bool:
        if name.partition(".")[0] in self._packages:
            return not file.startswith(_PERDURE)
        if _is_installed(file):
            return False
        # Libraries generate modules in caches and in temporary folders.
        path = Path(file)
        generated = ".cache" in path.parts or str(path).startswith(os.path.join(tempfile.gettempdir(), "tmp"))
        return path.is_relative_to(self._root) or not generated

    def _record(self, name: str, path: str, source: bytes) -> None:
        self._files.add(os.path.abspath(path))
        self._sources[name] = Source(path=os.path.relpath(path, self._root), fingerprint=fingerprint(source, path))
        self.contents[os.path.relpath(path, self._root)] = source[: MAX_FILE_BYTES + 1]

    def sources(self) -> Sources:
        """What has been imported so far. A built-in recipe has a behaviour version instead of its source."""
        # In a forked worker, going through all modules would copy much of the server's memory.
        loaded = sys.modules.copy() if _RECIPES.rstrip(".") in sys.modules else {}
        recipes = {name: module for name, module in loaded.items() if name.startswith(_RECIPES)}
        used = {name: vars(module).get("BEHAVIOUR") for name, module in recipes.items()}
        return self._sources | {name: Source(path=None, fingerprint=f"v{n}") for name, n in used.items() if n}

    def imported(self, script: Path, known: Sources) -> Sources:
        """A script and those of the user's modules that Python has imported by itself, unless they are `known`."""
        for file in [str(script), *(_place_of(sys.modules.get(name)) for name in modules.not_inherited())]:
            if file not in self._seen and (file == str(script) or file.endswith((".py", ".so"))):
                self._seen.add(file)
                if file == str(script) or self._is_users_file(os.path.abspath(file)):
                    self._record(os.path.relpath(file, self._root), file, Path(file).read_bytes())
        return {name: source for name, source in self._sources.items() if name not in known}

    def preload(self, names: list[str]) -> None:
        for name in names:
            self._import(name, "preload")

    def function(self, reference: str, key: str, argument: str) -> Callable[..., Any]:
        """`key` is where the user named it, and `argument` what it is given."""
        place, _, name = reference.rpartition(":")
        self._packages.add(_package_of(reference))
        module = self._import(place, key) if _package_of(reference) else self._import_file(place, key)
        function = getattr(module, name, None)
        if not callable(function):
            known = [n for n, v in vars(module).items() if inspect.isfunction(v) and not n.startswith("_")]
            raise BadInput(f'"{key}" names "{name}", which {place} does not define. {suggest(name, known)}')
        try:
            inspect.signature(function).bind(None)
        except TypeError:
            raise BadInput(
                f'"{key}" names a function that cannot take a {argument}. Write it as {name}({argument}).'
            ) from None
        return typing.cast(Callable[..., Any], function)

    def _import_file(self, place: str, key: str) -> ModuleType:
        file = self._root / place
        if not disk.is_file(file):
            others = [os.path.relpath(other, self._root) for other in sorted(file.parent.glob("*.py"))]
            hint = suggest(place, others) if others else f"Its path is relative to {self._root}."
            raise BadInput(f'"{key}" names {place}, which does not exist. {hint}')
        file = Path(os.path.normpath(file))
        top, parts = file.parent, [file.stem]
        while disk.is_file(top / "__init__.py") and top.name.isidentifier():
            top, parts = top.parent, [top.name, *parts]
        sys.path[:0] = dict.fromkeys([str(file.parent), str(top)])
        if len(parts) > 1 and file.stem.isidentifier():
            return self._import(".".join(parts), key)
        name = file.stem.replace(".", "_")
        if getattr(sys.modules.get(name), "__file__", None) == str(file):
            return sys.modules[name]
        name = f"{name}_" if name in sys.modules else name  # Such as code.py: the standard module keeps its name.
        loader = _RecordingLoader(name, str(file), self._record)
        spec = importlib.util.spec_from_file_location(name, file, loader=loader)
        assert spec is not None
        sys.modules[name] = module = importlib.util.module_from_spec(spec)
        with self._importing(name, key):
            loader.exec_module(module)
        return module

    def _import(self, name: str, key: str) -> ModuleType:
        with self._importing(name, key):
            return importlib.import_module(name)

    @contextlib.contextmanager
    def _importing(self, name: str, key: str) -> Iterator[None]:
        arguments, sys.argv = sys.argv, sys.argv[:1]
        UserCode.importing = True
        try:
            yield
        except (Exception, SystemExit) as error:
            if isinstance(error, ModuleNotFoundError) and f"{name}.".startswith(f"{error.name}."):
                hint = "Install it." if key == "preload" else 'Install it, or name a file, as in "train.py:train".'
                raise BadInput(f'"{key}" names the module {name}, which cannot be found. {hint}') from None
            if isinstance(error, BadInput) and name.startswith(_RECIPES):
                raise  # A missing extra.
            raise BadInput(f'importing {name}, named by "{key}", failed:\n\n{user_traceback(error)}') from error
        finally:
            UserCode.importing, sys.argv = False, arguments


def _is_installed(file: str) -> bool:
    """Without pathlib, since a script's start asks this of thousands of modules."""
    in_site = not {"site-packages", "dist-packages"}.isdisjoint(file.split(os.sep))
    return in_site or file.startswith((modules.STANDARD_LIBRARY, _PERDURE))


def _no_stats(path: str) -> NoReturn:
    """A loader then compiles the source. Its cached `.pyc` would miss an edit of the same size in the same second."""
    raise OSError


def _package_of(function: str) -> str | None:
    place = function.rpartition(":")[0]
    return None if place.endswith(".py") else place.partition(".")[0] or None


def _place_of(module: object) -> str:
    """Its file, or the folder of a package that has none."""
    attributes = getattr(module, "__dict__", {})
    if isinstance(file := attributes.get("__file__"), str):
        return file
    try:
        return str(next(iter(attributes["__path__"])))
    except (KeyError, StopIteration, TypeError):
        return ""


class _RecordingLoader(SourceFileLoader):
    def __init__(self, name: str, path: str, record: Callable[[str, str, bytes], None]) -> None:
        super().__init__(name, path)
        self._record = record

    def get_code(self, fullname: str) -> CodeType:
        source = self.get_data(self.path)
        self._record(fullname, self.path, source)
        return compile(source, self.path, "exec", dont_inherit=True)


def config_class(function: Callable[..., Any]) -> type | None:
    """The dataclass or pydantic model in an annotation such as `run: perdure.Run[Config]`."""
    parameter = next(iter(inspect.signature(function).parameters.values()))
    try:
        holder = type("Holder", (), {"__annotations__": {"run": parameter.annotation}})
        hint = typing.get_type_hints(holder, {}, getattr(inspect.unwrap(function), "__globals__", {}))["run"]
    except NameError as error:
        raise BadInput(
            f'the annotation of "{parameter.name}" cannot be read: {error}. Import that name at the top of the file.'
        ) from None
    if is_config_class(hint):
        raise BadInput(f"the function is given a run, not a config. Annotate it as perdure.Run[{hint.__name__}].")
    kind = next(iter(typing.get_args(hint)), Any)
    if kind is Any:
        return None
    if not is_config_class(kind):
        name = getattr(kind, "__name__", kind)
        raise BadInput(f"the config, {name}, is not a dataclass or a pydantic model. Add @dataclass(frozen=True).")
    return typing.cast(type, kind)


def user_traceback(error: BaseException) -> str:
    """A traceback without the frames by which Perdure and importlib reached the user's code."""
    report = traceback.TracebackException.from_exception(error)
    machinery = (f"{_PERDURE}worker", "<frozen importlib", importlib.__file__, contextlib.__file__)
    report.stack[:] = [frame for frame in report.stack if not frame.filename.startswith(machinery)]
    return "".join(report.format()).rstrip()
