"""A run's small files in a few archives, since the Hub takes few files in a commit and few commits in an hour.

A pack's name follows from the names of its files. Those follow from their contents, so a pack is uploaded once.
"""

import re
import zipfile
from collections.abc import Iterable, Iterator
from pathlib import Path

from perdure.config.identity import text_digest
from perdure.errors import Damaged
from perdure.store import files, layout
from perdure.store.history import History
from perdure.store.layout import AttemptFolder
from perdure.store.media import IMAGE_NAME, read_image, read_media
from perdure.store.provenance import read_provenance
from perdure.store.source import COPY_NAME, SourceStore

#: A pack is closed once it has this much. Only the last one changes as the run goes on, and is uploaded again.
PACK_BYTES = 8_000_000


def is_image_pack(name: str) -> bool:
    return bool(re.fullmatch(rf"{layout.MEDIA}/[0-9a-f]+\.zip", name))


def is_source_pack(name: str) -> bool:
    return bool(re.fullmatch(rf"{layout.SOURCE}/[0-9a-f]+\.zip", name))


def image_packs(history: History) -> dict[str, list[Path]]:
    return _packs(layout.MEDIA, (medium.path for medium in read_media(history) if medium.path))


def source_packs(attempts: Iterable[AttemptFolder], store: SourceStore) -> dict[str, list[Path]]:
    """The campaign's copies of the files that those attempts used, as far as it has them."""
    made = list(filter(None, map(read_provenance, attempts)))
    made += [earlier for each in made for _, earlier in each.earlier if earlier]
    names = dict.fromkeys(name for each in made for name in each.files.values())
    return _packs(layout.SOURCE, (store.path(name) for name in names if store.read(name) is not None))


def _packs(folder: str, paths: Iterable[Path]) -> dict[str, list[Path]]:
    """The files of each pack, by the pack's path in the run's folder."""
    packs: list[list[Path]] = []
    size = PACK_BYTES
    for path in dict.fromkeys(paths):
        if size >= PACK_BYTES:
            packs.append([])
            size = 0
        packs[-1].append(path)
        size += files.size_of(path)
    return {f"{folder}/{text_digest(' '.join(path.name for path in pack).encode())}.zip": pack for pack in packs}


def write_pack(paths: Iterable[Path], target: Path) -> None:
    with zipfile.ZipFile(target, "w") as pack:
        for path in paths:
            if (content := read_image(path) if IMAGE_NAME.fullmatch(path.name) else path.read_bytes()) is not None:
                pack.writestr(zipfile.ZipInfo(path.name), content)


def unpack_images(path: Path) -> None:
    """Replaces a pack with the images in it."""
    for name, content in _unpacked(path, IMAGE_NAME, "images"):
        path.with_name(name).write_bytes(content)


def unpack_source(path: Path, store: SourceStore) -> None:
    for _, content in _unpacked(path, COPY_NAME, "source files"):
        store.keep(content)
    path.parent.rmdir()


def _unpacked(path: Path, names: re.Pattern[str], what: str) -> Iterator[tuple[str, bytes]]:
    """It deletes the pack at the end. Nothing in one is compressed, so its files take no more room than it does."""
    try:
        with zipfile.ZipFile(path) as pack:
            members = pack.infolist()
            are_plain = all(
                names.fullmatch(each.filename) and each.compress_type == zipfile.ZIP_STORED for each in members
            )
            if not are_plain or sum(each.file_size for each in members) > files.size_of(path):
                raise zipfile.BadZipFile(f"it contains something other than {what}")
            for member in members:
                yield member.filename, pack.read(member)
    except (zipfile.BadZipFile, EOFError, RuntimeError) as error:
        raise Damaged(f"{path.parent.name}/{path.name} is damaged: {error}") from None
    path.unlink()
