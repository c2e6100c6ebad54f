"""All that touches Ultralytics, which is under the AGPL-3.0 and whose checkpoints are pickles."""

import json
import logging
import os
import shutil
import zipfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch

import perdure
from perdure.recipes.caches import cache_folder
from perdure.recipes.extras import require
from perdure.recipes.files import made_once
from perdure.recipes.nodules import detection
from perdure.recipes.nodules.config import Config
from perdure.recipes.nodules.epochs import FITNESS
from perdure.recipes.nodules.froc import Floats
from perdure.recipes.nodules.slices import Image

#: The same for every run. Colour is never changed, since channels are depths and brightness is density.
SCHEDULE = {
    "optimizer": "AdamW",
    "momentum": 0.9,
    "weight_decay": 5e-4,
    "cos_lr": True,
    "lrf": 0.01,
    "warmup_epochs": 1,
    "warmup_bias_lr": 0.0,
    "patience": 0,
    "mosaic": 0.0,
    "close_mosaic": 0,
    "hsv_h": 0.0,
    "hsv_s": 0.0,
    "hsv_v": 0.0,
    "translate": 0.1,
    "scale": 0.2,
    "fliplr": 0.5,
    "flipud": 0.5,
}
_METRICS = {"precision": "precision", "recall": "recall", "mAP50": "map50", "mAP50-95": "map50_95"}


def _ultralytics() -> Any:
    """With no telemetry, no loggers of its own, no pip, and none of the user's settings read or changed."""
    require("yolo", "ultralytics")
    settings = cache_folder("ultralytics")
    (settings / "Ultralytics").mkdir(parents=True, exist_ok=True)
    (settings / "Ultralytics" / "Arial.ttf").touch()  # It would download one, though nothing is drawn.
    os.environ.update(
        YOLO_OFFLINE="true", YOLO_AUTOINSTALL="false", YOLO_VERBOSE="false", YOLO_CONFIG_DIR=str(settings)
    )
    import ultralytics.utils.callbacks
    import ultralytics.utils.downloads
    import ultralytics.utils.torch_utils

    ultralytics.utils.callbacks.add_integration_callbacks = lambda instance: None
    ultralytics.utils.torch_utils.NUM_THREADS = torch.get_num_threads()
    ultralytics.utils.LOGGER.setLevel(logging.ERROR)
    return ultralytics


def _start(ultralytics: Any, model: str) -> str:
    """A released model is downloaded once for all runs."""
    if not model.endswith(".pt") or Path(model).is_file():
        return model

    def download(folder: Path) -> None:
        try:
            Path(ultralytics.utils.downloads.attempt_download_asset(folder / model)).stat()
        except OSError as error:
            remedy = "Put it beside the campaign file, or set model to a .yaml to start from random weights."
            raise ConnectionError(f"{model} could not be downloaded. {remedy}") from error

    return str(made_once(cache_folder("ultralytics") / model, download) / model)


def fit(
    config: Config,
    work: Path,
    seed: int,
    device: torch.device,
    resume: Path | None,
    ended: Callable[[bytes, dict[str, float]], None],
) -> None:
    """Train on the images and labels in `work` to the schedule's end. `ended` gets each epoch's checkpoint and row."""
    ultralytics = _ultralytics()
    data, own = work / "data.yaml", work / "ultralytics"
    data.write_text(json.dumps({"path": str(work), "train": "images/train", "val": "images/val", "names": ["nodule"]}))
    shutil.rmtree(own, ignore_errors=True)  # It writes in place, so a kill may have torn any of this.
    (own / "weights").mkdir(parents=True)
    model = ultralytics.YOLO(
        shutil.copyfile(resume, own / "weights/last.pt") if resume else _start(ultralytics, config.model)
    )

    def saved(trainer: Any) -> None:
        if trainer.batch_size != config.batch_size:  # It has halved the batch, which would be another schedule.
            raise MemoryError(f"batch_size = {config.batch_size} does not fit in memory.")
        row = (
            trainer.label_loss_items(trainer.tloss)
            | trainer.metrics
            | {"lr": trainer.lr["lr/pg0"], FITNESS: trainer.fitness}
        )
        names = {f"metrics/{theirs}(B)": f"val/{ours}" for theirs, ours in _METRICS.items()}
        ended(trainer.last.read_bytes(), {names.get(name, name): float(value) for name, value in row.items()})

    def begun(trainer: Any) -> None:
        lacks_bf16 = device.type != "cuda" or not torch.cuda.is_bf16_supported(including_emulation=False)
        if trainer.amp != (config.precision != "fp32") or (trainer.args.amp == "bf16" and lacks_bf16):
            raise perdure.BadInput(
                f"Ultralytics cannot train in {config.precision} on {device}: mixed precision needs a GPU that "
                'supports it. Set precision = "fp32".'
            )

    model.add_callback("on_train_start", begun)
    model.add_callback("on_model_save", saved)
    sizes = {"epochs": config.epochs, "imgsz": config.image_size, "batch": config.batch_size, "nbs": config.batch_size}
    fresh = {
        **SCHEDULE,
        **sizes,
        "lr0": config.lr,
        "seed": seed,
        "amp": config.precision,
        "pretrained": config.model.endswith(".pt"),
    }
    places = {"data": str(data), "save_dir": str(own), "device": device, "workers": config.workers}
    model.train(**places, plots=False, **({"resume": True} if resume else fresh))


def load_detector(weights: Path, image_size: int, device: torch.device) -> detection.Detector:
    if not zipfile.is_zipfile(weights):
        raise perdure.BadInput(f"{weights} is missing or damaged.")
    model = _ultralytics().YOLO(weights)
    limits = {"conf": detection.CONFIDENCE, "iou": detection.SUPPRESSION, "max_det": detection.BOXES}

    def boxes_of(images: Sequence[Image]) -> list[Floats]:
        # It takes arrays to be blue, green and red, as OpenCV reads them.
        results = model.predict(
            [image[..., ::-1] for image in images], imgsz=image_size, device=device, verbose=False, **limits
        )
        return [result.boxes.data[:, :5].double().cpu().numpy() for result in results]

    return boxes_of
