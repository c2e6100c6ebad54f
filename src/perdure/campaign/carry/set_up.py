"""What a script or a notebook has changed in the modules that it imports. A worker imports them again."""

import ast
import contextlib
import sys
import types
from collections import Counter
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from perdure.campaign.carry.code import CodeWriter
from perdure.campaign.carry.definitions import Text
from perdure.campaign.carry.imports import is_importable, is_users

#: Torch's global settings that change results, and the usual value of each.
_TORCH_SETTINGS = {"default_dtype": "torch.float32", "default_device": "cpu", "float32_matmul_precision": "highest"}


def write(writer: CodeWriter) -> None:
    """Torch's settings, all that is assigned in torch and in the user's modules, and patched functions of libraries."""
    listing, namespace = writer.listing, vars(sys.modules["__main__"])
    for name, usual in _TORCH_SETTINGS.items() if "torch" in sys.modules else ():
        # Torch refuses to read the precision once its newer flags are in use, and those are assigned.
        with contextlib.suppress(RuntimeError), listing.writing(f"torch.set_{name}"):
            if str(value := getattr(sys.modules["torch"], f"get_{name}")()) != usual:
                listing.add(f"_rebuild.named('torch').set_{name}({writer.write(value)})")
    homes = _imports(writer)
    assigned = {
        ast.unparse(node): node
        for text in writer.definitions.texts_of(namespace)
        for node in ast.walk(text.tree)
        if isinstance(node, ast.Attribute | ast.Subscript) and isinstance(node.ctx, ast.Store)
    }
    for target, node in sorted(assigned.items()):
        try:
            root, value = _follow(node, {name: namespace[name] for name in homes})
        except (AttributeError, LookupError, TypeError, ValueError):
            continue
        module = homes[root][0]
        if is_users(module) or module.partition(".")[0] == "torch" or isinstance(value, type | types.FunctionType):
            with listing.writing(target):
                listing.add(f"_rebuild.named{homes[root]!r}{target.removeprefix(root)} = {writer.write(value)}")


def _imports(writer: CodeWriter) -> dict[str, tuple[str, str]]:
    """The module and the attribute of each imported name, other than the standard library's."""
    namespace = vars(sys.modules["__main__"])
    homes = writer.imported_names(namespace)
    for name, value in namespace.copy().items():
        if isinstance(value, types.ModuleType) and is_importable(value.__name__):
            homes[name] = value.__name__, ""
    return {name: home for name, home in homes.items() if home[0].partition(".")[0] not in sys.stdlib_module_names}


def _follow(node: ast.expr, variables: Mapping[str, Any]) -> tuple[str, Any]:
    """The first name and the present value of an expression such as `settings.sizes["hidden"]`."""
    if isinstance(node, ast.Name):
        return node.id, variables[node.id]
    if not isinstance(node, ast.Attribute | ast.Subscript):
        raise ValueError
    root, value = _follow(node.value, variables)
    return root, getattr(value, node.attr) if isinstance(node, ast.Attribute) else value[ast.literal_eval(node.slice)]


def left_behind(writer: CodeWriter) -> Iterator[str]:
    """A warning for each constant of the user's modules that a call has changed, or an edit since the import."""
    written = "\n".join(statement for _, statement in writer.listing.statements)
    for name in dict.fromkeys(module for module, _ in _imports(writer).values() if is_users(module)):
        module = sys.modules[name]
        for variable, first in _constants(getattr(module, "__file__", None) or ""):
            is_carried = f"named{(name, '')!r}.{variable}" in written or f"named{(name, variable)!r}[" in written
            with contextlib.suppress(SyntaxError, ValueError):  # It is no longer plain data, such as a cache.
                if not is_carried and (now := ast.literal_eval(repr(getattr(module, variable, first)))) != first:
                    yield (
                        f"{name}.{variable} is {now!r:.60} here, but the workers import {name} again and get "
                        f"{first!r:.60}. To give them another value, write {name}.{variable} = ..."
                    )


def _constants(file: str) -> Iterator[tuple[str, Any]]:
    """The names that a module sets to a literal value, and does not mention again while it is imported."""
    try:
        statements = Text(Path(file).read_text()).tree.body
    except (OSError, ValueError):
        return
    at_import = [each for each in statements if not isinstance(each, ast.FunctionDef | ast.ClassDef)]
    uses = Counter(node.id for each in at_import for node in ast.walk(each) if isinstance(node, ast.Name))
    for each in at_import:
        match each:
            case ast.Assign([ast.Name(name)], value) | ast.AnnAssign(ast.Name(name), _, ast.expr() as value):
                with contextlib.suppress(TypeError, ValueError):
                    if uses[name] == 1:
                        yield name, ast.literal_eval(value)
