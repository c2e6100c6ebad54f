"""What is allowed in a campaign file, but is unlikely to be meant."""

import contextlib
import re
from typing import TYPE_CHECKING

from perdure.config.file import CampaignFile
from perdure.config.grid import Variant
from perdure.config.settings import Resources, Settings
from perdure.config.values import Values, canonical
from perdure.errors import Damaged
from perdure.formatting import counted, suggest
from perdure.results.index import read_plan
from perdure.store.layout import CampaignFolder

if TYPE_CHECKING:
    from perdure.study.study import Study

NONE = "{ none = true } stands for None"
NONE_TABLE = re.compile(r"""\bnone["']?\s*=\s*true""")
_NEARLY_NONE = re.compile(r"""\{\s*(?:(?:None|NONE|null)\s*=\s*true|none\s*=\s*["']true["'])\s*\}""")


def former_tables(file: CampaignFile, folder: CampaignFolder, study: "Study") -> list[str]:
    """A note for each key that runs of version 0.1 were given as the table `{ none = true }`, and that is now None."""
    keys = set()
    for run in folder.runs().values() if NONE_TABLE.search(file.text) else ():
        with contextlib.suppress(Damaged):
            then = run.spec().identity.config
            keys |= {key for key, value in then.items() if '"none":true' in canonical(value)}
    return [
        f'{NONE}, but earlier runs got a table for it in "{key}". Those runs no longer count, and status --all still '
        'lists them. If you mean a table, rename its key "none"'
        for key in sorted(keys)
        if any("null" in canonical(variant.config.get(key, "")) for variant in study.whole().variants)
    ]


def former_trials(folder: CampaignFolder, study: "Study") -> list[str]:
    before = read_plan(folder) if study.searches else None
    trials = [variant for variant in before.variants if variant.trial and not variant.trial.confirms] if before else []
    begun = folder.runs() if trials else {}
    gone = sum(any(run.id in begun and run.id not in study.uses for run in variant.runs) for variant in trials)
    kept = "status --all still lists them, and they count again if you undo the edit"
    return [f"the search has changed, and no longer has {counted(gone, 'earlier trial')}. {kept}"] if gone else []


def small_spaces(study: "Study") -> list[str]:
    counts = {search.wanted for search in study.searches.values() if search.wanted != search.settings.trials}
    ranges = "A list is a list of choices, and a range is written { low = 1e-4, high = 0.1 }"
    return [
        f"the search space has only {counted(count, 'config')}, so the search cannot try more. {ranges}"
        for count in counts
    ]


def suspicious_keys(file: CampaignFile, variants: list[Variant], overrides: Values) -> list[str]:
    """Without a dataclass no key is wrong, but some are unlikely."""
    written = {key for variant in variants for key in (*variant.values, *(path[0] for path in variant.stage.space))}
    unset = {"seeds", "goal", "inputs", "require", "retries", "preload"} - file.settings.model_fields_set
    notes = [
        f'"{key}" is a config value here. If you mean the campaign\'s key, move it above the first [table]'
        for key in sorted(unset & written)
    ]
    if table := _NEARLY_NONE.search(file.text):
        notes.append(f"{table[0]} is a table here. Only {NONE}")
    return notes + [
        f'--set has "{key}", which the file does not. {place_in_the_file(key) or suggest(key, written)}'
        for key in overrides
        if key not in written
    ]


def place_in_the_file(key: str) -> str | None:
    """For a key of the campaign itself."""
    if key in Resources.model_fields:
        return f'To change the resources of a run, set "{key}" under [resources] in the campaign file.'
    flag = f", or choose some with --{key}" if key in ("seeds", "folds") else ""
    return f'Set "{key}" in the campaign file{flag}.' if key in Settings.model_fields else None
