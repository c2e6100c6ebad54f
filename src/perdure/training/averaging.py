"""Gradients averaged over the ranks, in an order that no resume can change."""

from collections.abc import Iterator, Sequence

import torch
import torch.distributed as dist

from perdure.errors import BadInput

#: How many numbers are copied and sent together.
BUCKET = 1 << 24


def average(parameters: Sequence[torch.Tensor], loss: float, weight: float) -> float:
    """Make every rank's gradients their weighted mean, and return that of the loss."""
    used = [parameter.grad is not None for parameter in parameters]
    sums = torch.tensor([weight, weight * loss, *used], dtype=torch.float64, device=parameters[0].device)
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
