"""CT volumes from MetaImage, NIfTI and DICOM, all turned the same way."""

import contextlib
import gzip
import importlib
import math
import os
import re
import zlib
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

import perdure
from perdure.recipes.extras import require
from perdure.recipes.nodules.froc import Floats

require("nodules", "SimpleITK")
sitk: Any = importlib.import_module("SimpleITK")

SUFFIXES = ".mhd", ".mha", ".nii", ".nii.gz"
MAX_VOXELS = 1 << 31
#: Every scan of a lung has Hounsfield units below this. One that was rescaled, as to 0 to 1, would give blank slices.
_AIR = -200


class Grid(NamedTuple):
    """Voxels are indexed by x, y and z, which grow towards the patient's left, back and head."""

    size: NDArray[np.int64]
    origin: Floats
    #: [world axis, voxel axis]: the step from one voxel to the next, in millimetres.
    axes: Floats

    @classmethod
    def of(cls, image: Any) -> "Grid":
        axes = np.reshape(image.GetDirection(), (3, 3)) * image.GetSpacing()
        return cls(np.array(image.GetSize()), np.array(image.GetOrigin()), axes)

    @property
    def spacing(self) -> Floats:
        return np.sqrt(np.square(self.axes).sum(0))  # type: ignore[no-any-return]

    def to_world(self, voxels: Floats) -> Floats:
        return voxels @ self.axes.T + self.origin

    def to_voxels(self, world: Floats) -> Floats:
        return (world - self.origin) @ np.linalg.inv(self.axes).T


class Volume(NamedTuple):
    #: [z, y, x], in Hounsfield units.
    values: NDArray[Any]
    grid: Grid


def name_of(path: Path) -> str | None:
    """Of the scan that this file or folder of DICOM files holds, if it may hold one."""
    if path.is_dir():
        return Path(os.path.abspath(path)).name
    return next((path.name[: -len(suffix)] for suffix in SUFFIXES if path.name.lower().endswith(suffix)), None)


def inspect(path: Path) -> Grid:
    """As it is stored, from its headers and its files' sizes alone. Raises `BadInput` unless it is whole."""
    return _opened(path)[1]


def read_volume(path: Path) -> Volume:
    reader, _ = _opened(path)
    try:
        image = sitk.DICOMOrient(reader.Execute(), "LPS")
    except RuntimeError as error:
        raise _unreadable(path, error) from None
    values = sitk.GetArrayFromImage(image)
    if not (values < _AIR).any():
        raise perdure.BadInput(
            f"{path} is not a chest CT in Hounsfield units: its values are from {np.nanmin(values):g} to "
            f"{np.nanmax(values):g}, and air is near -1000. Give the scan as it was before it was rescaled."
        )
    return Volume(values, Grid.of(image))


def _unreadable(path: Path, error: RuntimeError) -> perdure.BadInput:
    return perdure.BadInput(f"{path} cannot be read: {str(error).strip().rpartition('ERROR: ')[2]:.300}")


def _header(path: Path) -> Any:
    reader = sitk.ImageFileReader()
    reader.SetFileName(str(path))
    try:
        reader.ReadImageInformation()
    except RuntimeError as error:
        raise _unreadable(path, error) from None
    return reader


def _opened(path: Path) -> tuple[Any, Grid]:
    if not path.exists() or name_of(path) is None:
        raise perdure.BadInput(f"{path} is not a scan: give a {', '.join(SUFFIXES)} file, or a folder of DICOM files.")
    if path.is_dir():
        return _series(path)
    reader = _header(path)
    if reader.GetDimension() != 3 or reader.GetNumberOfComponents() != 1:
        raise perdure.BadInput(f"{path} is not a volume with one value in each voxel: its size is {reader.GetSize()}.")
    _check_size(path, reader.GetSize())
    file, held, needed = (_nifti_bytes if ".nii" in path.name.lower()[-7:] else _metaimage_bytes)(path, reader)
    if held < needed:
        raise perdure.BadInput(f"{file} is truncated: it should have {needed:,} bytes, but has {held:,}.")
    return reader, Grid.of(reader)


def _check_size(path: Path, size: tuple[int, ...]) -> None:
    if math.prod(size) > MAX_VOXELS:
        raise perdure.BadInput(f"{path} has {math.prod(size):,} voxels. The limit is {MAX_VOXELS:,}.")


def _voxel_bytes(reader: Any) -> int:
    return int(math.prod(reader.GetSize()) * sitk.Image([1, 1], reader.GetPixelID()).GetSizeOfPixelComponent())


def _metaimage_bytes(path: Path, reader: Any) -> tuple[Path, int, int]:
    """The file with the voxels, the bytes that it has, and those that it needs. ITK would read a short one as zeros."""
    with path.open("rb") as file:
        start = file.read(1 << 16)
    data = re.search(rb"ElementDataFile *= *([^\r\n]*)\r?\n?", start)
    name = data[1].decode(errors="replace").strip() if data else ""
    if not data or name.startswith("LIST") or "%" in name:
        raise perdure.BadInput(f"{path} must name one ElementDataFile.")
    voxels, offset = (path, data.end()) if name.upper() == "LOCAL" else (path.parent / name, 0)
    if not voxels.is_file():
        raise perdure.BadInput(f"{path} has its voxels in {voxels}, which is missing.")
    needed = _voxel_bytes(reader)
    if re.search(rb"CompressedData *= *[Tt]", start[: data.start()]):
        needed = int(stated[1]) if (stated := re.search(rb"CompressedDataSize *= *([0-9]{1,18})", start)) else 1
    return voxels, voxels.stat().st_size, offset + needed


def _nifti_bytes(path: Path, reader: Any) -> tuple[Path, int, int]:
    needed = (
        int(float(reader.GetMetaData("vox_offset")))
        + math.prod(reader.GetSize()) * int(reader.GetMetaData("bitpix")) // 8
    )
    if path.suffix.lower() != ".gz":
        return path, path.stat().st_size, needed
    with path.open("rb") as file:
        file.seek(-4, 2)
        if int.from_bytes(file.read(), "little") == needed % (1 << 32):  # A whole gzip file ends with its length.
            return path, needed, needed
    held = 0
    with gzip.open(path) as packed, contextlib.suppress(EOFError, zlib.error, gzip.BadGzipFile):
        while held < needed and (piece := packed.read(1 << 20)):
            held += len(piece)
    return path, held, needed


def _series(folder: Path) -> tuple[Any, Grid]:
    reader = sitk.ImageSeriesReader()
    sitk.ProcessObject.SetGlobalWarningDisplay(False)
    if len(series := reader.GetGDCMSeriesIDs(str(folder))) != 1:
        raise perdure.BadInput(f"{folder} should contain one DICOM series, not {len(series)}.")
    names = reader.GetGDCMSeriesFileNames(str(folder), series[0])
    if left_out := sorted(
        {file.name for file in folder.glob("[!.]*.[dD][cC][mM]")} - {Path(name).name for name in names}
    ):
        raise perdure.BadInput(f"{folder / left_out[0]} is truncated, or is not part of the series in that folder.")
    slices = [_header(Path(name)) for name in names]
    if len(names) < 2 or len({one.GetSize() for one in slices}) > 1:
        raise perdure.BadInput(f"{folder} should contain two or more slices, all of one size.")
    first = Grid.of(slices[0])
    _check_size(folder, (*slices[0].GetSize(), len(names)))
    origins = np.array([one.GetOrigin() for one in slices])
    along = origins @ first.axes[:, 2] / first.spacing[2]
    order = np.argsort(along)  # GDCM gives up on positions, and sorts by name, if two are the same.
    names, origins, steps = [names[n] for n in order], origins[order], np.diff(along[order])
    usual = np.sort(steps)[(len(steps) - 1) // 2]
    if abs(steps - usual).max() > 0.1 * usual or not usual:
        at = abs(steps - usual).argmax()
        raise perdure.BadInput(
            f"{folder} has {'a gap' if steps[at] > usual else 'a repeated slice'}: {Path(names[at]).name} and "
            f"{Path(names[at + 1]).name} are {steps[at]:.3g} mm apart, but most slices are {usual:.3g} mm apart."
        )
    if np.linalg.norm(origins[-1] - origins[0]) > 1.0001 * steps.sum():
        raise perdure.BadInput(f"{folder} was scanned with a tilted gantry. Resample it to a regular grid first.")
    reader.SetFileNames(names)
    axes = np.column_stack([first.axes[:, :2], (origins[-1] - origins[0]) / len(steps)])
    return reader, Grid(np.append(first.size[:2], len(names)), origins[0], axes)
