"""One optimizer update, with the parts that are easy to get wrong."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any, Literal, TypeVar

import torch
import torch.distributed as dist

from perdure.errors import BadInput, Diverged
from perdure.formatting import suggest
from perdure.training.distributed import place
from perdure.training.state import fsdp, shards

BatchT = TypeVar("BatchT")

_PRECISIONS = {"fp32": None, "bf16": torch.bfloat16, "fp16": torch.float16}


#: How many numbers are copied and sent together.
BUCKET = 1 << 24


@dataclass(frozen=True)
class Update:
    """What one call of an `Updater` measured."""

    #: The mean loss over the batches, and over all ranks.
    loss: float
    #: The gradient norm before clipping, or `None` without `clip`. Use `clip=math.inf` to measure it without clipping.
    grad_norm: float | None


class Updater:
    """Does one optimizer step, with autocast, loss scaling, gradient accumulation, clipping and a divergence check.

    Pass the updater to `run.steps` along with its optimizer, because with `fp16` it has a loss scale to save. In a run
    with several processes, it averages the loss and the gradients over the ranks. FSDP2 averages the gradients of the
    parameters that it has sharded.

    - `optimizer`: the optimizer to step.
    - `precision`: `"fp32"`, or `"bf16"` or `"fp16"` for mixed precision.
    - `clip`: the maximum gradient norm, or `None` for no clipping.
    - `max_loss`: a loss above this value ends the run as diverged.
    """

    def __init__(
        self,
        optimizer: torch.optim.Optimizer,
        *,
        precision: Literal["fp32", "bf16", "fp16"] = "fp32",
        clip: float | None = None,
        max_loss: float = math.inf,
    ) -> None:
        if precision not in _PRECISIONS:
            raise BadInput(f'There is no precision "{precision}". {suggest(str(precision), _PRECISIONS)}')
        if clip is not None and not clip > 0:
            raise BadInput(f"clip is the largest gradient norm, so it must be above 0, not {clip}. None turns it off.")
        #: The optimizer that each call steps.
        self.optimizer = optimizer
        #: The maximum gradient norm, or `None` for no clipping.
        self.clip = clip
        #: A loss above this value ends the run as diverged.
        self.max_loss = max_loss
        self._dtype = _PRECISIONS[precision]
        meshes = {each.device_mesh for each in self._parameters() if shards.is_dtensor(each)}  # type: ignore[attr-defined]
        if any(mesh.size() != place()[1] for mesh in meshes):
            raise BadInput(
                "Updater has parameters that are sharded over only some of the ranks, so it cannot tell which ranks "
                "to average them over. Apply fully_shard to the whole model too, or step the optimizer yourself."
            )
        self._is_sharded = bool(meshes)
        # With CPU offloading, the parameters are not where the forward pass runs.
        self._device = next((mesh.device_type for mesh in meshes), self._parameters()[0].device.type)
        self._scaler = (_ShardedScaler if meshes else torch.amp.GradScaler)(self._device, enabled=precision == "fp16")
        self._shared = place()[1] > 1
        self._may_be_stale = self._shared and not meshes

    def __call__(
        self, loss_of: Callable[[BatchT], torch.Tensor], *batches: BatchT, weights: Sequence[float] | None = None
    ) -> Update:
        """Do one optimizer step on the mean loss of the batches, and then clear the gradients.

        - `loss_of`: a function that takes a batch and returns its loss.
        - `batches`: one or more batches. Their gradients are accumulated.
        - `weights`: a weight for each batch. For batches of unequal size, pass their sizes.

        Returns an `Update`, which has `loss` and `grad_norm`. Raises `Diverged`, before any parameter changes, if the
        loss is not finite or is above `max_loss`, or if `clip` is set and the gradient norm is not finite. With `fp16`,
        a gradient that is not finite only skips the step and lowers the loss scale.
        """
        weights = [1.0] * len(batches) if weights is None else weights
        if not batches or len(weights) != len(batches):
            raise BadInput(
                f"An update needs at least one batch and one weight for each batch, but got {len(batches)} batches "
                f"and the weights {list(weights)}."
            )
        if not sum(weights) > 0:
            raise BadInput(f"An update's weights must add up to more than 0, on every rank, but are {list(weights)}.")
        losses, share = [], self._share_of(sum(weights)) if self._is_sharded else 1.0
        for batch, weight in zip(batches, weights, strict=True):
            if self._dtype is None:
                loss = loss_of(batch)
            else:
                with torch.autocast(self._device, self._dtype):
                    loss = loss_of(batch)
            if len(batches) > 1:
                loss = loss.float() * (weight / sum(weights))
            self._scaler.scale(loss if share == 1 else loss.float() * share).backward()  # type: ignore[no-untyped-call]
            losses.append(shards.whole(loss.detach()))
        try:
            if self._may_be_stale:
                self._check_not_stale()
            mean = float(sum(losses[1:], losses[0]))
            if self._shared:
                unsharded = [each for each in self._parameters() if not shards.is_dtensor(each)]
                weight = 1.0 if self._is_sharded else sum(weights)
                mean = average(unsharded, mean * share, weight, self._device)
            update = Update(mean, self._clip())
            self._check(update)
            self._scaler.step(self.optimizer)
            self._scaler.update()
        finally:
            # Gradients that are left over would be saved in every checkpoint.
            self.optimizer.zero_grad()
        return update

    def _check_not_stale(self) -> None:
        """After the first backward pass."""
        self._may_be_stale = False
        if all(each.grad is None for each in self._parameters()) and fsdp.sharded_modules():
            raise BadInput(
                "None of the optimizer's parameters has a gradient. fully_shard replaces a model's parameters, so "
                "create the optimizer and the Updater after calling it."
            )

    def _share_of(self, weight: float) -> float:
        """Against the mean weight of the ranks. FSDP2 weighs all ranks alike, so the loss has to carry this."""
        total = torch.tensor(weight, dtype=torch.float64, device=self._device)
        dist.all_reduce(total)
        return weight * place()[1] / total.item()

    def _clip(self) -> float | None:
        if self.clip is None:
            return None
        self._scaler.unscale_(self.optimizer)
        if self._is_sharded:
            return _clip_sharded(self._parameters(), self.clip, self._device)
        return float(torch.nn.utils.clip_grad_norm_(self._parameters(), self.clip))

    def _parameters(self) -> list[torch.Tensor]:
        return [parameter for group in self.optimizer.param_groups for parameter in group["params"]]

    def _check(self, update: Update) -> None:
        if not math.isfinite(update.loss) or update.loss > self.max_loss:
            raise Diverged(f"the loss is {update.loss:.4g}")
        if update.grad_norm is not None and not math.isfinite(update.grad_norm) and not self._scaler.is_enabled():
            raise Diverged(f"the gradient's norm is {update.grad_norm}")

    def state_dict(self) -> dict[str, Any]:
        """Return the state of the `fp16` loss scaler. It is empty for the other precisions."""
        return self._scaler.state_dict()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restore the loss scaler from `state`."""
        self._scaler.load_state_dict(state)


def _by_mesh(parameters: Iterable[torch.Tensor]) -> list[list[Any]]:
    """Those with gradients. Torch's own functions take neither several meshes nor ordinary tensors beside DTensors."""
    groups: dict[object, list[Any]] = {}
    for parameter in (each for each in parameters if each.grad is not None):
        groups.setdefault(getattr(parameter, "device_mesh", None), []).append(parameter)
    return list(groups.values())


class _ShardedScaler(torch.amp.GradScaler):
    def _unscale_grads_(self, optimizer: Any, *rest: Any) -> dict[torch.device, torch.Tensor]:
        overflows: dict[torch.device, torch.Tensor] = {}
        for alike in _by_mesh(each for group in optimizer.param_groups for each in group["params"]):
            part: Any = SimpleNamespace(param_groups=[{"params": alike}])
            for device, found in super()._unscale_grads_(part, *rest).items():
                overflows[device] = torch.maximum(overflows.get(device, found), found)
        return overflows


def _clip_sharded(parameters: Sequence[torch.Tensor], limit: float, device: str) -> float:
    groups = _by_mesh(parameters)
    norms = (torch.nn.utils.get_total_norm([each.grad for each in group]) for group in groups)
    total = torch.tensor([float(shards.whole(norm)) for norm in norms], device=device).norm()
    for group in groups:
        torch.nn.utils.clip_grads_with_norm_(group, limit, total)
    return float(total)


def average(parameters: Sequence[torch.Tensor], loss: float, weight: float, device: str) -> float:
    """Make every rank's gradients their weighted mean, and return that of the loss."""
    used = [parameter.grad is not None for parameter in parameters]
    sums = torch.tensor([weight, weight * loss, *used], dtype=torch.float64, device=device)
    dist.all_reduce(sums)
    total, losses, *users = sums.tolist()
    gradients = []
    for parameter in (parameter for parameter, count in zip(parameters, users, strict=True) if count):
        if parameter.grad is None:
            parameter.grad = torch.zeros_like(parameter)
        if parameter.grad.is_sparse:
            raise BadInput("Updater cannot average sparse gradients over several processes. Use sparse=False.")
        gradients.append(parameter.grad)
    for bucket in _buckets(gradients):
        flat = torch.cat([gradient.reshape(-1) for gradient in bucket]).mul_(weight / total)
        dist.all_reduce(flat)
        for gradient, part in zip(bucket, torch.split(flat, [each.numel() for each in bucket]), strict=True):
            gradient.copy_(part.view(gradient.shape))
    return float(losses / total)


def _buckets(gradients: list[torch.Tensor]) -> Iterator[list[torch.Tensor]]:
    bucket: list[torch.Tensor] = []
    size = 0
    for gradient in gradients:
        if bucket and (gradient.dtype != bucket[0].dtype or size + gradient.numel() > BUCKET):
            yield bucket
            bucket, size = [], 0
        bucket.append(gradient)
        size += gradient.numel()
    if bucket:
        yield bucket
