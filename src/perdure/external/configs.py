"""A job's YAML as plain data, also where it has the Python tags that `yaml.dump` and Lightning write."""

import base64
import contextlib
import re
import struct
import tempfile
from pathlib import Path, PurePosixPath

import yaml
from yaml import MappingNode, Node, ScalarNode, SequenceNode

from perdure.config import yamlfile
from perdure.config.values import Values
from perdure.errors import BadInput
from perdure.store import files

_STANDARD = "tag:yaml.org,2002:"
_PYTHON = f"{_STANDARD}python/"
_SCALARS = {"none": "null", "bool": "bool", "int": "int", "long": "int", "float": "float", "bytes": "binary"}
#: The format of `struct` for each of NumPy's types of number.
_NUMPY = {"b1": "?", "f2": "e", "f4": "f", "f8": "d"} | {
    f"{kind}{size}": letter
    for kind, letters in (("i", "bhiq"), ("u", "BHIQ"))
    for size, letter in zip((1, 2, 4, 8), letters, strict=True)
}


def load_config(path: Path) -> Values:
    """A tag is only ever rewritten as text: nothing that it names is imported or called."""
    try:
        return yamlfile.load(path)
    except BadInput:
        if (text := _without_python_tags(path)) is None:
            raise
    # The same reader again, for its limits and its numbers.
    with tempfile.TemporaryDirectory() as folder:
        copy = Path(folder, "config.yaml")
        copy.write_bytes(text)
        try:
            return yamlfile.load(copy)
        except BadInput as error:
            raise BadInput(str(error).replace(str(copy), f"{path}, without its Python tags,")) from None


def _without_python_tags(path: Path) -> bytes | None:
    """Returns None if the file has no Python tags, or cannot be read for another reason."""
    with contextlib.suppress(OSError, yaml.YAMLError, RecursionError):
        if files.size_of(path) <= yamlfile.MAX_BYTES and (root := yaml.compose(path.read_bytes(), yaml.SafeLoader)):
            rewritten: dict[Node, Node] = {}
            root = _rewrite(root, rewritten)
            if any(old is not new for old, new in rewritten.items()):
                return str(yaml.serialize(root, allow_unicode=True)).encode()
    return None


def _rewrite(node: Node, rewritten: dict[Node, Node]) -> Node:
    """Each node once, however many aliases it has."""
    if node not in rewritten:
        rewritten[node] = node
        if isinstance(node, SequenceNode):
            node.value = [_rewrite(item, rewritten) for item in node.value]
        elif isinstance(node, MappingNode):
            node.value = [(_rewrite(key, rewritten), _rewrite(item, rewritten)) for key, item in node.value]
        if node.tag.startswith(_PYTHON):
            rewritten[node] = _plain(node)
    return rewritten[node]


def _plain(node: Node) -> Node:
    """What stands for a tagged node, whose children are already plain."""
    kind, _, name = node.tag.removeprefix(_PYTHON).partition(":")
    if isinstance(node, ScalarNode):
        # A class, a function or a module is all in its tag.
        return _scalar(_SCALARS.get(kind, "str"), node.value or name)
    if isinstance(node, MappingNode):
        items = _field(node, "dictitems") or _field(node, "listitems") if kind.startswith("object/") else None
        return items or MappingNode(f"{_STANDARD}map", node.value)
    arguments: list[Node] = node.value
    if re.fullmatch(r"pathlib\..*Path", name) and all(isinstance(part, ScalarNode) for part in arguments):
        return _scalar("str", str(PurePosixPath(*(part.value for part in arguments))))
    if re.fullmatch(r"numpy\..*\.scalar", name) and (number := _numpy_number(arguments)):
        return number
    if name == "collections.OrderedDict" and (pairs := _pairs(arguments)):
        return pairs
    if kind == "object/apply" and len(arguments) == 1:
        return arguments[0]  # As of an enum's member.
    return SequenceNode(f"{_STANDARD}seq", arguments)


def _scalar(kind: str, text: str) -> Node:
    return ScalarNode(_STANDARD + kind, text, style='"')


def _field(node: Node, name: str) -> Node | None:
    fields = node.value if isinstance(node, MappingNode) else []
    return next((value for key, value in fields if key.value == name), None)


def _pairs(arguments: list[Node]) -> Node | None:
    pairs = arguments[0].value if len(arguments) == 1 and isinstance(arguments[0], SequenceNode) else None
    if pairs is None or not all(isinstance(pair, SequenceNode) and len(pair.value) == 2 for pair in pairs):
        return None
    return MappingNode(f"{_STANDARD}map", [tuple(pair.value) for pair in pairs])


def _numpy_number(arguments: list[Node]) -> Node | None:
    """It is written as its dtype and its bytes."""
    with contextlib.suppress(AttributeError, LookupError, TypeError, ValueError, struct.error):
        dtype, content = arguments
        if (names := _field(dtype, "args")) and (state := _field(dtype, "state")):
            order = ">" if state.value[1].value == ">" else "<"
            (number,) = struct.unpack(order + _NUMPY[names.value[0].value], base64.b64decode(content.value))
            return yaml.representer.SafeRepresenter().represent_data(number)
    return None
