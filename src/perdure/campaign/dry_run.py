"""What `perdure run --dry-run` prints."""

import json

from perdure.config.values import KeyPath, Values, canonical, flatten, holds, lookup
from perdure.formatting import counted, table
from perdure.results.index import RunIndex
from perdure.results.record import RunRecord, is_complete, is_finished, stored
from perdure.store.records import State

#: A value is cut to this many characters.
MAX_SHOWN = 40


def dry_run_table(campaign: RunIndex, redo: list[RunRecord]) -> str:
    again = {run.id for run in redo}
    todo = [run for run in campaign if run.id in again or not is_finished(run)]

    def verb(run: RunRecord) -> str:
        if run.id in again:
            return "set aside and start from scratch"
        if run.waits_for:
            return f"wait for {run.waits_for}, then {'resume' if run.checkpoints else 'start'}"
        if stored(run).is_held or run.state in (State.RUNNING, State.QUEUED):
            return "leave paused" if stored(run).is_held else "wait for"
        return "start" if run.state == State.PENDING else "resume" if run.checkpoints else "start again"

    actions = [(verb(run), run) for run in todo]
    actions += [("set aside with its parent", run) for run in redo if run.id not in campaign.planned]
    varied = _varied(campaign)
    rows = [[action, run.name, run.id, *(_shown(run.config, key) for key in varied)] for action, run in actions]
    listed = table(["would", "run", "id", *map(".".join, varied)], rows) + "\n" if rows else ""
    stale = sum(run.stale for run in campaign if run.id not in again)
    unevaluated = sum(
        is_finished(run) and not is_complete(run, allow_missing=True) for run in campaign if run.id not in again
    )
    tail = "".join(f"; {count:,} {what}" for count, what in ((stale, "stale"), (unevaluated, "to evaluate")) if count)
    return f"{listed}{counted(len(todo), 'run')} to train, {len(campaign) - len(todo):,} finished{tail}."


def _varied(campaign: RunIndex) -> list[KeyPath]:
    """The config keys in which some runs differ, finished runs included."""
    configs = [dict(flatten(config)) for config in {canonical(run.config): run.config for run in campaign}.values()]
    keys = dict.fromkeys(key for config in configs for key in config)
    return [key for key in keys if len({canonical(config[key]) if key in config else "" for config in configs}) > 1]


def _shown(config: Values, key: KeyPath) -> str:
    if not holds(config, key):
        return "-"
    value = lookup(config, key)
    text = value if isinstance(value, str) and value else json.dumps(value, ensure_ascii=False)
    return text if len(text) <= MAX_SHOWN else f"{text[: MAX_SHOWN // 2 - 2]}...{text[1 - MAX_SHOWN // 2 :]}"
