"""`perdure source`: the code, the campaign file and the requirements that trained a run, written to a folder."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path

from perdure.config.fingerprints import EDITED
from perdure.errors import BadInput, Damaged
from perdure.formatting import counted, listing
from perdure.record.stored import Span, spans_of, write_source
from perdure.results.record import RunRecord, stored
from perdure.store.provenance import Provenance, read_provenance

REQUIREMENTS = "requirements.txt"


def write_out(run: RunRecord, target: Path, step: int | None) -> list[str]:
    """Writes the files that trained `step`, by default the last step. Returns the lines to print."""
    spans = spans_of(run)
    if step is not None and not 1 <= step <= run.step:
        raise BadInput(f"--step is {step}, but {run.name} has only trained steps 1 to {run.step}.")
    span = next(each for each in spans if each is spans[-1] or (step is not None and step <= each.made.last))
    if target.exists() and (not target.is_dir() or any(target.iterdir())):
        raise BadInput(f"{target} already exists. Pass -o with a new or empty folder.")
    contents = _of_evaluators(run, span) | span.contents()
    places = {name: span.original(name) for name in contents}
    top = Path(os.path.commonpath([span.original("."), *(path.parent for path in places.values())]))
    root = span.original(".").relative_to(top)
    for name, content in contents.items():
        write_source(target / places[name].relative_to(top), content)
    write_source(target / REQUIREMENTS, _requirements(span.provenance).encode())
    wrote = f"Wrote {counted(len(contents), 'file')} and {REQUIREMENTS} to {target}."
    return [wrote, *_about(span, root), *_other_code(span, spans), *(f"{gap}." for gap in gaps(span))]


def _of_evaluators(run: RunRecord, span: Span) -> dict[str, bytes]:
    """The evaluators' source files. The campaign file refers to them, and cannot run without them."""
    found: dict[str, bytes] = {}
    for attempt in (attempt for each in stored(run).history().run.evaluations() for attempt in each.attempts()):
        if (made := read_provenance(attempt)) is not None:
            with contextlib.suppress(Damaged):
                found |= Span(span.made, made, span.store).contents()
    return found


def _requirements(made: Provenance) -> str:
    if not made.packages:
        return "# The command does not use perdure.loop or perdure.fit, so its packages are not known.\n"
    lines = [f"# The packages that the run imported, on Python {made.python}."]
    for name, version in made.packages.items():
        number, _, remark = version.partition(" ")
        lines.append(f"{name}=={number}  # {remark.strip('()')}" if remark else f"{name}=={number}")
    return "".join(" ".join(line.splitlines()) + "\n" for line in lines)


def _about(span: Span, root: Path) -> Iterator[str]:
    made = span.provenance
    yield f"The run was trained from {span.commit_text()}."
    if root.parts:
        yield f"The run also used code from outside the project, so the project itself is in the subfolder {root}."
    if made.data:
        yield f"Data is not stored. The run read {listing(made.data, 5)}."


def _other_code(span: Span, spans: list[Span]) -> Iterator[str]:
    mine, told = span.provenance.files, []
    for other in spans:
        changed = {name: digest for name, digest in other.provenance.files.items() if mine.get(name, digest) != digest}
        if changed and changed not in told:
            told.append(changed)
            first = other.made.first + 1
            yield (
                f"Step {first} was trained with another version of {listing(changed, 5)}. Pass --step {first} to get "
                "it."
            )


def gaps(span: Span) -> Iterator[str]:
    """The ways in which the stored source may differ from the code that ran."""
    for name, why in list(span.provenance.left_out.items())[:10]:
        yield f"{name} has no stored copy, since {why}"
    for name, source in span.made.attempt.sources().items():
        if source["fingerprint"] == EDITED and source["path"] in span.provenance.files:
            yield f"{name} was edited while the run was using it, so the copy may not be the version that ran"
