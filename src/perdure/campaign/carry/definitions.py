"""Finding the statement that defined a live function or class, in a script or in a notebook's cells."""

import __future__

import ast
import contextlib
import copy
import dis
import inspect
import linecache
import os
import sys
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from types import CodeType, FunctionType
from typing import Any

import psutil

from perdure.training.code import nested_code
from perdure.worker.rebuild import is_method_of

Namespace = dict[str, Any]
_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef)
Statement = ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef

_INSIDE = "Define it with def or class, in a file or in a notebook's cell"


class Uncarried(Exception):
    """A value that cannot be sent to a worker: what it is, and how to fix that."""

    def __init__(self, what: str, fix: str = "Create it inside the function instead") -> None:
        self.what, self.fix = what, fix
        #: The names by which it was reached, from the outside in.
        self.trail: list[str] = []


def has_lazy_annotations(namespace: Namespace) -> bool:
    return namespace.get("annotations") is __future__.annotations


def _compile(statements: list[ast.stmt], flags: int = 0) -> CodeType:
    with warnings.catch_warnings(action="ignore"):
        flags |= ast.PyCF_ALLOW_TOP_LEVEL_AWAIT
        code: CodeType = compile(ast.Module(statements, []), "<carried>", "exec", flags, dont_inherit=True)
    return code


class Text:
    """A file or a cell."""

    def __init__(self, source: str) -> None:
        self.tree = ast.Module([], [])
        with contextlib.suppress(SyntaxError, ValueError), warnings.catch_warnings(action="ignore"):
            self.tree = ast.parse(source)
        self._codes: dict[int, set[CodeType]] = {}

    def codes(self, flags: int = 0) -> set[CodeType]:
        """IPython compiles each statement by itself, which can give other bytecode."""
        if flags not in self._codes:
            self._codes[flags] = set()
            for statements in (self.tree.body, *([each] for each in self.tree.body)):
                with contextlib.suppress(SyntaxError):
                    self._codes[flags].update(nested_code(_compile(statements, flags)))
        return self._codes[flags]

    def made(self, code: CodeType) -> bool:
        return code in self.codes(code.co_flags & __future__.annotations.compiler_flag)

    def statements(self, qualname: str) -> list[Statement]:
        return [node for name, node in _qualified(self.tree, "") if name == qualname]

    def locals_around(self, qualname: str) -> set[str]:
        around = [code for code in self.codes() if qualname.startswith(f"{code.co_qualname}.<locals>.")]
        return {name for code in around for name in (*code.co_varnames, *code.co_cellvars)}


def _qualified(parent: ast.AST, prefix: str) -> Iterator[tuple[str, Statement]]:
    for node in ast.iter_child_nodes(parent):
        if isinstance(node, Statement):
            yield prefix + node.name, node
            yield from _qualified(node, prefix + node.name + ("." if isinstance(node, ast.ClassDef) else ".<locals>."))
        else:
            yield from _qualified(node, prefix)


def _first_line(node: Statement) -> int:
    return min(each.lineno for each in (node, *node.decorator_list))


class Definitions:
    def __init__(self) -> None:
        self._texts: dict[str, Text] = {}

    def _text(self, source: str) -> Text:
        if source not in self._texts:
            self._texts[source] = Text(source)
        return self._texts[source]

    def texts_of(self, namespace: Namespace) -> Iterator[Text]:
        """The cells and the file that have been run in this namespace, latest first."""
        shell = getattr(sys.modules.get("IPython"), "get_ipython", lambda: None)()
        if shell is not None and shell.user_global_ns is namespace:
            for cell in reversed(shell.history_manager.input_hist_parsed):
                yield (text := self._text(cell))
                if cell.startswith("get_ipython().run_cell_magic("):  # Such as %%time.
                    *_, body = (node.value for node in ast.walk(text.tree) if isinstance(node, ast.Constant))
                    yield self._text(shell.transform_cell(body))
        if isinstance(file := namespace.get("__file__"), str):
            yield self._text("".join(linecache.getlines(file)))

    def _text_of(self, function: FunctionType) -> Text:
        """The file or cell that compiles to exactly the function's loaded code."""
        code, file = function.__code__, function.__code__.co_filename
        for _ in range(2):
            if (text := self._text("".join(linecache.getlines(file)))).made(code):
                return text
            linecache.checkcache(file)
        if not os.path.isfile(file):
            for other in self.texts_of(function.__globals__):
                if other.made(code):
                    return other
        elif os.path.getmtime(file) > psutil.Process().create_time():
            raise Uncarried(f"defined in {file}, which has been edited since it was loaded", "Load it again")
        if not text.tree.body:
            raise Uncarried("a function whose source cannot be found", _INSIDE)
        return text  # A tool has rewritten it on the way in, as pytest does with assert.

    def of_function(self, function: FunctionType) -> tuple[ast.FunctionDef | ast.AsyncFunctionDef, Text]:
        """A copy of its statement. A lambda comes as a def."""
        code, text = function.__code__, self._text_of(function)
        for node in ast.walk(text.tree):
            if isinstance(node, _FUNCTIONS) and (node.name, _first_line(node)) == (code.co_name, code.co_firstlineno):
                return copy.deepcopy(node), text
        lambdas = [node for node in ast.walk(text.tree) if isinstance(node, ast.Lambda) and _is_source_of(node, code)]
        if not lambdas:
            raise Uncarried("a function whose source cannot be found", _INSIDE)
        (made,) = ast.parse("def function(): pass").body
        assert isinstance(made, ast.FunctionDef)
        made.args, made.body = lambdas[-1].args, [ast.Return(lambdas[-1].body)]
        return ast.fix_missing_locations(copy.deepcopy(made)), text

    def of_class(self, kind: type, namespace: Namespace) -> tuple[ast.ClassDef, Text]:
        """The class's statement, identified by its methods. If it has none, the latest class of that name."""
        methods = [method for method in methods_of(kind) if method.__globals__ is namespace]
        lines = [method.__code__.co_firstlineno for method in methods]
        for text in [self._text_of(method) for method in methods] or self.texts_of(namespace):
            nodes = [
                node
                for node in text.statements(kind.__qualname__)
                if isinstance(node, ast.ClassDef) and all(node.lineno <= at <= (node.end_lineno or 0) for at in lines)
            ]
            if len(set(map(ast.dump, nodes))) > 1:
                raise Uncarried("one of several classes of that name", "Give each a name of its own")
            if nodes:
                return copy.deepcopy(nodes[0]), text
        raise Uncarried("a class whose source cannot be found", _INSIDE)


def _is_source_of(node: ast.Lambda, code: CodeType) -> bool:
    """Several may share a line, so go by the columns of the instructions, and by the lambdas inside it."""
    if code.co_name != "<lambda>" or node.lineno != code.co_firstlineno:
        return False
    start, end = (node.lineno, node.col_offset), (node.end_lineno or 0, node.end_col_offset or 0)
    spans = [((a or 0, c or 0), (b or 0, d or 0)) for a, b, c, d in code.co_positions() if c or d]
    if not spans:  # Python 3.12 gives no columns to one that only returns a constant.
        constants = _compile([ast.copy_location(ast.Expr(node), node)]).co_consts
        *_, alone = (each for each in constants if isinstance(each, CodeType))
        return len({repr((each.co_code, each.co_consts, each.co_varnames)) for each in (alone, code)}) == 1
    inner = sum(isinstance(each, ast.Lambda) for each in ast.walk(node.body))
    is_inside = all(start <= first and last <= end for first, last in spans)
    return is_inside and inner == sum(each.co_name == "<lambda>" for each in nested_code(code)) - 1


def methods_of(kind: type) -> list[FunctionType]:
    members = (getattr(each, "fget", None) or getattr(each, "__func__", each) for each in vars(kind).values())
    return [inspect.unwrap(member) for member in members if is_method_of(kind, member)]


def variables_around(qualname: str, namespace: Namespace) -> Namespace:
    """The local variables of the enclosing functions, if those are still running."""
    found: Namespace = {}
    frame = inspect.currentframe()
    while frame is not None:
        if frame.f_globals is namespace and qualname.startswith(f"{frame.f_code.co_qualname}.<locals>."):
            found = dict(frame.f_locals) | found
        frame = frame.f_back
    return found


@dataclass(frozen=True)
class Reads:
    """The names that a statement takes from outside itself."""

    #: While the statement itself runs, as a base class or a decorator.
    early: list[str]
    #: Once what it defines is called.
    late: list[str]
    assigns_globals: bool


def reads_of(node: ast.stmt, local: tuple[str, ...] = ()) -> Reads:
    """`local` has the variables of the functions around it, which are left out."""
    if local:
        (around,) = ast.parse(f"def around({', '.join(local)}): pass").body
        assert isinstance(around, ast.FunctionDef)
        around.body, node = [node], around
    early: list[str] = []
    late: list[str] = []
    assigned: list[str] = []

    def scan(code: CodeType, names: list[str]) -> None:
        own = set()
        for instruction in dis.get_instructions(code):
            operation, name = instruction.opname, instruction.argval
            if operation == "STORE_NAME":
                own.add(name)
            elif operation == "STORE_GLOBAL":
                assigned.append(name)
            elif operation.endswith(("LOAD_GLOBAL", "OR_GLOBALS")) or (operation == "LOAD_NAME" and name not in own):
                names.append(name)
        for inner in code.co_consts:
            if isinstance(inner, CodeType):
                at_once = not inner.co_flags & inspect.CO_NEWLOCALS or inner.co_name.endswith(("comp>", "expr>"))
                scan(inner, names if at_once or inner.co_name.startswith("<generic") else late)

    scan(_compile([node]), early)
    return Reads(list(dict.fromkeys(early)), list(dict.fromkeys(late)), bool(assigned))


def names_in_annotation(annotation: ast.AST) -> Iterator[str]:
    """Also those in quotes, which whoever reads the annotation looks up in the module."""
    if isinstance(annotation, ast.Name):
        yield annotation.id
    elif isinstance(annotation, ast.Constant) and isinstance(annotation.value, str):
        yield from names_in_annotation(Text(annotation.value).tree)
    elif isinstance(annotation, ast.Subscript) and ast.unparse(annotation.value).endswith("Literal"):
        yield from (each.id for each in ast.walk(annotation) if isinstance(each, ast.Name))
    else:
        for child in ast.iter_child_nodes(annotation):
            yield from names_in_annotation(child)


def dotted_names(node: ast.AST) -> Iterator[list[str]]:
    """The parts of each dotted name, such as ["torch", "nn", "Linear"]."""
    for each in ast.walk(node):
        parts = []
        while isinstance(each, ast.Attribute):
            parts.append(each.attr)
            each = each.value
        if parts and isinstance(each, ast.Name):
            yield [each.id, *reversed(parts)]
