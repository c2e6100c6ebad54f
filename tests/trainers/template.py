"""Runs scripts as forks of one interpreter that has imported the trainers, which takes longer than any of them.

It reads a request from each line of its input, and answers with the script's exit status.
"""

import atexit
import gc
import importlib
import json
import os
import runpy
import sys
import time
from pathlib import Path

PRELOADED = [
    *("lightning", "pytorch_lightning", "torchmetrics.classification", "datasets", "peft", "transformers.trainer"),
    *("transformers.trainer_seq2seq", "transformers.models.gpt2.modeling_gpt2", "transformers.models.t5.modeling_t5"),
    *("torch._dynamo", "perdure.trainers.api", "perdure.trainers.lightning", "perdure.trainers.transformers"),
]


def run(folder, script, environment):
    os.setsid()
    os.chdir(folder)
    output = os.open("output.txt", os.O_WRONLY | os.O_CREAT | os.O_TRUNC)
    for target, source in enumerate([os.open(os.devnull, os.O_RDONLY), output, output]):
        os.dup2(source, target)
    os.environ.update(environment)
    sys.argv, sys.orig_argv, sys.path[0] = [script], [sys.executable, script], folder
    atexit._clear()
    opened = sys.modules["perdure.opened"]
    opened.read.clear()
    opened.began = time.time()
    status = 0
    try:
        runpy.run_path(script, run_name="__main__")
    except BaseException as error:
        status, sys.last_value = 1, error
        sys.excepthook(*sys.exc_info())
    atexit._run_exitfuncs()
    sys.stdout.flush()
    vars(sys).pop("_perdure_status", None)  # As when Python clears its modules.
    os._exit(status)


if __name__ == "__main__":
    gc.disable()
    for name in PRELOADED:
        importlib.import_module(name)
    importlib.import_module("perdure.worker.shared_work").after_preloading()
    gc.freeze()
    runpy.run_path(Path(__file__).parents[1] / "huge_pages.py")
    gc.enable()
    for line in sys.stdin:
        if (pid := os.fork()) == 0:
            run(*json.loads(line))
        print(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]), flush=True)
    os._exit(0)
