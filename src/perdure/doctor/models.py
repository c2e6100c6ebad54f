"""The doctor's small models. Each uses a family of kernels that has its own sources of nondeterminism."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

import torch
from torch import nn

CLASSES, EXAMPLES = 10, 256
WORDS, LENGTH, WIDTH = 50, 32, 64


@dataclass(frozen=True)
class Problem:
    model: nn.Module
    inputs: torch.Tensor
    precision: Literal["fp32", "bf16", "fp16"] = "fp32"


class _Classifier(nn.Module):
    """Of sequences of words, by the mean of what `body` makes of them."""

    def __init__(self, body: nn.Module) -> None:
        super().__init__()
        self.embedding, self.body, self.head = nn.Embedding(WORDS, WIDTH), body, nn.Linear(WIDTH, CLASSES)

    def forward(self, words: torch.Tensor) -> torch.Tensor:
        features = self.body(self.embedding(words))
        logits: torch.Tensor = self.head((features[0] if isinstance(features, tuple) else features).mean(1))
        return logits


def _words() -> torch.Tensor:
    return torch.randint(WORDS, (EXAMPLES, LENGTH))


def convolution(device: torch.device) -> Problem:
    model = nn.Sequential(
        *(nn.Conv2d(3, 32, 3, padding=1), nn.BatchNorm2d(32), nn.ReLU(), nn.MaxPool2d(2), nn.Dropout2d(0.1)),
        *(nn.Conv2d(32, 32, 3, stride=2, padding=1), nn.ReLU(), nn.Flatten(), nn.Linear(32 * 4 * 4, CLASSES)),
    )
    return Problem(model, torch.randn(EXAMPLES, 3, 16, 16))


def attention(device: torch.device) -> Problem:
    return Problem(_Classifier(nn.TransformerEncoderLayer(WIDTH, 2, 2 * WIDTH, 0.1, batch_first=True)), _words())


def lstm(device: torch.device) -> Problem:
    return Problem(_Classifier(nn.LSTM(WIDTH, WIDTH, num_layers=2, dropout=0.3, batch_first=True)), _words())


def mixed_precision(device: torch.device) -> Problem:
    """On a GPU, half precision takes attention to other kernels, and fp16 has a loss scale to restore."""
    usual = attention(device)
    return Problem(usual.model, usual.inputs, "bf16" if device.type == "cpu" else "fp16")


MODELS: dict[str, Callable[[torch.device], Problem]] = {
    make.__name__: make for make in (convolution, attention, lstm, mixed_precision)
}
