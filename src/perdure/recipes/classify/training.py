"""The training loop. One step is one epoch."""

import time

import numpy as np
import torch
from torch import nn
from torch.nn import functional

import perdure
from perdure.recipes.classify.augment import augment, style_for
from perdure.recipes.classify.config import Config
from perdure.recipes.classify.data import Data, Split, load_data
from perdure.recipes.classify.models import Standardise, build_model, set_dropout
from perdure.recipes.classify.optimizer import SteeredOptimizer, learning_rate

MAX_LOSS = 100.0
MAX_DRAWN_CLASSES = 100
#: The pin of the weights with the best validation accuracy. The campaign's goal is no part of a run's identity, so
#: the test score must not depend on it.
BEST = "best"


def train(run: perdure.Run[Config]) -> dict[str, float]:
    """Train an image classifier. In a campaign file: `train = "perdure.recipes.classify:train"`.

    - `run`: the run, which Perdure passes in.

    Returns the last `val/accuracy`, `best_val_accuracy`, `best_val_epoch`, the `test/accuracy` of the best epoch if
    there is a test split, and counts of any files that were skipped or only partly read.
    """
    data = load_data(run.config, run.fold, run.folds)
    for notice in data.notices:
        print(notice.text)
    counts = {notice.result: notice.number for notice in data.notices if notice.result}
    model = build_model(run.config.model, data.shape, data.classes).to(run.device)
    standardise = model[0]
    assert isinstance(standardise, Standardise)
    standardise.fit(data.train.take(data.train.rows[:: 1 + len(data.train.rows) // 2048], run.device)[0])
    best = {"best_val_epoch": 0, "best_val_accuracy": -1.0}

    def scored() -> dict[str, float]:
        if not run.pins or data.test is None:
            return best if run.pins else {}
        model.load_state_dict(run.pinned(BEST).weights)
        tested = evaluate(model, data.test, run.device)
        if data.classes <= MAX_DRAWN_CLASSES:
            classes = list(range(data.classes))
            cells = {"rows": classes, "columns": classes, "values": tested.confusion(data.classes)}
            perdure.save_figure(run.folder, "Test images by class", cells=cells, x="predicted", y="true")
        return {"test/accuracy": tested.accuracy} | best

    try:
        return {"val/accuracy": fit(run, model, data, best)} | scored() | counts
    except perdure.Diverged as error:
        raise perdure.Diverged(str(error), scored() | counts) from error


def fit(run: perdure.Run[Config], model: nn.Module, data: Data, best: dict[str, float]) -> float:
    """Returns the last validation accuracy."""
    optimizer = SteeredOptimizer(model, run.config.optimizer)
    batches = perdure.Batches(data.train.rows, size=run.config.batch_size, seed=run.seed)
    style = run.config.augmentation_style

    for epoch in run.steps(run.config.epochs, model=model, optimizer=optimizer, batches=batches, best=best):
        began, config = time.perf_counter(), run.config
        rate = learning_rate(config, epoch)
        update = perdure.Updater(optimizer.follow(config, rate), max_loss=MAX_LOSS)
        batches.size = config.batch_size
        set_dropout(model, config.dropout)
        strength = config.augmentation_strength if config.augmentation else 0.0

        model.train()
        tally = MeanLoss(model, config.label_smoothing)
        for rows in batches.rest_of_epoch():
            x, y = data.train.take(rows.numpy(), run.device)
            update(tally, (augment(x, style_for(config.data, x.shape[1]) if style == "auto" else style, strength), y))
        val = evaluate(model, data.val, run.device)
        if not val.loss <= MAX_LOSS:
            raise perdure.Diverged(f"the validation loss is {val.loss:.4g}")

        if val.accuracy > best["best_val_accuracy"]:
            best.update(best_val_accuracy=val.accuracy, best_val_epoch=epoch)
            run.pin(BEST)
        run.log({"train/loss": tally.loss, "train/accuracy": tally.accuracy})
        run.log({"val/loss": val.loss, "val/accuracy": val.accuracy})
        run.log(best, learning_rate=rate, gap=tally.accuracy - val.accuracy)
        run.log_system(epoch_seconds=time.perf_counter() - began)

    return val.accuracy


class MeanLoss:
    """A loss function that also keeps the means over all the images that it has seen."""

    def __init__(self, model: nn.Module, smoothing: float = 0.0) -> None:
        self._model, self._smoothing = model, smoothing
        self._losses: list[torch.Tensor] = []
        #: Each batch's true and predicted classes, as two rows.
        self._answers: list[torch.Tensor] = []

    def __call__(self, batch: tuple[torch.Tensor, torch.Tensor]) -> torch.Tensor:
        x, y = batch
        logits = self._model(x)
        losses = functional.cross_entropy(logits, y, reduction="none", label_smoothing=self._smoothing)
        self._losses.append(losses.detach())
        self._answers.append(torch.stack([y, logits.argmax(1)]))
        return losses.mean()

    @property
    def loss(self) -> float:
        return float(torch.cat(self._losses).double().mean())

    @property
    def accuracy(self) -> float:
        true, predicted = torch.cat(self._answers, 1)
        return float((true == predicted).double().mean())

    def confusion(self, classes: int) -> torch.Tensor:
        true, predicted = torch.cat(self._answers, 1).cpu()
        return torch.bincount(true * classes + predicted, minlength=classes**2).view(classes, classes)


def evaluate(model: nn.Module, split: Split, device: torch.device) -> MeanLoss:
    model.eval()
    tally = MeanLoss(model)
    with torch.no_grad():
        for rows in np.array_split(split.rows, 1 + len(split.rows) // 256):
            tally(split.take(rows, device))
    return tally
