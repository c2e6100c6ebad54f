"""Checkpoints named by a pattern, such as runs/*/models/actor_ep{step}.pt."""

import glob
import itertools
import os
import re
from collections import defaultdict
from pathlib import Path

from perdure import disk
from perdure.config.window import check_size, window_steps
from perdure.errors import BadInput
from perdure.external.jobs import MAX_JOBS, ExternalJob, Found

STEP = re.compile(r"\{step(?::0?\d*d)?\}")
MAX_FILES = 2_000_000


def find_by_pattern(pattern: str, fraction: float, every: int | None, steps: int | None) -> Found:
    """Files that differ only in their step are one run. Without `every`, those in the window are what was planned."""
    pattern = os.path.normpath(os.path.expanduser(pattern))
    runs: dict[str, dict[int, Path]] = defaultdict(dict)
    matcher = _matcher(pattern)
    for count, name in enumerate(glob.iglob(STEP.sub("[0-9]*", pattern), recursive=True)):
        if count >= MAX_FILES or len(runs) > MAX_JOBS:
            raise BadInput(f"{pattern} matches over {MAX_FILES:,} files or {MAX_JOBS:,} runs, which are the limits.")
        if (match := matcher.fullmatch(name)) and disk.exists(name):  # Not a link to nothing.
            wild = [part.strip("/") for group, part in match.groupdict().items() if group != "step" and part]
            files, step = runs["/".join(wild) or _fixed_name(pattern)], int(match["step"])
            if step in files:
                raise BadInput(f"{name} and {files[step]} both seem to be step {step} of one run. Narrow the pattern.")
            files[step] = Path(name).absolute()
    if not runs:
        raise BadInput(f"{pattern} matches no checkpoint.{_nearest(pattern)}")
    jobs = []
    for name, files in sorted(runs.items()):
        window = window_steps(steps or max(files), fraction, every or 1) or range(1)
        planned = list(check_size(window)) if every else sorted({window[-1], *(s for s in files if s in window)})
        jobs.append(ExternalJob(name, planned, {step: files[step] for step in planned if step in files}))
    return Found(jobs)


def _matcher(pattern: str) -> re.Pattern[str]:
    """The same pattern, with a group for the step and one for each wildcard."""
    parts, numbers, seen = [], itertools.count(), False
    for token in re.findall(rf"{STEP.pattern}|\*\*/|\*+|\?|\[[^\]/]+\]|.", pattern, re.DOTALL):
        if STEP.fullmatch(token):
            parts.append("(?P=step)" if seen else "(?P<step>[0-9]{1,18})")
            seen = True
        elif token == "?" or token.startswith("*") or len(token) > 1:
            wild = "(?:.*/)?" if token == "**/" else "[^/]*?" if token.startswith("*") else "[^/]"
            parts.append(f"(?P<wild{next(numbers)}>{wild})")
        else:
            parts.append(re.escape(token))
    return re.compile("".join(parts), re.DOTALL)


def _fixed_name(pattern: str) -> str:
    folder = os.path.dirname(STEP.split(pattern)[0])
    return folder if folder and not os.path.isabs(folder) else Path(folder).absolute().name or "run"


def _nearest(pattern: str) -> str:
    """A hint that shows the deepest folder of the pattern that exists."""
    for folder in Path(STEP.sub("*", pattern)).parents:
        if found := next(glob.iglob(f"{folder}{os.sep}", recursive=True), None):
            example = next(glob.iglob(os.path.join(glob.escape(found), "*")), None)
            return f" {found} exists" + (
                f", and contains {os.path.basename(example)}." if example else ", but is empty."
            )
    return ""
