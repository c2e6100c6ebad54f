"""The recipe's config."""

from dataclasses import dataclass
from typing import Annotated, Literal

from pydantic import Field

import perdure
from perdure.recipes.classify.sources import find_source
from perdure.recipes.fields import Count


@dataclass(frozen=True)
class Config:
    """The settings of the `classify` recipe."""

    #: "digits", "mnist", "fashion" or "cifar10", or the path of a folder of class folders or of an .npz file.
    data: str = "digits"
    #: A folder that already has the files of mnist, fashion or cifar10. Without it, they are downloaded.
    data_dir: str | None = None
    #: Resize images from class folders to squares with this many pixels on each side.
    image_size: Annotated[int, Field(ge=1, le=1024)] | None = None
    #: The share of the training images that is held out for validation, in a campaign without folds.
    val_fraction: Annotated[float, Field(gt=0, lt=1)] = 0.1
    #: Use only this many training images, with the classes in proportion.
    train_size: Count | None = None
    #: Use only this many validation images, with the classes in proportion.
    val_size: Count | None = None
    #: The network.
    model: Literal["mlp", "cnn", "deep_cnn", "resnet"] = "mlp"
    #: The number of epochs. Each epoch is one step.
    epochs: Count = 20
    #: Which random changes `augmentation` makes. "auto" chooses by the dataset.
    augmentation_style: Literal["auto", "digits", "clothes", "objects", "photos"] = "auto"

    #: The optimizer. Steerable.
    optimizer: Literal["adam", "adamw", "sgd", "muon"] = perdure.steerable("adam")
    #: The learning rate, which `lr_schedule` scales. Steerable.
    learning_rate: float = perdure.steerable(0.001, min=0.0, max=100.0)
    #: The number of images in a batch. Steerable.
    batch_size: int = perdure.steerable(64, min=1, max=65_536)
    #: The optimizer's weight decay. Steerable.
    weight_decay: float = perdure.steerable(0.0, min=0.0, max=10.0)
    #: The dropout rate after each hidden dense layer, or before the last layer of "resnet". Steerable.
    dropout: float = perdure.steerable(0.0, min=0.0, max=0.95)
    #: The learning rate schedule. Steerable.
    lr_schedule: Literal["constant", "step", "cosine", "warmup_cosine"] = perdure.steerable("constant")
    #: The length of the warm-up of the "warmup_cosine" schedule. Steerable.
    warmup_epochs: int = perdure.steerable(5, min=0)
    #: Whether to augment the training images. Steerable.
    augmentation: bool = perdure.steerable(False)
    #: How strong the augmentation is, from 0 to 1. Steerable.
    augmentation_strength: float = perdure.steerable(0.5, min=0.0, max=1.0)
    #: The label smoothing of the training loss.
    label_smoothing: Annotated[float, Field(ge=0, le=0.95)] = 0.0

    def __post_init__(self) -> None:
        # So that missing data is refused before anything trains.
        find_source(self.data, self.data_dir, self.image_size)
