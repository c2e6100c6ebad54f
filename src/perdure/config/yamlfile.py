"""Other trainers' YAML, read as plain data and with YAML 1.2's numbers."""

import re
from pathlib import Path

import yaml

from perdure.config.values import MAX_DEPTH, Values, to_plain
from perdure.errors import BadInput

MAX_BYTES = 1_000_000
#: After aliases are followed.
MAX_VALUES = 200_000


class _Loader(yaml.SafeLoader):
    pass


class _Dumper(yaml.SafeDumper):
    pass


# PyYAML follows YAML 1.1, in which 1e3 is text. The dumper must know too, so that it quotes the text "1e3".
for _kind in (_Loader, _Dumper):
    _kind.add_implicit_resolver(
        "tag:yaml.org,2002:float", re.compile(r"[-+]?(\d+\.?\d*|\.\d+)[eE][-+]?\d+\Z"), list("-+.0123456789")
    )


def _number(loader: _Loader, node: yaml.ScalarNode) -> float:
    """1e3 is as often a count as a rate, and an integer will do for both."""
    value = loader.construct_yaml_float(node)
    return int(value) if re.fullmatch(r"[-+]?\d+[eE]\+?\d+", node.value) and abs(value) < 1e15 else value


_Loader.add_constructor("tag:yaml.org,2002:float", _number)
_Loader.add_constructor("tag:yaml.org,2002:python/tuple", _Loader.yaml_constructors["tag:yaml.org,2002:seq"])


def load(path: Path) -> Values:
    try:
        with path.open("rb") as file:
            raw = file.read(MAX_BYTES + 1)
        if len(raw) > MAX_BYTES:
            raise ValueError("it is over 1 MB, which is the limit")
        _check_size(raw)
        data = yaml.load(raw, _Loader)
    except OSError as error:
        raise BadInput(f"{path}: {error.strerror}.") from None
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        raise BadInput(f"{path} cannot be read as YAML: {' '.join(str(error).split())[:300]}") from None
    if not isinstance(data, dict):
        raise BadInput(f"{path} should contain keys and their values, such as max_train_episodes: 1000.")
    return data


def _check_size(raw: bytes) -> None:
    """Before anything is built, since a few aliases can stand for billions of values."""
    sizes: dict[str | None, int] = {}
    opened: list[tuple[str | None, int]] = []
    count = 0
    for event in yaml.parse(raw, _Loader):
        if isinstance(event, yaml.AliasEvent):
            if any(anchor == event.anchor for anchor, _ in opened):
                raise ValueError(f"*{event.anchor} contains itself")
            count += sizes.get(event.anchor, 1)
        elif isinstance(event, yaml.CollectionStartEvent):
            opened.append((event.anchor, count))
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, before = opened.pop()
            sizes[anchor] = count - before
        count += 1
        if len(opened) > MAX_DEPTH or count > MAX_VALUES:
            raise ValueError(
                f"it is nested over {MAX_DEPTH} deep or has over {MAX_VALUES:,} values, which are the limits"
            )


def dump(data: Values) -> bytes:
    return yaml.dump(data, Dumper=_Dumper, sort_keys=False, allow_unicode=True).encode()


def load_plain(path: Path) -> Values:
    return plain_values(load(path))


def plain_values(config: Values) -> Values:
    """In JSON's types, with text for keys and dates. Scores are filed under a hash of this."""
    return dict(
        to_plain(config, lambda value, _: sorted(value, key=str) if isinstance(value, set) else str(value), str)
    )
