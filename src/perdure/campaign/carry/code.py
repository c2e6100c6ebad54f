"""Statements that define a live function or class again, with the variables that it reads."""

import ast
import builtins
import contextlib
import enum
import functools
import inspect
import sys
import types
import typing
from collections.abc import Callable, Iterable
from typing import Any

from perdure.campaign.carry import definitions
from perdure.campaign.carry.definitions import Definitions, Namespace, Statement, Uncarried
from perdure.campaign.carry.imports import is_importable, is_users
from perdure.campaign.carry.listing import Circular, Listing
from perdure.campaign.carry.values import ValueWriter
from perdure.config.fields import is_config_class, is_model
from perdure.worker.rebuild import is_method_of, outline

_CACHED = type(functools.cache(print))
_UNSET = object()
#: How the names begin that Python itself keeps in a class.
_MACHINERY = ("__", "_abc_", "_field_defaults", "_fields", "_is_protocol")


def _imported_module(namespace: Namespace) -> str | None:
    name = namespace.get("__name__", "")
    return name if is_importable(name) and vars(sys.modules[name]) is namespace else None


class CodeWriter:
    def __init__(self) -> None:
        self.listing = Listing()
        self.definitions = Definitions()
        self.write = ValueWriter(self.listing, self._definition).write
        self.assigns_globals = False
        #: Actions that are postponed until an object that is being written exists.
        self._waiting: list[Callable[[], None]] = []

    def finish(self) -> None:
        while self._waiting:
            self._waiting.pop(0)()

    def _soon(self, action: Callable[[], None]) -> None:
        """Run the action now if possible, since a later statement may call the function that needs it."""
        try:
            with self.listing.all_or_nothing():
                count = len(self._waiting)
                action()
        except Circular:
            self._waiting[count:] = [action]

    def _definition(self, value: Any) -> str | None:
        if isinstance(value, type):
            with self.listing.writing(value.__name__):
                return self._class(value)
        is_function = isinstance(value, types.FunctionType)
        if not is_function and not (callable(value) and "__wrapped__" in getattr(value, "__dict__", ())):
            return None
        if isinstance(value, types.MethodType | staticmethod):
            return None
        inner = inspect.unwrap(value)
        with self.listing.writing(getattr(inner, "__name__", "a function")):
            maker = value.__globals__.get("__name__", "") if is_function else type(value).__module__
            is_own = isinstance(inner, types.FunctionType) and not _imported_module(inner.__globals__)
            if type(value) is _CACHED:
                cache = f"{self.write(functools.lru_cache)}(**{value.cache_parameters()})"
                return self.listing.assign(value, f"{cache}({self.write(value.__wrapped__)})")
            if inner is not value and is_own and is_importable(maker) and not is_users(maker):
                # A library's wrapper is best made by that library.
                node, text = self.definitions.of_function(inner)
                if node.decorator_list:
                    return self._again(value, inner.__code__.co_qualname, node, text, inner.__globals__, [inner])
            return self._function(value) if is_function else None

    def _member(self, value: Any, qualname: str, namespace: Namespace) -> str | None:
        """What was written in a class's body comes with that class."""
        owner, *path = qualname.split(".")
        kind = namespace.get(owner)
        if path and functools.reduce(lambda found, name: getattr(found, name, None), path, kind) is value:
            return ".".join([self.write(kind), *path])
        return None

    def _function(self, function: types.FunctionType) -> str:
        """Its defaults and its closure are the live ones, whatever the names that gave them stand for now."""
        listing, code, namespace = self.listing, function.__code__, function.__globals__
        if member := self._member(function, code.co_qualname, namespace):
            return member
        node, _ = self.definitions.of_function(function)
        node.decorator_list, node.returns, node.args.defaults = [], None, []
        node.args.kw_defaults = [None] * len(node.args.kwonlyargs)
        for argument in ast.iter_child_nodes(node.args):
            argument.annotation = None  # type: ignore[attr-defined]
        module = _imported_module(namespace)
        is_global = module is None and code.co_qualname == node.name and namespace.get(node.name) is function
        node.name = node.name if is_global else listing.new_name()
        cells = dict(zip(code.co_freevars, function.__closure__ or (), strict=True))
        name = self._define(function, node, namespace, cells, is_global=is_global)
        if not is_global:
            listing.add(f"{name}.__name__, {name}.__qualname__ = {function.__name__!r}, {function.__qualname__!r}")
        attributes = {"__defaults__": function.__defaults__, "__kwdefaults__": function.__kwdefaults__}
        attributes |= {"__annotations__": _annotations(function), "__dict__": vars(function)}
        for attribute, value in attributes.items():
            if value:
                self._soon(functools.partial(self._set, listing.owner, name, attribute, value))
        if module is None:
            self._bind_all(definitions.reads_of(node, code.co_freevars), node, namespace)
        return name

    def _class(self, kind: Any) -> str:
        listing, qualname = self.listing, kind.__qualname__
        if kind.__module__ not in sys.modules or (is_importable(kind.__module__) and "<locals>" not in qualname):
            fix = "Run the code that made it again, after the last import of that module"
            raise Uncarried(f"a class that is not the one in the module {kind.__module__}", fix)
        namespace = vars(sys.modules[kind.__module__])
        if kind.__bases__ == (tuple,) and not vars(kind).get("__annotations__") and hasattr(kind, "_fields"):
            fields, defaults = kind._fields, tuple(kind._field_defaults.values())
            make = f"_rebuild.named('collections', 'namedtuple')({kind.__name__!r}, {fields}"
            return listing.assign(kind, f"{make}, defaults={self.write(defaults)}, module=__name__)")
        if name := self._member(kind, qualname, namespace):
            name = listing.assign(kind, name)
        else:
            node, text = self.definitions.of_class(kind, namespace)
            name = self._again(kind, qualname, node, text, namespace, definitions.methods_of(kind))
        for attribute, value in _class_attributes(kind).items():
            self._soon(functools.partial(self._set, listing.owner, name, attribute, value))
        return name

    def _again(
        self,
        value: Any,
        qualname: str,
        node: Statement,
        text: definitions.Text,
        namespace: Namespace,
        functions: list[types.FunctionType],
    ) -> str:
        """Run its whole statement again. The worker checks that this gives the same."""
        is_global = "<locals>" not in qualname
        if is_global and namespace.get(node.name) is not value:
            fix = f"Run the cells that use {node.name} again, so that they use its current definition"
            raise Uncarried("an earlier definition of that name", fix)
        annotated = _quote_annotations(node, definitions.has_lazy_annotations(namespace))
        reads = definitions.reads_of(node)
        local = text.locals_around(qualname) - {node.name}
        live = {
            name: cell
            for function in functions
            for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
        }
        around, cells = definitions.variables_around(qualname, namespace), {}
        for name in filter(local.__contains__, [*reads.early, *reads.late]):
            if name not in live and name not in around:
                what = f"defined from {name}, a variable of a function that has returned"
                raise Uncarried(what, "Define it at the top level")
            cells[name] = live[name] if name in live else types.CellType(around[name])
        local |= {node.name}
        if not _imported_module(namespace):
            self._import_submodules(node, namespace)
            for name in reads.early:
                if name not in local:
                    self._bind(name, namespace)
            for name in annotated:
                if name not in local:
                    self._soon(functools.partial(self._bind, name, namespace))
        name = self._define(value, node, namespace, cells, is_global=is_global, early=reads.early)
        self.listing.add(f"_rebuild.check({name}, {outline(value)!a})")
        if not is_global:
            self.listing.add(f"{name}.__qualname__ = {qualname!r}")
        if not _imported_module(namespace):
            late = [each for each in reads.late if each not in local]
            self._bind_all(definitions.Reads([], late, reads.assigns_globals), node, namespace)
        return name

    def _define(
        self,
        value: Any,
        node: Statement,
        namespace: Namespace,
        cells: dict[str, types.CellType],
        *,
        is_global: bool,
        early: Iterable[str] = (),
    ) -> str:
        listing, module = self.listing, _imported_module(namespace)
        source = ast.unparse(node if module else _OwnFile(namespace).visit(node))
        new = [name for name, cell in cells.items() if id(cell) not in listing.made]
        for name in new:
            listing.assign(cells[name], "_rebuild.cell()")
        for name in filter(cells.__contains__, early):
            self._fill(name, cells[name])
        if is_global:
            self._is_new(node.name, value)
            listing.add(f"\n{source}\n")
            listing.bound[node.name], listing.made[id(value)] = value, (node.name, value)
            return node.name
        scope, (template,) = listing.new_name(), ast.parse("def _define(): pass").body
        assert isinstance(template, ast.FunctionDef)
        template.body = [*ast.parse(source).body, ast.Return(ast.Name(node.name, ast.Load()))]
        # Indenting the text instead would change the strings that span lines.
        (outer,) = ast.parse(f"def {scope}({', '.join(cells)}): return _define").body
        assert isinstance(outer, ast.FunctionDef)
        outer.body.insert(0, template)
        listing.add(f"\n{ast.unparse(outer)}\n")
        given = "".join(f", {name}={listing.made[id(cell)][0]}" for name, cell in cells.items())
        made = listing.assign(value, f"_rebuild.define({scope}, {module!r}{given})")
        for name in new:
            if name not in early:
                self._soon(functools.partial(self._fill, name, cells[name]))
        return made

    def _fill(self, name: str, cell: types.CellType) -> None:
        if cell != types.CellType():  # An empty cell equals only another.
            with self.listing.writing(name):
                self.listing.add(f"{self.listing.made[id(cell)][0]}.cell_contents = {self.write(cell.cell_contents)}")

    def _set(self, owner: str, name: str, attribute: str, value: Any) -> None:
        with self.listing.writing(owner):
            self.listing.add(f"{name}.{attribute} = {self.write(value)}")

    def _bind_all(self, reads: definitions.Reads, node: ast.AST, namespace: Namespace) -> None:
        self.assigns_globals |= reads.assigns_globals
        self._import_submodules(node, namespace)
        for name in [*reads.early, *reads.late]:
            self._soon(functools.partial(self._bind, name, namespace))

    def _is_new(self, name: str, value: Any) -> bool:
        if self.listing.bound.get(name, value) is not value:
            raise Uncarried("a name that two scripts use for different things", "Rename one of them")
        return name not in self.listing.bound

    def _bind(self, name: str, namespace: Namespace) -> None:
        value = namespace.get(name, getattr(builtins, name, _UNSET))
        with self.listing.writing(name):
            if value is globals or name == "get_ipython":
                what = "a way to read any variable" if value is globals else "a notebook's magic, such as %time or !ls"
                raise Uncarried(what, "Use a dict of the choices instead" if value is globals else "Use plain Python")
            if name in namespace and not name.startswith("__") and self._is_new(name, value):
                expression = self._imported_or_written(name, value, namespace)
                if self._is_new(name, value):
                    self.listing.add(f"{name} = {expression}")
                    self.listing.bound[name] = value

    def _imported_or_written(self, name: str, value: Any, namespace: Namespace) -> str:
        """A copy has what the caller has changed in it. What cannot be copied may have come from an import."""
        try:
            with self.listing.all_or_nothing():
                return self.write(value)
        except Uncarried:
            if home := self.imported_names(namespace).get(name):
                return f"_rebuild.named{home!r}"
            raise

    def imported_names(self, namespace: Namespace) -> dict[str, tuple[str, str]]:
        """The module and the attribute of each name that still stands for what `from module import` gave it."""
        found = {}
        for text in self.definitions.texts_of(namespace):
            for node in ast.walk(text.tree):
                if isinstance(node, ast.ImportFrom) and node.module and is_importable(node.module):
                    for alias in node.names:
                        name = alias.asname or alias.name
                        if getattr(sys.modules[node.module], alias.name, None) is namespace.get(name, _UNSET):
                            found[name] = node.module, alias.name
        return found

    def _import_submodules(self, node: ast.AST, namespace: Namespace) -> None:
        """After `import sklearn.metrics`, the variable is only `sklearn`."""
        for first, *rest in definitions.dotted_names(node):
            if isinstance(module := namespace.get(first), types.ModuleType):
                name = ".".join([module.__name__, *rest])
                if is_importable(name) and f"import {name}" not in self.listing.bound:
                    self.listing.add(f"_rebuild.named({name!r})")
                    self.listing.bound[f"import {name}"] = None


class _OwnFile(ast.NodeTransformer):
    """`__file__` continues meaning the script."""

    def __init__(self, namespace: Namespace) -> None:
        self._file = namespace.get("__file__")

    def visit_Name(self, node: ast.Name) -> ast.expr:
        return ast.Constant(self._file) if node.id == "__file__" and self._file else node


def _quote_annotations(node: ast.AST, lazy: bool) -> list[str]:
    """As `from __future__ import annotations` does, if `lazy`. Gives the names in the annotations of fields."""
    names: list[str] = []
    for each in ast.walk(node):
        for place in ("annotation", "returns"):
            if (annotation := getattr(each, place, None)) is not None:
                if isinstance(each, ast.AnnAssign) or "Run[" in ast.unparse(annotation):
                    names += definitions.names_in_annotation(annotation)
                if lazy:
                    setattr(each, place, ast.copy_location(ast.Constant(ast.unparse(annotation)), annotation))
    return list(dict.fromkeys(names))


def _annotations(function: types.FunctionType) -> dict[str, Any]:
    """The annotations that Perdure reads, such as `perdure.Run[Config]`."""
    kept, namespace = {}, function.__globals__
    for name, hint in function.__annotations__.items():
        with contextlib.suppress(Exception):  # One that cannot be read is reported by the worker, if it matters.
            holder = type("Holder", (), {"__annotations__": {name: hint}})
            variables = definitions.variables_around(function.__code__.co_qualname, namespace)
            hint = typing.get_type_hints(holder, {}, namespace | variables)[name]
        is_run = "Run[" in hint if isinstance(hint, str) else getattr(typing.get_origin(hint), "__name__", "") == "Run"
        if is_run or (is_config_class(hint) and (name,) == function.__code__.co_varnames[:1]):
            kept[name] = hint
    return kept


def _class_attributes(kind: type) -> dict[str, Any]:
    """The attributes that may have been set after the class was defined, as by `Settings.lr = 0.1`."""
    found, is_managed = {}, is_model(kind) or issubclass(kind, enum.Enum)
    for name, value in vars(kind).items():
        function = getattr(value, "fget", None) or getattr(value, "__func__", value)
        if isinstance(function, types.FunctionType):
            inner = inspect.unwrap(function)
            is_generated = not isinstance(inner, types.FunctionType) or inner.__code__.co_filename == "<string>"
            is_added = not is_generated and not is_method_of(kind, function)
            if is_added and not ((is_managed or name.startswith("_")) and _imported_module(inner.__globals__)):
                found[name] = value
        elif not is_managed and not hasattr(type(value), "__get__") and not name.startswith(_MACHINERY):
            found[name] = value
    return found
