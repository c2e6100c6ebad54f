"""The recipe's config."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

from pydantic import Field

import perdure
from perdure.recipes.fields import Precision
from perdure.recipes.nodules.collection import open_collection
from perdure.recipes.nodules.froc import FOLDS
from perdure.recipes.nodules.slices import Mode

_RELEASED = re.compile(r"yolov?[0-9]+[nsmlx](\.pt|(-p2)?\.yaml)")


@dataclass(frozen=True)
class Config:
    """The settings of the `nodules` recipe. The defaults are for LUNA16 itself, on a GPU."""

    #: The folder with `subset0` to `subset9` and LUNA16's CSV files.
    data: Path
    #: If `data` does not exist, create it with this many synthetic scans.
    phantoms: Annotated[int, Field(ge=FOLDS, le=10_000)] | None = None

    #: What the detector sees: one slice ("2d"), three adjacent slices ("2.5d"), or the maximum of the three ("mip").
    mode: Mode = "2.5d"
    #: The side of a training box, as a multiple of the nodule's diameter.
    r_sample: Annotated[float, Field(gt=0, le=10)] = 1.0
    #: The minimum side of a training box, in the scan's pixels.
    w_min_px: Annotated[float, Field(ge=0, le=1024)] = 8.0
    #: How many slices without a nodule are taken from each scan.
    negatives: Annotated[int, Field(ge=0, le=10_000)] = 4

    #: An Ultralytics release or your own file. A .pt file has pretrained weights, and a .yaml starts from random ones.
    model: str = "yolo11n.pt"
    #: The side of the detector's input images, in pixels.
    image_size: Annotated[int, Field(ge=64, le=4096, multiple_of=32)] = 512
    #: The number of epochs.
    epochs: Annotated[int, Field(ge=1, le=10_000)] = 60
    #: The number of slices in a batch.
    batch_size: Annotated[int, Field(ge=2, le=4096)] = 32
    #: The peak learning rate.
    lr: Annotated[float, Field(gt=0, le=1)] = 1e-3
    #: The number of loader workers, when training on a GPU.
    workers: Annotated[int, Field(ge=0, le=128)] = 4
    #: The precision of training: "fp32", or "bf16" or "fp16" for mixed precision on a GPU.
    precision: Precision = "fp32"

    def __post_init__(self) -> None:
        if not _RELEASED.fullmatch(self.model) and not (
            self.model.endswith((".pt", ".yaml")) and Path(self.model).is_file()
        ):
            raise ValueError(
                f'model is "{self.model}": give a file, or a release such as "yolo11n.pt" or "yolo26n.yaml"'
            )
        if self.phantoms is None and not self.folder.exists():
            perdure.missing_data(f'"data" is {self.data}, which does not exist. It should contain subset0 to subset9.')
        elif self.folder.exists():
            collection = open_collection(self.folder)
            if self.phantoms is not None and (not collection.synthetic or len(collection.paths) != self.phantoms):
                raise ValueError(
                    f"{self.data} exists, but does not contain exactly {self.phantoms} synthetic scans. "
                    'Set "data" to another folder'
                )

    @property
    def folder(self) -> Path:
        return self.data.expanduser()
