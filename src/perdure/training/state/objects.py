"""The kinds of Python object, and how each is looked into and filled without running any of its class's own code."""

import enum
import functools
import io
import random
import types
import weakref
from collections import OrderedDict, deque
from collections.abc import Callable, Iterable, Mapping
from pathlib import PurePath
from typing import Any, TypeVar

import numpy as np
import torch

from perdure.training import rng
from perdure.training.state.shards import is_dtensor

T = TypeVar("T")


class Kind(enum.Enum):
    #: A number, text, or anything else that cannot change.
    VALUE = enum.auto()
    TUPLE = enum.auto()
    TENSOR = enum.auto()
    ARRAY = enum.auto()
    MAPPING = enum.auto()
    SEQUENCE = enum.auto()
    SET = enum.auto()
    #: Written in Python, so its attributes are all that there is to it.
    OBJECT = enum.auto()
    #: A random generator or one of Perdure's own objects, which gives its whole state when asked.
    SEALED = enum.auto()
    #: Code, locks, loggers and similar objects, which have no state that a later step needs.
    INERT = enum.auto()
    #: Its state is out of sight: in C, in a file, or in another process.
    FOREIGN = enum.auto()


#: The commonest values, to be told by their exact type.
ATOMS = frozenset({type(None), bool, int, float, str, bytes})
CONTAINERS = (Kind.MAPPING, Kind.SEQUENCE, Kind.SET)
#: Where a module keeps what its state dict has under the plain attribute's name.
MODULE_TABLES = ("_parameters", "_buffers", "_modules")
FROZEN, TRAINED = "frozen", "trained"

_VALUES = (*ATOMS, complex, range, frozenset, enum.Enum, PurePath, np.generic, np.dtype, torch.dtype, torch.device)
_CODE = (
    type,
    types.ModuleType,
    types.FunctionType,
    types.BuiltinFunctionType,
    types.MethodType,
    functools.partial,
    weakref.ref,
    weakref.ProxyType,
    weakref.CallableProxyType,
)
_BY_NATIVE_BASE = {
    "dict": Kind.MAPPING,
    "OrderedDict": Kind.MAPPING,
    "defaultdict": Kind.MAPPING,
    "list": Kind.SEQUENCE,
    "deque": Kind.SEQUENCE,
    "bytearray": Kind.SEQUENCE,
    "set": Kind.SET,
    "object": Kind.OBJECT,
    "SimpleNamespace": Kind.OBJECT,
    "_lru_cache_wrapper": Kind.INERT,
    "ufunc": Kind.INERT,
    "writer": Kind.INERT,
}
_INERT_PACKAGES = """
    _thread accelerate.state aim comet_ml concurrent contextlib logging loguru matplotlib mlflow neptune numba pyarrow
    re rich tempfile tensorboard tensorboardX threading tqdm typing_extensions wandb weakref torch._dynamo
    torch.amp.autocast_mode torch.autograd torch.cuda.streams torch.distributed torch.profiler torch.utils.hooks
    torch.utils.tensorboard
""".split()  # noqa: SIM905
#: Their objects are written in Python, around state that is not.
_FOREIGN_PACKAGES = ("pandas", "PIL")
OTHER_PROCESSES = ("multiprocessing", "socket", "subprocess", "ray")
#: Their modules wrap a model, and keep bookkeeping beside it that each new process recreates.
_WRAPPER_PACKAGES = ("torch._dynamo", "torch.distributed", "torch.nn.parallel", "torch.jit")
#: What FSDP2 adds to a module, some of it at the first forward pass.
_OF_FSDP = ("__composable_api", "_state_dict_pre_hooks", "_load_state_dict_pre_hooks")
_IMMUTABLE_TYPE = 1 << 8


def _remembered(function: Callable[[type], T]) -> Callable[[type], T]:
    return functools.lru_cache(4096)(function)


def has_state_dict(value: object) -> bool:
    try:
        if type(value).__module__ == "accelerate.data_loader" and not vars(value).get("use_stateful_dataloader", True):
            return False  # It has the methods, which then fail.
        return not isinstance(value, type) and callable(value.state_dict) and callable(value.load_state_dict)  # type: ignore[attr-defined]
    except Exception:  # A dict whose keys are its attributes may raise KeyError, or give None.
        return False


def comes_from(cls: type, packages: Iterable[str]) -> bool:
    """Whether it or one of its bases is defined in one of these packages."""
    prefixes = tuple(f"{package}." for package in packages)
    return any(f"{base.__module__}.".startswith(prefixes) for base in cls.__mro__)


@_remembered
def native_base(cls: type) -> Any:
    """The nearest base that is written in C. For an ordinary class that is `object`."""
    return next(
        base
        for base in cls.__mro__
        if base.__flags__ & _IMMUTABLE_TYPE or isinstance(vars(base).get("__new__"), types.BuiltinFunctionType)
    )


def kind_of(value: object) -> Kind:
    kind = _kind_of_class(type(value))
    if kind is Kind.FOREIGN and issubclass(type(value), io.IOBase):
        stream: Any = value
        return Kind.INERT if stream.closed or stream.writable() else kind
    return kind


@_remembered
def _kind_of_class(cls: type) -> Kind:
    for kinds, kind in (
        (_VALUES, Kind.VALUE),
        (tuple, Kind.TUPLE),
        (torch.Tensor, Kind.TENSOR),
        (np.ndarray, Kind.ARRAY),
        (random.SystemRandom, Kind.INERT),
        (rng.KINDS, Kind.SEALED),
        (_CODE, Kind.INERT),
        ((torch.nn.Module, torch.optim.Optimizer), Kind.OBJECT),
        (io.IOBase, Kind.FOREIGN),
    ):
        if issubclass(cls, kinds):
            return kind
    if comes_from(cls, ["perdure.training"]) and not hasattr(cls, "__dataclass_fields__"):
        return Kind.SEALED if hasattr(cls, "load_state_dict") else Kind.INERT
    if comes_from(cls, _FOREIGN_PACKAGES + OTHER_PROCESSES):
        return Kind.FOREIGN
    kind = _BY_NATIVE_BASE.get(native_base(cls).__name__, Kind.FOREIGN)
    inert = comes_from(cls, _INERT_PACKAGES) and not hasattr(cls, "load_state_dict")
    return Kind.INERT if inert else kind


@_remembered
def _has_attributes(cls: type) -> bool:
    # An OrderedDict has room for some, but is nearly always without, and a module holds a dozen.
    return cls is not OrderedDict and bool(cls.__dictoffset__ or hasattr(cls, "__slots__"))


@_remembered
def _is_wrapper(cls: type) -> bool:
    """`fully_shard` wraps nothing: it adds a base to the class of the user's own module."""
    bases = (base for base in cls.__mro__ if issubclass(base, torch.nn.Module) and "FSDPModule" not in _bases(base))
    return any(base.__module__.startswith(_WRAPPER_PACKAGES) for base in bases)


def _bases(cls: type) -> list[str]:
    return [base.__name__ for base in cls.__bases__]


def attributes_of(value: object) -> dict[str, Any]:
    """A copy of its `__dict__` and its slots."""
    if not _has_attributes(type(value)):
        return {}
    found: Any = object.__getstate__(value)
    if found is None:  # As for most tensors.
        return {}
    attributes = {**(found[0] or {}), **found[1]} if type(found) is tuple else {**found}
    if type(step := attributes.get("step")) is types.FunctionType and hasattr(step, "_wrapped_by_lr_sched"):
        del attributes["step"]  # A scheduler wraps its optimizer's method, only to warn of calls in the wrong order.
    if _is_wrapper(type(value)):
        return {name: attributes[name] for name in MODULE_TABLES if name in attributes}
    if is_dtensor(value):
        return {name: item for name, item in attributes.items() if name not in ("_local_tensor", "_spec")}
    if "_is_fsdp_managed_module" in attributes:
        return {name: item for name, item in attributes.items() if not name.startswith(_OF_FSDP)}
    return attributes


def set_attribute(target: object, name: str, value: Any) -> None:
    if isinstance(slot := getattr(type(target), name, None), types.MemberDescriptorType):
        slot.__set__(target, value)
    else:
        vars(target)[name] = value


def delete_attribute(target: object, name: str) -> None:
    if name in vars(target) if hasattr(target, "__dict__") else False:
        del vars(target)[name]
    elif name in attributes_of(target):
        getattr(type(target), name).__delete__(target)


def content_of(container: Any, kind: Kind) -> Any:
    """A shallow copy, as a plain dict, list or set."""
    base = native_base(type(container))
    if kind is Kind.MAPPING:
        return dict(base.items(container))
    return (set if kind is Kind.SET else list)(base.__iter__(container))


def refill(container: Any, content: Any) -> None:
    base = native_base(type(container))
    if isinstance(container, set):
        if container != set(content):  # Filling an equal one again would change the order of its items.
            base.clear(container)
            base.update(container, content)
        return
    base.clear(container)
    if isinstance(container, list | deque | bytearray):
        base.extend(container, content)
    else:
        for key, item in content.items():
            base.__setitem__(container, key, item)


def sealed_state(value: Any) -> Any:
    """Of a random generator, or of anything with a state dict."""
    return rng.get_state(value) if isinstance(value, rng.KINDS) else value.state_dict()


def gradient_state(value: Any) -> dict[str, Any] | str | None:
    """What a loop can change in a module or a tensor that a state dict leaves out."""
    if isinstance(value, torch.nn.Module):
        evaluating = [name for name, module in value.named_modules() if not module.training]
        return {"(eval mode)": evaluating} | _gradients(dict(value.named_parameters()))
    if not isinstance(value, torch.Tensor) or not value.is_leaf:
        return None
    # A word instead of a table, since a state may have thousands of tensors without a gradient.
    return _gradients({"": value}) if value.grad is not None else TRAINED if value.requires_grad else FROZEN


def _gradients(parameters: Mapping[str, torch.Tensor]) -> dict[str, Any]:
    # Gradients are state too, when they are accumulated over several steps.
    return {
        "(frozen)": [name for name, parameter in parameters.items() if not parameter.requires_grad],
        "(gradients)": {name: parameter.grad for name, parameter in parameters.items() if parameter.grad is not None},
    }


def set_gradient_state(target: Any, state: dict[str, Any] | str) -> None:
    if isinstance(state, str):
        target.requires_grad_(state == TRAINED).grad = None
        return
    parameters = {"": target}
    if isinstance(target, torch.nn.Module):
        parameters = dict(target.named_parameters())
        evaluating = set(state["(eval mode)"])
        for name, module in target.named_modules():
            if module.training == (name in evaluating):
                module.training = name not in evaluating
    frozen = set(state["(frozen)"])
    for name, parameter in parameters.items():
        parameter.requires_grad_(name not in frozen)
        gradient = state["(gradients)"].get(name)
        parameter.grad = None if gradient is None else gradient.to(parameter.device)
