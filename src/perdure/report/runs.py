"""One run as the page shows it."""

import re
from typing import Any

from perdure.config.steering import Steerable, allowed, steered
from perdure.config.values import Values, flatten, lookup
from perdure.formatting import duration, strict_json
from perdure.results.record import RunRecord, stored
from perdure.store import files
from perdure.store.clock import read_times
from perdure.store.history import History
from perdure.store.layout import RunFolder, log_files
from perdure.store.provenance import made_by
from perdure.store.reads import describe_source
from perdure.store.records import State

#: The most characters shown of a config value or a result.
MAX_TEXT = 200
MAX_ROWS = 200
LOG_BYTES = 1 << 16
MAX_TRACEBACK = 6000

_TRACEBACK = re.compile(r"Traceback \(most recent call last\):\n(?:[ \t].*\n)*.*")


def shown(value: object) -> str:
    """As text, since a browser would round a large integer."""
    text = str(value) if value is None or isinstance(value, str | float) else strict_json(value)
    return text if len(text) <= MAX_TEXT else f"{text[: MAX_TEXT - 1]}…"


def pairs(values: Values) -> list[list[str]]:
    return [[".".join(path), shown(value)] for path, value in flatten(values)][:MAX_ROWS]


def details(run: RunRecord, history: History | None) -> dict[str, Any]:
    return {
        "results": pairs({k: float(f"{v:.6g}") if isinstance(v, float) else v for k, v in (run.results or {}).items()}),
        "warnings": run.warnings,
        "config": pairs(run.config),
        "parent": run.parent,
        "marks": _marks(run, history) if history else [],
        "times": read_times(history) if history else [],
        "made": _made_with(history) if history else [],
        "traceback": traceback_of(run),
        "best": run.best,
        "evaluation": run.evaluation,
        "changes": [_change(change) for change in run.changes[-MAX_ROWS:]],
        "attempts": attempts(history)[-MAX_ROWS:] if history else [],
        "checkpoints": [
            [str(path.relative_to(history.run.path)), files.size_of(path)]
            for path in run.checkpoints[-MAX_ROWS:]
            if history
        ],
    }


def _marks(run: RunRecord, history: History) -> list[dict[str, Any]]:
    """The steps of its curves at which something happened to it."""
    spec = stored(run).spec
    forks = [era["until"] for era in spec.identity.lineage or []] if spec else []
    made = (
        each
        for each in run.changes
        if each["command"] in ("steer", "stop") and not (each["refused"] or each["waiting"])
    )
    marks = [("steered", change["step"], _change(change)["what"]) for change in made]
    marks += [("forked", step, "forked") for step in forks]
    marks += [("resumed", each.first, "resumed") for each in history.segments if each.first and each.first not in forks]
    return [{"kind": kind, "step": step, "what": what} for kind, step, what in marks[:MAX_ROWS]]


def _made_with(history: History) -> list[list[str]]:
    """The machine, the versions and each source's fingerprint. A value that changed lists all its versions."""
    found: dict[str, dict[str, None]] = {}
    for start in (segment.start for segment in history.segments):
        for name, value in (("host", start.owner.host), *start.environment.items()):
            found.setdefault(name, {})[value] = None
    for made in filter(None, (each.provenance for each in made_by(history))):
        changes = ", with changes" if made.dirty else ""
        commit = {"commit": made.commit[:12] + changes} if made.commit else {}
        for name, value in (commit | made.packages).items():
            if name not in history.starts[-1].environment:
                found.setdefault(name, {})[value] = None
    for sources in history.sources():
        for name, source in sources.items():
            found.setdefault(f"code: {source['path'] or describe_source(name)}", {})[source["fingerprint"][-8:]] = None
    return [[name, shown(", then ".join(values))] for name, values in found.items()][:MAX_ROWS]


def traceback_of(run: RunRecord) -> str | None:
    """The last traceback in the log of a failed run or evaluation. The rest of a log stays out of a report."""
    folder = stored(run).folder
    if folder is None or State.FAILED not in (run.state, (run.evaluation or {}).get("state")):
        return None
    newest = next(filter(files.size_of, reversed(log_files(folder).values())), None)
    text = _as_shown(files.tail(newest, LOG_BYTES).decode(errors="replace")) if newest else ""
    found = _TRACEBACK.findall(text)
    return found[-1][-MAX_TRACEBACK:] if found else None


def _change(change: dict[str, Any]) -> dict[str, Any]:
    what = ", ".join(f"{name} = {shown(value)}" for name, value in change["values"].items()) or change["command"]
    remark = f"refused: {change['refused']}" if change["refused"] else "waiting" if change["waiting"] else ""
    return {"what": what, "remark": remark} | {key: change[key] for key in ("step", "by", "time")}


def attempts(history: History) -> list[dict[str, Any]]:
    found = []
    for attempt, start in zip(history.attempts, history.starts, strict=True):
        outcome = attempt.outcome()
        report = outcome or attempt.heartbeat()
        ending = outcome and (f"{outcome.state} ({outcome.cause})" if outcome.cause else outcome.state)
        found.append(
            {
                "number": attempt.number,
                "host": start.owner.host,
                "began": round(start.time),
                "from": start.resumed,
                "to": report and report.step,
                "time": report and duration(report.seconds),
                "ending": ending,
            }
        )
    return found


def controls(run: RunRecord, steerable: Steerable) -> list[dict[str, str]]:
    """Each steerable field, with the value that it has last been given."""
    now = steered(run.config, [c["values"] for c in run.changes if not c["refused"] and c["by"] != "(inherited)"])
    return [
        {"name": name, "value": shown(lookup(now, tuple(name.split(".")))), "takes": allowed(schema)}
        for name, schema in steerable.items()
    ]


def log_tail(run: RunFolder) -> str:
    """The end of its output."""
    parts, room, logs = [], LOG_BYTES, log_files(run)
    for title, path in reversed(logs.items()):
        if room > 0 and (size := files.size_of(path)):
            text = files.tail(path, room).decode(errors="replace")
            cut = "[use perdure logs to see earlier output]\n" if size > room else ""
            parts.append((f"--- {title} ---\n" if len(logs) > 1 else "") + cut + text.removesuffix("\n"))
            room -= size
    return _as_shown("\n".join(reversed(parts)))


def _as_shown(output: str) -> str:
    """Without colours, and with only the last state of a line that a progress bar has redrawn."""
    lines = re.sub(r"\x1b\[[0-9;?]*[A-Za-z]", "", output).split("\n")
    return "\n".join(line.rstrip("\r").rpartition("\r")[2] for line in lines)
