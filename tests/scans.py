"""Public data that is not in the repository, and copies of a scan in other formats."""

import os
from pathlib import Path

import pytest
import SimpleITK as sitk

from perdure.recipes.nodules.tables import DIAMETER

#: It has the detector's marks and reference from github.com/wentaozhu/DeepLung in luna16/deeplung, and the scan below.
DATA = Path(os.environ.get("PERDURE_TEST_DATA") or Path(__file__).parents[2] / "shared" / "data")
#: 16 slices of LIDC-IDRI-0001, from The Cancer Imaging Archive (CC BY 3.0), and their one LUNA16 nodule.
DICOM, CENTRE, WIDTH = DATA / "ct" / "LIDC-IDRI-0001", (56.208, 86.343, -115.868), 23.35
HEADER = f"seriesuid,coordX,coordY,coordZ,{DIAMETER}\n"


def needs(path):
    return pytest.mark.skipif(not path.exists(), reason=f"needs {path.relative_to(DATA)} under PERDURE_TEST_DATA")


def real_scan(folder, suffix):
    """As it is, or stored flipped: in MetaImage as some of LUNA16's are, and in NIfTI along all three axes."""
    if suffix == "dicom":
        return DICOM
    image = sitk.ReadImage(sitk.ImageSeriesReader.GetGDCMSeriesFileNames(str(DICOM)))
    sitk.WriteImage(sitk.Flip(image, [True, True, suffix != ".mhd"]), path := folder / f"flipped{suffix}")
    assert sitk.ReadImage(path).GetDirection()[0] == -1
    return path
