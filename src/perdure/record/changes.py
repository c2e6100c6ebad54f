"""How this machine, its packages and the data differ from those that trained a run."""

import platform
from collections.abc import Iterator
from pathlib import Path

from perdure.config.identity import Identity, content_digest
from perdure.formatting import counted, listing
from perdure.record.checkout import ScratchCheckout
from perdure.record.stored import Span
from perdure.script.inputs import changed_variables
from perdure.store.reads import CurrentSources, describe_source, read_campaigns
from perdure.worker.devices import device_type
from perdure.worker.provenance.hardware import describe_hardware, device_models
from perdure.worker.provenance.packages import changes_since
from perdure.worker.provenance.reads import data_fingerprint
from perdure.worker.torch_setup import describe_machine


def in_packages(span: Span, root: Path | None) -> Iterator[str]:
    made = span.provenance
    if made.python not in (None, platform.python_version()):
        yield f"Python was {made.python}, and is now {platform.python_version()}"
    for name, (then, now) in changes_since(made, str(root or made.root)).items():
        yield f"the package {name} was {then}, and is now {now}"


def in_hardware(span: Span, gpus: list[str]) -> Iterator[str]:
    """The host, the memory and the number of cores change no result."""
    then = span.provenance.hardware
    if span.provenance.python is None:
        device = device_models(gpus)
    else:
        device = describe_machine(device_type(gpus), 1, deterministic=False)["device"]
    now = describe_hardware(device)
    for name in ("processor", "device"):
        if then.get(name) != now[name]:
            yield f"the {name} was {then.get(name)}, and is now {now[name]}"


def in_inputs(identity: Identity, checkout: ScratchCheckout) -> tuple[list[str], list[str]]:
    """The names of the inputs that are missing, and a line for each that has changed."""
    paths = {name: checkout.root / Path(name).expanduser() for name in identity.inputs}
    missing = [name for name, path in paths.items() if not path.exists()]
    now = {name: content_digest(path) for name, path in paths.items() if name not in missing}
    trained_on = [identity.inputs, *(era["inputs"] for era in identity.lineage or [] if "inputs" in era)]
    changed = [name for name in now if any(digests.get(name, now[name]) != now[name] for digests in trained_on)]
    return missing, [f"the input {name} has changed" for name in changed]


def in_data(span: Span, checkout: ScratchCheckout) -> Iterator[str]:
    found = {name: checkout.find(name) for name in span.provenance.data}
    missing = [name for name, path in found.items() if path is None or not path.is_file()]
    then = {name: each for name, each in span.provenance.data.items() if each and name not in missing}
    changed = [name for name, path in found.items() if path and name in then and data_fingerprint(path) != then[name]]
    for names, what in ((missing, "missing"), (changed, "changed")):
        if names:
            yield f"{what} data that the run read ({counted(len(names), 'file')}): {listing(names, 5)}"


def in_what_else_it_read(span: Span, root: Path | None) -> Iterator[str]:
    sources = span.made.attempt.sources()
    for name in changed_variables(sources):
        yield f"the environment variable {name} has a different value"
    of_runs = {name: sources[name] for name in read_campaigns(sources)}
    for name in CurrentSources(root, {}).changes(of_runs):
        yield f"{describe_source(name)} has been trained again since"
