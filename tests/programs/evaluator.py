"""An evaluator command. A checkpoint holds its score as text, or a word that makes something go wrong."""

import argparse
import json
import os
import sys
import time
from pathlib import Path

import yaml

parser = argparse.ArgumentParser()
for flag in ("config_file", "models_file", "output_root", "progress_file"):
    parser.add_argument(f"--{flag}", type=Path, required=True)
parser.add_argument("--style", default="at-end", choices=["at-end", "as-it-goes", "nameless", "silent", "sulky"])
arguments = parser.parse_args()
config, listed = (yaml.safe_load(path.read_text()) for path in (arguments.config_file, arguments.models_file))
with open("calls.jsonl", "a") as calls:
    calls.write(json.dumps({"pid": os.getpid(), "config": config, **listed}) + "\n")

summary, records = arguments.output_root / listed["name"] / "summary.json", []
summary.parent.mkdir()
for model in listed["models"]:
    content = Path(model["checkpoint"]).read_text()
    arguments.progress_file.write_text(json.dumps({"completed_episodes": 3}))
    if content == "crash":
        sys.exit("the simulator fell over")
    if content == "gate":
        Path("at-gate").write_text(str(os.getpid()))
        while not Path("pass-gate").exists():
            time.sleep(0.01)
    if content != "skip":
        name = {} if arguments.style == "nameless" else {"name": model["name"]}
        records.append(
            name
            | {"success": None if content == "null" else 0 if content == "gate" else float(content), "map": "north"}
        )
    if arguments.style == "as-it-goes":
        summary.write_text(json.dumps({"models": records}))
if arguments.style != "silent":
    summary.write_text(json.dumps({"models": records}))
sys.exit(arguments.style == "sulky")
