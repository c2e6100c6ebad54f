"""Four small networks, each of which adapts to the size of its input."""

import math

import torch
from torch import nn

#: The convolutions' channels, whether they have batch norm, and the hidden dense layers' widths.
_LAYOUTS = {
    "mlp": ((), False, (128, 64)),
    "cnn": ((32, 64), False, (128,)),
    "deep_cnn": ((32, 64, 128), True, (256,)),
}
#: The residual network's stages: their channels, and whether each ends in a residual block. Each halves the sides.
_STAGES = (32, False), (64, True), (96, True)


class Standardise(nn.Module):
    """Part of the model, so that its weights alone are enough to classify an image."""

    mean: torch.Tensor
    std: torch.Tensor

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.register_buffer("mean", torch.zeros(channels, 1, 1))
        self.register_buffer("std", torch.ones(channels, 1, 1))

    def fit(self, images: torch.Tensor) -> None:
        std, mean = torch.std_mean(images, dim=(0, 2, 3), correction=0)
        self.mean.copy_(mean[:, None, None])
        self.std.copy_(torch.where(std > 0, std, 1)[:, None, None])

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        return (images - self.mean) / self.std


def _convolution(inputs: int, outputs: int) -> nn.Module:
    return nn.Conv2d(inputs, outputs, 3, padding=1, bias=False)


def _activation(channels: int) -> list[nn.Module]:
    return [nn.BatchNorm2d(channels), nn.ReLU(inplace=True)]


class Residual(nn.Module):
    def __init__(self, channels: int) -> None:
        super().__init__()
        halves = ([_convolution(channels, channels), *_activation(channels)] for _ in range(2))
        self.branch = nn.Sequential(*(layer for half in halves for layer in half))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        summed: torch.Tensor = x + self.branch(x)
        return summed


def build_model(name: str, shape: tuple[int, int, int], classes: int) -> nn.Sequential:
    """Return an untrained network of the recipe, into which you can load a run's weights. Its dropout is 0.

    - `name`: `"mlp"`, `"cnn"`, `"deep_cnn"` or `"resnet"`.
    - `shape`: the shape of one image, as `(channels, height, width)`.
    - `classes`: the number of classes.
    """
    layers = _residual_layers(shape[0], classes) if name == "resnet" else _plain_layers(name, shape, classes)
    model = nn.Sequential(Standardise(shape[0]), *layers)
    return model.to(memory_format=torch.channels_last)  # type: ignore[call-overload, no-any-return]


def _residual_layers(channels: int, classes: int) -> list[nn.Module]:
    layers: list[nn.Module] = []
    for out, is_residual in _STAGES:
        layers += [_convolution(channels, out), nn.MaxPool2d(2, ceil_mode=True), *_activation(out)]
        layers += [Residual(out)] if is_residual else []
        channels = out
    return [*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Dropout(0.0), nn.Linear(channels, classes)]


def _plain_layers(name: str, shape: tuple[int, int, int], classes: int) -> list[nn.Module]:
    convolutions, normalised, widths = _LAYOUTS[name]
    channels, *sides = shape
    layers: list[nn.Module] = []
    for out in convolutions:
        pool = (min(2, sides[0]), min(2, sides[1]))
        layers += [nn.Conv2d(channels, out, 3, padding=1), *([nn.BatchNorm2d(out)] if normalised else [])]
        # ReLU and max pooling commute, and in this order the ReLU has a quarter of the work.
        layers += [nn.MaxPool2d(pool), nn.ReLU()]
        channels, sides = out, [side // size for side, size in zip(sides, pool, strict=True)]
    layers.append(nn.Flatten())
    features = channels * math.prod(sides)
    for width in widths:
        layers += [nn.Linear(features, width), nn.ReLU(), nn.Dropout(0.0)]
        features = width
    return [*layers, nn.Linear(features, classes)]


def set_dropout(model: nn.Module, rate: float) -> None:
    for module in model.modules():
        if isinstance(module, nn.Dropout):
            module.p = rate
