"""A run's model card. All of the user's text is in code blocks, where it stays text."""

import json
import textwrap

from perdure.config.values import strict_json
from perdure.mirror.manifest import RUN, Manifest
from perdure.results.record import RunRecord


def model_card(run: RunRecord, manifest: Manifest) -> bytes:
    about = {"name": run.name, "experiment": run.experiment, "seed": run.seed, "fold": run.fold, "state": run.state}
    about |= {"step": manifest.step, "steps": run.steps, "digest": run.digest, "best": run.best}
    changes = [{key: change[key] for key in ("step", "values")} for change in run.changes if change["values"]]
    sections = {
        "Run": about,
        "Config": run.config,
        "Changes while it trained": changes,
        "Results": run.results,
        "Final window": run.evaluation and run.evaluation["metrics"],
    }
    lines = ["---", "tags:", "- perdure", "- pytorch", "---", "", f"# Run {run.id}", ""]
    lines += ["Trained with Perdure. `perdure pull` restores it, and `perdure export` then writes its weights."]
    if manifest.checkpoints:
        lines += [f"They are the tensors under `model/` in `{RUN}/{manifest.checkpoints[-1].files[0]}`."]
    for title, values in sections.items():
        if values:
            lines += [
                "",
                f"## {title}",
                "",
                textwrap.indent(json.dumps(json.loads(strict_json(values)), indent=2), "    "),
            ]
    return "\n".join([*lines, ""]).encode()
