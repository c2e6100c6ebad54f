"""What FSDP keeps beside a model's parameters."""

import sys
from typing import Any

import torch


def sharded_modules() -> list[Any]:
    """All in this process that `fully_shard` was applied to, whether they are state or not."""
    registry = getattr(sys.modules.get("torch.distributed._composable_state"), "_module_state_mapping", ())
    return [module for module in list(registry) if hasattr(module, "_get_fsdp_state")]


def reshard(modules: list[Any]) -> None:
    """For each boundary. It does not communicate.

    A forward pass without a backward pass can leave whole parameters instead of the shards, and the next one then uses
    those, however the shards have changed. A save and a resume both end that, so every step has to.
    """
    for module in modules:
        module.reshard()


def is_fsdp1(value: object) -> bool:
    return any(base.__name__ == "FullyShardedDataParallel" for base in type(value).__mro__)


def holds_unreduced_gradients(module: torch.nn.Module) -> bool:
    """After `set_requires_gradient_sync(False)`, FSDP2 keeps gradients out of sight, and not in `.grad`."""
    if not hasattr(module, "_get_fsdp_state"):
        return False
    state: Any = module._get_fsdp_state()  # type: ignore[operator]  # noqa: SLF001
    groups = getattr(state, "_fsdp_param_groups", None) or filter(None, [state._fsdp_param_group])  # noqa: SLF001
    for group in groups:
        whole_ones = (getattr(each, "_unsharded_param", None) for each in group.fsdp_params)
        held = [each.unsharded_accumulated_grad for each in group.fsdp_params]
        held += [each.grad for each in whole_ones if each is not None]
        if any(each is not None for each in (*held, group._partial_reduce_output)):  # noqa: SLF001
            return True
    return False
