"""An object store as a `Remote`.

    manifests/<id>/<version>.json         The highest version is the run. Each is created only if it is not there yet.
    objects/<id>/<version>-<checksum>     A file, and the version that first had it.
    objects/<id>/<version>-<copy>         An empty claim on shared/<copy>.

A version uses objects of the version before it, and objects named for itself. So once version n exists, no later one
can need an object that is named for n or less and that n does not list, and anyone may delete it at any time.
"""

import contextlib
import json
import os
import re
import tempfile
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

from pydantic import BaseModel, Field, ValidationError

from perdure.config.identity import ID_LENGTH
from perdure.errors import Damaged
from perdure.mirror.bundle import MANIFEST, MAX_BYTES, Manifest, is_frozen, read_manifest
from perdure.mirror.objects import PART_BYTES, PARTS_AT_ONCE, Listed, Objects
from perdure.mirror.remote import Upload, campaign_name
from perdure.mirror.shared import SHARED, SharedObjects
from perdure.mirror.sync import Delay, Destination, Postponed, Unwritable
from perdure.results.record import RunRecord

_MANIFEST = re.compile(rf"([0-9a-f]{{{ID_LENGTH}}})/(\d{{12}})\.json")
_OBJECT = re.compile(r"^([0-9]{1,12})-([0-9a-f]{64}(\.[0-9a-f]{16})?)$")


class _Names(BaseModel):
    """The part of a manifest that an object store has and the Hub does not."""

    #: By checksum.
    objects: dict[str, Annotated[str, Field(pattern=_OBJECT.pattern)]]


@dataclass(frozen=True)
class _Version:
    manifest: Manifest
    objects: dict[str, str]
    #: By checksum: where the content is, and its size.
    contents: dict[str, tuple[str, int]]


def _copy_of(name: str) -> str | None:
    """The shared copy that an object is a claim on, if it is one."""
    return match[2] if (match := _OBJECT.fullmatch(name)) and match[3] else None


def _manifest_name(id: str, number: int) -> str:
    return f"manifests/{id}/{number:012d}.json"


def _head(versions: dict[int, Listed]) -> str:
    """A number alone could come again, after someone has emptied the bucket."""
    return f"{max(versions)} {versions[max(versions)].tag}"


def _number(head: str | None) -> int:
    return int(head.partition(" ")[0]) if head else 0


class Bucket:
    def __init__(self, mirror: Destination) -> None:
        self._prefix = campaign_name(mirror.file)
        self._objects = Objects(mirror.ledger.target, self._prefix)
        self._shared = SharedObjects(self._objects)
        self._last_read: tuple[tuple[str, str], _Version] | None = None

    def open_for_writing(self) -> None:
        """It reads first, since some servers make a bucket for whoever writes to a misspelled one."""
        manifests = self._manifests()
        self._probe()
        for id, versions in manifests.items():
            if sum(each.size > 0 for each in versions.values()) > 1:  # An upload was cut short before it had deleted.
                self._delete_dropped(id)
        self._shared.delete_unclaimed(self._claimed)

    def _probe(self) -> None:
        name = f"probes/{os.urandom(8).hex()}"
        self._objects.create(name, b"first")
        is_ignored = self._objects.create(name, b"second")
        self._objects.delete([name])
        if is_ignored:
            raise Unwritable(
                f"the server of {self._objects.address} ignores conditional writes (If-None-Match), so two machines "
                "could overwrite each other's runs. Use a server that supports them."
            )

    def _manifests(self, id: str | None = None) -> dict[str, dict[int, Listed]]:
        """By run and by version."""
        found: dict[str, dict[int, Listed]] = {}
        for name, listed in self._objects.listing(f"manifests/{id}" if id else "manifests").items():
            if match := _MANIFEST.fullmatch(f"{id}/{name}" if id else name):
                found.setdefault(match[1], {})[int(match[2])] = listed
        return found

    def heads(self) -> dict[str, str]:
        return {id: _head(versions) for id, versions in self._manifests().items()}

    def head(self, id: str) -> str | None:
        versions = self._manifests(id).get(id)
        return _head(versions) if versions else None

    def place(self, id: str) -> str:
        return f"the run {id} in {self._objects.address}/{self._prefix}"

    def manifest(self, id: str, head: str) -> Manifest:
        self._last_read = None
        return self._version(id, head).manifest

    def _version(self, id: str, head: str) -> _Version:
        if self._last_read is None or self._last_read[0] != (id, head):
            manifest, objects = self._read_manifest(id, _number(head))
            own = self._objects.listing(f"objects/{id}")
            shared = self._objects.listing(SHARED) if any(map(_copy_of, objects.values())) else {}
            contents = {}
            for file, checksum in manifest.files.items():
                copy = _copy_of(name := objects.get(checksum, ""))
                if name not in own or (copy and copy not in shared):
                    raise Damaged(f"{file} is missing")
                place = f"{SHARED}/{copy}" if copy else f"objects/{id}/{name}"
                contents[checksum] = place, (shared[copy] if copy else own[name]).size
            self._last_read = (id, head), _Version(manifest, objects, contents)
        return self._last_read[1]

    def _read_manifest(self, id: str, number: int) -> tuple[Manifest, dict[str, str]]:
        with tempfile.TemporaryDirectory(prefix="perdure-store-") as scratch:
            name, path = _manifest_name(id, number), Path(scratch, MANIFEST)
            size = self._objects.size(name)
            if size is None or not self._objects.download(name, min(size, MAX_BYTES + 1), path):
                raise Damaged("its manifest is missing")
            manifest = read_manifest(path)
            try:
                return manifest, _Names.model_validate_json(path.read_bytes()).objects
            except ValidationError:
                raise Damaged("its manifest is damaged: the names of its objects are not in Perdure's format") from None

    def fetch(self, id: str, head: str, name: str, scratch: Path) -> Path | None:
        version, target = self._version(id, head), scratch / "object"
        content = version.contents.get(version.manifest.files.get(name, ""))
        return target if content and self._objects.download(*content, target) else None

    def delay(self, run: RunRecord, *, finishing: bool) -> Delay:
        return Delay()

    def write(self, upload: Upload) -> str | None:
        id, number = upload.run.id, _number(upload.head)
        is_there = upload.manifest == upload.before
        if not is_there:
            number += 1
            listed = upload.manifest.model_dump(mode="json") | {"objects": self._add_objects(upload, number)}
            is_there = self._objects.create(_manifest_name(id, number), json.dumps(listed, indent=1).encode())
        # A slow machine can create a version that others have long passed and deleted, so it has to be the newest too.
        head = self._delete_dropped(id)
        if _number(head) != number or not is_there:
            raise Postponed
        return head

    def _add_objects(self, upload: Upload, number: int) -> dict[str, str]:
        """Returns the name of each of the manifest's objects, by checksum."""
        id, folder = upload.run.id, f"objects/{upload.run.id}"
        kept = self._version(id, upload.head).objects if upload.head and upload.before else {}
        names = {checksum: kept.get(checksum, f"{number}-{checksum}") for checksum in upload.manifest.files.values()}
        there = self._objects.listing(folder)  # With what an upload that was cut short has left.
        new: dict[str, Path] = {}
        for file, checksum in upload.manifest.files.items():
            if checksum in kept:
                continue
            if is_frozen(file):
                copy = self._shared.add(
                    checksum, upload.paths[file], lambda copy: self._objects.put(f"{folder}/{number}-{copy}", b"")
                )
                names[checksum] = f"{number}-{copy}"
            elif names[checksum] not in there:
                new[f"{folder}/{names[checksum]}"] = upload.paths[file]
        # Small files go side by side. A large one's parts do so already.
        small = [name for name, path in new.items() if path.stat().st_size <= PART_BYTES]
        with ThreadPoolExecutor(PARTS_AT_ONCE) as pool:
            list(pool.map(self._objects.put, small, [new.pop(name) for name in small]))
        for name, path in new.items():
            self._objects.put(name, path)
        return names

    def _delete_dropped(self, id: str) -> str | None:
        """Deletes the objects that the newest version does not need. Returns that version's head."""
        if not (versions := self._manifests(id).get(id)):
            return None
        *older, newest = sorted(versions)
        with contextlib.suppress(Damaged):  # What it needs is not known. It may also have been replaced just now.
            needed = set(self._read_manifest(id, newest)[1].values())
            named = filter(None, map(_OBJECT.fullmatch, self._objects.listing(f"objects/{id}")))
            dropped = [match[0] for match in named if int(match[1]) <= newest and match[0] not in needed]
            self._objects.delete(f"objects/{id}/{name}" for name in dropped)
            if any(map(_copy_of, dropped)):
                self._shared.delete_unclaimed(self._claimed)
            self._objects.delete(_manifest_name(id, number) for number in older[:-1])
            # The one before stays, empty, so that a listing made during an upload cannot miss the run altogether.
            if older and versions[older[-1]].size:
                self._objects.put(_manifest_name(id, older[-1]), b"")
        return _head(versions)

    def _claimed(self) -> set[str]:
        return {copy for name in self._objects.listing("objects") if (copy := _copy_of(name.rpartition("/")[2]))}
