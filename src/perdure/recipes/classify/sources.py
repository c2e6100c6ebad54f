"""Where a dataset's files are: named, downloaded, or the user's own."""

import difflib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import PIL

import perdure
from perdure.recipes.caches import cache_folder
from perdure.recipes.classify import folders, readers
from perdure.recipes.classify.decoded import Decoded


@dataclass(frozen=True)
class Published:
    url: str
    #: Each file's MD5, as its authors publish it.
    files: dict[str, str]
    read: Callable[[list[Path]], Decoded]


PUBLISHED = {
    "mnist": Published(
        "https://ossci-datasets.s3.amazonaws.com/mnist/",
        {
            "train-images-idx3-ubyte.gz": "f68b3c2dcbeaaa9fbdd348bbdeb94873",
            "train-labels-idx1-ubyte.gz": "d53e105ee54ea40749a09fcbcd1e9432",
            "t10k-images-idx3-ubyte.gz": "9fb629c4189551a2d022fa330f9573f3",
            "t10k-labels-idx1-ubyte.gz": "ec29112dd5afa0611ce80d1b7f02629c",
        },
        readers.read_idx,
    ),
    "fashion": Published(
        "https://raw.githubusercontent.com/zalandoresearch/fashion-mnist/master/data/fashion/",
        {
            "train-images-idx3-ubyte.gz": "8d4fb7e6c68d591d4c3dfef9ec88bf0d",
            "train-labels-idx1-ubyte.gz": "25c81989df183df01b3e8a0aad5dffbe",
            "t10k-images-idx3-ubyte.gz": "bef4ecab320f06d8554ea6380940ec79",
            "t10k-labels-idx1-ubyte.gz": "bb300cfdad3c16e7a12a480ee83cd310",
        },
        readers.read_idx,
    ),
    "cifar10": Published(
        "https://www.cs.toronto.edu/~kriz/",
        {"cifar-10-binary.tar.gz": "c32a1d4ab5d03f1284b67883e8d87530"},
        readers.read_cifar,
    ),
}
#: Debian's and Ubuntu's dataset-fashion-mnist package saves the download.
INSTALLED = {"fashion": Path("/usr/share/datasets/fashion-mnist")}


@dataclass(frozen=True)
class DataSource:
    name: str
    read: Callable[[], Decoded]
    #: Lists the local files whose change makes a cached copy out of date.
    files: Callable[[], Sequence[Path]] = tuple


def find_source(data: str, data_dir: str | None, image_size: int | None) -> DataSource:
    """Looks at names only, so it is quick. Raises `BadInput`."""
    if data_dir is not None and data not in PUBLISHED:
        raise perdure.BadInput(f'"data_dir" is for {", ".join(PUBLISHED)}. For your own images, put the path in "data"')
    if data in PUBLISHED:
        folder = Path(data_dir).expanduser() if data_dir is not None else INSTALLED.get(data)
        if folder is None or (data_dir is None and not folder.is_dir()):
            source = DataSource(data, lambda: PUBLISHED[data].read(_download(data)))
        elif not folder.is_dir():
            raise perdure.BadInput(
                f'"data_dir" is "{data_dir}", which is not a folder. Correct it, or leave it out to download'
            )
        elif (paths := _published_files(data, folder)) is not None:
            source = DataSource(data, partial(PUBLISHED[data].read, paths), paths.copy)
        elif (folder / "train").is_dir():
            return _class_folders(folder, image_size)
        else:
            wanted = ", ".join(PUBLISHED[data].files)
            raise perdure.BadInput(f'"data_dir" is "{folder}", which should contain {wanted}, compressed or not')
    elif data == "digits":
        source = DataSource(data, readers.read_digits)
    elif (path := Path(data).expanduser()).is_dir() and data:
        return _class_folders(path, image_size)
    elif path.is_file():
        readers.npz_keys(path)
        source = DataSource("npz", partial(readers.read_npz, path), lambda: [path])
    else:
        near = difflib.get_close_matches(data, ["digits", *PUBLISHED], n=1)
        hint = f'Did you mean "{near[0]}"?' if near else "A path is relative to the campaign file"
        raise perdure.BadInput(
            f'"data" is "{data}", which is not digits, mnist, fashion, cifar10, a folder or a file. {hint}'
        )
    if image_size is not None:
        raise perdure.BadInput('"image_size" resizes images from class folders only. Leave it out')
    return source


def _class_folders(folder: Path, image_size: int | None) -> DataSource:
    folders.split_folders(folder)
    # Pillow's version decides which formats are read, and how.
    name = f"folders-{image_size}-pillow{PIL.__version__}"
    return DataSource(
        name, partial(folders.read_class_folders, folder, image_size), partial(folders.data_files, folder)
    )


def _published_files(data: str, folder: Path) -> list[Path] | None:
    """The files are not checked against the published checksums, since packagers recompress them."""
    layouts = [list(PUBLISHED[data].files)]
    layouts += (
        [list(readers.CIFAR_BATCHES)] if data == "cifar10" else [[name.removesuffix(".gz") for name in layouts[0]]]
    )
    inner = {"mnist": "MNIST/raw", "fashion": "FashionMNIST/raw", "cifar10": "cifar-10-batches-bin"}[data]
    candidates = (
        [place / name for name in names] for place in (folder, folder / inner, folder / "raw") for names in layouts
    )
    return next((paths for paths in candidates if all(path.is_file() for path in paths)), None)


def _download(data: str) -> list[Path]:
    import pooch

    published, folder = PUBLISHED[data], cache_folder("classify") / "downloads" / data
    try:
        return [
            Path(pooch.retrieve(published.url + name, f"md5:{md5}", name, folder))
            for name, md5 in published.files.items()
        ]
    except (OSError, ValueError) as error:
        raise perdure.BadInput(
            f"{data} could not be downloaded from {published.url} ({str(error)[:200]}). "
            f'Put {", ".join(published.files)} in a folder, and set "data_dir" to it.'
        ) from error
