"""`perdure push` and `perdure pull`. Each returns whether it succeeded completely."""

from collections.abc import Callable
from pathlib import Path

from perdure.campaign.mirrors import campaign_of_script, ledgers, refusal
from perdure.campaign.session import Session, folder_for, locate_file
from perdure.config.file import CampaignFile
from perdure.errors import BadInput, Damaged
from perdure.formatting import counted
from perdure.mirror.pull import pull_runs
from perdure.mirror.push import Uploader
from perdure.mirror.sync import MirrorSync, Unavailable, mirror_of
from perdure.results.index import locate, read_folder
from perdure.scheduler.progress import Progress
from perdure.script.identity import Script
from perdure.store.layout import CampaignFolder
from perdure.store.mirrors import HUB, REMOTES, STORE_VARIABLE, Ledger

#: Failures in a row after which `push` gives up.
TRIES = 4

_ADD_ONE = 'Add one under [mirror], such as hub = "user/repo" or store = "s3://bucket/prefix".'

Say = Callable[[str], None]


def _locate(path: Path, dir: Path | None) -> tuple[CampaignFile, CampaignFolder]:
    """`path` is a campaign file, a script, or the runs directory of either."""
    if path.is_dir() and (found := read_folder(locate(path)).file) is not None:
        path, dir = found, path
    if path.suffix != ".py" or not path.is_file():
        return locate_file(path, dir)
    if (file := campaign_of_script(path)) is None:
        raise BadInput(
            f"{path} is a script, so its mirror comes from an environment variable. Set "
            f"{STORE_VARIABLE}=s3://bucket/prefix."
        )
    return file, folder_for(file, dir)


def push(path: Path, dir: Path | None, say: Say, *, squash: bool, force: bool) -> bool:
    file, folder = _locate(path, dir)
    found = ledgers(file, folder)
    if squash and not file.settings.mirror.hub:
        raise file.error('--squash needs a mirror on the Hub. Add hub = "user/repo" under [mirror].')
    if not found or (force and not file.settings.mirror.holds_runs):
        raise file.error(
            f"there is no {'Hub or store mirror for --force' if found else 'mirror to push to'}. {_ADD_ONE}"
        )
    if not folder.runs():
        raise file.error(f"nothing has been run in {folder.path} yet.")
    done = []
    for ledger in found:
        try:
            done.append(_push(file, folder, ledger, say, squash=squash, force=force))
        except Unavailable as error:
            say(f"{ledger.title} cannot be reached: {error}")
            done.append(False)
    return all(done)


def _push(file: CampaignFile, folder: CampaignFolder, ledger: Ledger, say: Say, *, squash: bool, force: bool) -> bool:
    mirror, title = mirror_of(file, folder, ledger, say), ledger.title
    try:
        mirror.check()
    except BadInput as error:
        raise refusal(file, error) from None
    mirror.review(force=force)
    ledger.note(None)
    count = len(ledger.behind())
    MirrorSync(mirror, lambda error: say(f"{title}: {error}")).serve(lambda: True, TRIES)
    left = ledger.shortfall()
    say(left or f"{title} is up to date; {counted(count, 'run')} added.")
    if squash and ledger.kind == HUB and not left:
        from perdure.mirror.branches import Branches

        assert isinstance(mirror, Uploader)
        assert isinstance(mirror.remote, Branches)
        say(f"Squashed the history of {counted(mirror.remote.squash_all(), 'run')}.")
    return left is None


def pull(path: Path, dir: Path | None, say: Say, *, force: bool) -> bool:
    file, folder = _locate(path, dir)
    if not (found := [ledger for ledger in ledgers(file, folder) if ledger.kind in REMOTES]):
        raise file.error(f"there is no Hub or store mirror to pull from. {_ADD_ONE}")
    count, is_whole = 0, True
    for ledger in found:
        mirror = Uploader(file, folder, ledger)
        mirror.say = say
        try:
            fetched, conflicts = pull_runs(mirror, force=force)
        except (Unavailable, Damaged) as error:
            say(f"{ledger.title} cannot be read: {error}")
            is_whole = False
            continue
        count, is_whole = count + fetched, is_whole and not conflicts
        if fetched:
            ledger.note(None)
    if count or is_whole:
        say(f"Pulled {counted(count, 'run')} into {folder.path}.")
    if count:
        _plan(file, folder, say)
    return is_whole


def _plan(file: CampaignFile, folder: CampaignFolder, say: Say) -> None:
    if file.is_script:
        Script(file.path, [], folder).plan_stored_runs()
        return
    try:
        with Progress(bars=False) as progress, Session.open(file, folder, progress, trains=False) as session:
            session.save_plan()
    except BadInput as error:
        say(f"note: the campaign's plan cannot be made on this machine, so pass --all to see the pulled runs. {error}")
