"""Bringing a campaign's runs back from a `Remote`. Each arrives whole and verified, or not at all."""

import os
from pathlib import Path
from typing import NamedTuple

from perdure.config.experiments import stages_of
from perdure.errors import Damaged
from perdure.mirror.bundle import Manifest, is_frozen, outline, sha256
from perdure.mirror.packs import is_image_pack, is_source_pack, unpack_images, unpack_source
from perdure.mirror.push import Uploader
from perdure.results.index import RunIndex, read_folder
from perdure.results.record import stored
from perdure.store import files, frozen
from perdure.store.layout import RunFolder
from perdure.store.mirrors import stamp
from perdure.store.records import State
from perdure.store.source import SourceStore

#: How often a run is tried, while another machine keeps replacing it.
TRIES = 3


class Pulled(NamedTuple):
    fetched: int
    #: Runs that were not pulled, because the local and the remote version conflict.
    conflicts: int


class _Conflict(Exception):
    pass


def pull_runs(mirror: Uploader, *, force: bool = False, only: str | None = None) -> Pulled:
    """Fetches missing or newer runs, or `only` one. Raises `Damaged` only after it has fetched the intact runs."""
    remote, folder = mirror.remote, mirror.folder
    heads = {id: head for id, head in remote.heads().items() if only in (None, id)}
    campaign = read_folder(folder) if folder.runs() else None
    count, conflicts, damage = 0, 0, []
    for id, head in heads.items():
        try:
            count += _pull_newest(mirror, campaign, id, head, force)
        except _Conflict as conflict:
            mirror.say(f"warning: {conflict}. The local run was kept. Use perdure pull --force to replace it.")
            conflicts += 1
        except Damaged as error:
            damage.append(f"{remote.place(id)}: {error}")
    if damage:
        raise Damaged("; ".join(damage[:3]))
    return Pulled(count, conflicts)


def _pull_newest(mirror: Uploader, campaign: RunIndex | None, id: str, head: str, force: bool) -> bool:
    """An object store deletes the files of a version that has been replaced, which is no damage."""
    for _ in range(TRIES):
        try:
            return _pull(mirror, campaign, id, head, force)
        except Damaged:
            if (newest := mirror.remote.head(id)) is None or newest == head:
                raise
            head = newest
    raise Damaged("another machine uploads this run faster than it can be fetched. Stop the training on that machine")


def _pull(mirror: Uploader, campaign: RunIndex | None, id: str, head: str, force: bool) -> bool:
    """Whether it has fetched the run."""
    ledger, is_here = mirror.ledger, campaign is not None and id in campaign.run_folders
    sent = ledger.sent(id)
    # A run that --force has set aside is not wanted back.
    if sent and sent.commit == head and not force and (is_here or mirror.folder.was_set_aside(id)):
        return False
    manifest = mirror.remote.manifest(id, head)
    if manifest is None or (campaign is not None and is_here and not _replaces(mirror, campaign, id, manifest, force)):
        return False
    if run := _fetch(mirror, id, head, manifest):
        mirror.record(id, stamp(run, rows=False), head, manifest)
        mirror.say(f"{'pulled':<12}{run.spec().name}" + (f"  at step {manifest.step}" if manifest.step else ""))
    return run is not None


def _replaces(mirror: Uploader, campaign: RunIndex, id: str, theirs: Manifest, force: bool) -> bool:
    run, ledger = campaign.on_disk(id), mirror.ledger
    try:
        ours = outline(run, stored(run).history())
    except Damaged:
        return force
    if ours.continues(theirs):
        if ledger.sent(id) is None:  # It may have come from the other mirror, and `run --force` replaces it in both.
            ledger.record(id, stamp=None, step=theirs.step, manifest=theirs.hashed())
        return False
    if run.state == State.RUNNING:
        return False
    if not (force or theirs.continues(ours)):
        raise _Conflict(f"{ledger.name} has a conflicting version of {run.name}, {theirs.progress_text}")
    return True


def _fetch(mirror: Uploader, id: str, head: str, manifest: Manifest) -> RunFolder | None:
    """Returns None for a run of another function or command, so that a mirror never chooses what code runs here."""
    file, folder = mirror.file, mirror.folder
    files.make_folder(folder.path)
    files.sweep(folder.path, shared=True)
    with files.scratch_folder(folder.path) as scratch:
        prepared = RunFolder(scratch / "prepared")

        def take(name: str) -> None:
            shared, place = Path(folder.path, name), Path(prepared.path, name)
            is_here = is_frozen(name) and files.size_of(shared) and sha256(shared) == manifest.files[name]
            if is_here and frozen.link(shared, place):
                return
            found = mirror.remote.fetch(id, head, name, scratch / "downloads")
            if found is None or sha256(found) != manifest.files.get(name):
                raise Damaged(f"{name} {'does not match its checksum' if found else 'is missing'}")
            place.parent.mkdir(parents=True, exist_ok=True)
            os.replace(found, place)
            if is_frozen(name):
                frozen.link(place, shared)
            elif is_image_pack(name):
                unpack_images(place)
            elif is_source_pack(name):
                unpack_source(place, SourceStore(folder.path))

        take(prepared.spec_file.name)
        spec = prepared.spec()
        programs = [(stage.function, stage.command) for stage in stages_of(file, {})]
        programs.append((file.settings.train, file.settings.command))
        if spec.id != id or (spec.identity.function, spec.identity.command) not in programs:
            return None
        for name in sorted(manifest.files.keys() - {prepared.spec_file.name}):
            take(name)
        for path in (prepared.output, prepared.attempts_folder):
            path.mkdir(exist_ok=True)
        files.sync_tree(prepared.path)
        if old := folder.runs().get(id):
            folder.set_aside(old)
        os.rename(prepared.path, (run := folder.place(spec.name, id)).path)
    files.sync(folder.path)
    return run
