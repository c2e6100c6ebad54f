"""A mirror's process. The driver sends it the campaign file on stdin, and later a line that asks it to finish."""

import json
import os
import sys
import threading
from pathlib import Path

from perdure import processes
from perdure.campaign.mirrors import ledgers
from perdure.config.file import parse_campaign
from perdure.errors import BadInput, Damaged
from perdure.mirror.pull import pull_runs
from perdure.mirror.push import Uploader
from perdure.mirror.sync import Destination, MirrorSync, Unavailable, Unwritable, mirror_of
from perdure.store.layout import CampaignFolder
from perdure.store.mirrors import REMOTES, STORE


def main(verb: str, kind: str, path: str, only: str | None = None) -> int:
    requests, answers, finishing = os.fdopen(os.dup(0)), os.fdopen(os.dup(1), "w"), threading.Event()
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    name, text = json.loads(requests.readline())
    file, folder = parse_campaign(Path(name), text.encode()), CampaignFolder(Path(path))

    def listen() -> None:
        while requests.readline():
            finishing.set()
        processes.kill_group(os.getpid())

    def answer(text: str, kind: str = "note") -> None:
        print(json.dumps([kind, text]), file=answers, flush=True)

    threading.Thread(target=listen, daemon=True).start()
    mirror = mirror_of(file, folder, next(ledger for ledger in ledgers(file, folder) if ledger.kind == kind), answer)
    if verb == "serve":
        MirrorSync(mirror).serve(finishing.is_set)
        return 0
    try:
        _open(mirror, pull=verb == "pull", only=only)
    except BadInput as error:
        # A store's keys may expire in mid-campaign, and that need not stop the runs that are here.
        if kind == STORE and (verb != "pull" or folder.runs()):
            answer(f"warning: {mirror.ledger.title} cannot be read: {error}")
            return 1
        answer(str(error), "refused")
    except (Unavailable, Damaged, OSError) as error:
        answer(f"warning: {mirror.ledger.title} cannot be read: {error}")
        return 1
    return 0


def _open(mirror: Destination, *, pull: bool, only: str | None) -> None:
    try:
        mirror.check()
    except Unwritable as error:
        mirror.say(f"warning: {mirror.ledger.title} cannot be written to, so no runs will be uploaded: {error}")
    if pull and mirror.ledger.kind in REMOTES:
        assert isinstance(mirror, Uploader)
        pull_runs(mirror, only=only)
    mirror.review(force=False)


if __name__ == "__main__":
    processes.lower_priority()
    sys.exit(main(*sys.argv[1:]))
