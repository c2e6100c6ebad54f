"""Starts Perdure's processes as forks of an interpreter that has already imported torch, which saves seconds on each.

They are still real processes, children of whoever starts them, and signals and kills reach them as ever. A command
gets a new interpreter whenever that could make a difference: see `is_warm_enough`. Run as a program, this file is the
template process, which only imports and forks.
"""

import atexit
import concurrent.futures.thread
import ctypes
import fcntl
import functools
import gc
import importlib
import importlib.util
import io
import json
import os
import runpy
import signal
import socket
import subprocess
import sys
import threading
import time
import traceback
import types
import warnings
import weakref
from multiprocessing.connection import Connection, Pipe
from multiprocessing.reduction import recv_handle, send_handle
from pathlib import Path

from perdure import opened
from perdure.engines.launch import worker_environment

RealPopen = subprocess.Popen

#: Set this to give a command, and all that it starts, new interpreters.
COLD = "TEST_COLD_START"
#: Set this to have `python script.py` started as a fork too.
SCRIPTS = "TEST_WARM_SCRIPTS"
WORKERS = ("perdure.engines.server", "perdure.worker", "perdure.worker.resolve")
PRELOADED = [
    *("torch._dynamo", "torch.distributed.fsdp", "torch.distributed.tensor.parallel"),
    *("torch.optim", "jsonschema", "psutil", "scipy.stats", "sklearn.datasets"),
    *(f"perdure.cli.{name}" for name in ("app", "clean", "control", "evaluate", "inspect", "report", "train")),
    *(f"perdure.campaign.{name}" for name in ("evaluate", "fork", "run", "verify")),
    *(f"perdure.worker.{name}" for name in ("evaluate", "resolve", "shared_work", "train")),
    *("perdure.external.evaluate", "perdure.report.paper", "perdure.report.views"),
    *("perdure.script.api", "perdure.training.data"),
]
#: The environments for Ultralytics and for GPUs may lack these.
PRELOADED_IF_INSTALLED = ["optuna", "typer._adapters"]
TEMPLATE_ENVIRONMENT = worker_environment(1)

#: Whether this process is the template or a fork of it. It then forks itself, and needs to ask no one.
is_warm = False
_lock = threading.Lock()
#: A fork never closes its parent's streams, since a thread that it lacks may hold their locks.
_replaced = []


def read_at_start(environment):
    """The variables that Python or a library reads once, so that a fork could not follow a change to them."""
    found = {name: value for name, value in environment.items() if name.startswith("PYTHON") or "NUM_THREADS" in name}
    files = [file for folder in added_folders(environment) for file in Path(folder).glob("*")]
    if not any(file.name == "sitecustomize.py" or (file / "__init__.py").exists() for file in files):
        found.pop("PYTHONPATH", None)  # A fork can import plain modules from there too.
    return found


def added_folders(environment):
    had = TEMPLATE_ENVIRONMENT.get("PYTHONPATH", "").split(os.pathsep)
    return [folder for folder in environment.get("PYTHONPATH", "").split(os.pathsep) if folder and folder not in had]


def is_warm_enough(module, environment):
    if COLD in environment or environment.get("PERDURE_FORK") == "0":
        return False
    wanted, had = read_at_start(environment), read_at_start(TEMPLATE_ENVIRONMENT)
    if module in WORKERS:
        return wanted == had
    return module in ("perdure", "perdure.mirror", "perdure.worker.rank") and wanted.items() <= had.items()


class Popen(RealPopen):
    def __init__(self, args, *rest, **options):
        self.new_session = options.get("start_new_session", False)
        super().__init__(args, *rest, **options)

    def _execute_child(self, args, *rest):
        (pass_fds, cwd, env), pipes = rest[3:6], rest[9:15]
        words = [] if isinstance(args, str) else list(map(os.fspath, args))
        flags = words[1 : words.index("-m")] if "-m" in words else None
        environment = dict(os.environ if env is None else env)
        is_module = words[:1] == [sys.executable] and flags in ([], ["-P"])
        is_script = words[:1] == [sys.executable] and "".join(words[1:2]).endswith(".py")
        if is_script and SCRIPTS in environment and COLD not in environment:
            argv = words[1:]
        elif is_module and is_warm_enough(words[len(flags) + 2], environment):
            argv = words[len(flags) + 2 :]
        else:
            return super()._execute_child(args, *rest)
        streams = {number: number if given == -1 else given for number, given in enumerate(pipes[0:1] + pipes[3::2])}
        descriptors = streams | {number: number for number in pass_fds}
        command = {"argv": argv, "safe_path": bool(flags), "new_session": self.new_session}
        command |= {"cwd": os.path.abspath(cwd or "."), "environment": environment}
        self.pid = fork(command, descriptors) if is_warm else ask_template(command, descriptors)
        self._child_created = True
        return self._close_pipe_fds(*pipes)


@functools.cache
def template():
    ours, theirs = Pipe()
    with theirs:
        command = [sys.executable, "-P", __file__, str(theirs.fileno())]
        streams = {"stdin": subprocess.DEVNULL, "stdout": subprocess.DEVNULL}
        process = RealPopen(command, pass_fds=[theirs.fileno()], env=TEMPLATE_ENVIRONMENT, cwd="/", **streams)
    atexit.register(lambda: (ours.close(), process.wait()))
    return ours, process


def ask_template(command, descriptors):
    """The template forks twice. While this process is a subreaper, the orphan becomes its own child."""
    set_child_subreaper, prctl = 36, ctypes.CDLL(None).prctl
    with _lock:
        connection, process = template()
        prctl(set_child_subreaper, 1, 0, 0, 0)
        try:
            connection.send_bytes(json.dumps([command, list(descriptors)]).encode())
            for descriptor in descriptors.values():
                send_handle(connection, descriptor, process.pid)
            return int(connection.recv_bytes())
        finally:
            prctl(set_child_subreaper, 0, 0, 0, 0)


def fork(command, descriptors):
    """Like Popen, it returns once the child is in its session and holds no descriptor but its own."""
    sys.stdout.flush()
    ready, held = os.pipe()
    if pid := os.fork():
        os.close(held)
        os.read(ready, 1)
        os.close(ready)
        return pid
    status = 1
    try:
        as_if_new(descriptors, **{name: command[name] for name in ("cwd", "environment", "new_session")})
        is_script = command["argv"][0].endswith(".py")
        status = run_script(command["argv"]) if is_script else run_module(command["argv"], command["safe_path"])
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(status)


def as_if_new(descriptors, cwd, environment, new_session):
    """What exec would do."""
    gc.freeze()  # An inherited object that was collected would close a descriptor that is now another's.
    for finalizer in list(weakref.finalize._registry):
        finalizer.atexit = False  # It would delete the parent's temporary files.
    concurrent.futures.thread._threads_queues.clear()  # The exit would join the parent's threads, or itself.
    if new_session:
        os.setsid()
    signal.set_wakeup_fd(-1)
    for number in signal.valid_signals():
        if callable(signal.getsignal(number)):
            signal.signal(number, signal.default_int_handler if number == signal.SIGINT else signal.SIG_DFL)
    copies = {
        target: fcntl.fcntl(source, fcntl.F_DUPFD, max(descriptors) + 1) for target, source in descriptors.items()
    }
    for target, copy in copies.items():
        os.dup2(copy, target)
    kept = sorted(descriptors)
    for below, above in zip(kept, [*kept[1:], 2**31 - 1], strict=True):
        os.closerange(below + 1, above)
    for number, name in enumerate(("stdin", "stdout", "stderr")):
        # Buffered as a new interpreter's would be, and without what the old ones knew of their files.
        lines = name == "stderr" or "PYTHONUNBUFFERED" in environment or os.isatty(number)
        errors = "backslashreplace" if name == "stderr" else "strict"
        stream = open(number, "w" if number else "r", 1 if lines else -1, errors=errors, closefd=False)  # noqa: SIM115
        _replaced.append(getattr(sys, name))
        setattr(sys, name, stream)
        setattr(sys, f"__{name}__", stream)
    os.chdir(cwd)
    os.environ.clear()
    os.environ.update(environment)
    for folder in added_folders(environment):
        for file in Path(folder).glob("*.py"):
            sys.modules.pop(file.stem, None)


def run_module(argv, safe_path):
    from perdure.worker.main import shut_down

    sys.orig_argv = [sys.executable, *argv]
    sys.argv, sys.path[:] = argv, [*([] if safe_path else [os.getcwd()]), *added_folders(os.environ), *PATH]
    importlib.invalidate_caches()
    warnings.filterwarnings("ignore", ".* found in sys.modules after import", RuntimeWarning, "runpy")
    try:
        runpy.run_module(argv[0], run_name="__main__", alter_sys=True)
    except SystemExit as ending:
        if not isinstance(ending.code, int | None):
            raise
        return ending.code or 0
    finally:
        shut_down()
    return 0


def run_script(argv):
    """With the steps of Python's own exit that a script can observe."""
    from perdure.worker.main import shut_down

    sys.argv, sys.orig_argv, path = argv, [sys.executable, *argv], os.path.abspath(argv[0])
    sys.path[:] = [os.path.dirname(path), *added_folders(os.environ), *PATH]
    importlib.invalidate_caches()
    atexit._clear()
    opened.read.clear(), opened.written.clear()
    opened.began, opened.first_folder = time.time(), os.getcwd()
    sys.modules["__main__"] = main = types.ModuleType("__main__")
    main.__file__, status = path, 0
    try:
        exec(compile(Path(path).read_bytes(), path, "exec"), vars(main))
    except SystemExit as ending:
        status = ending.code if isinstance(ending.code, int) else int(ending.code is not None)
    except BaseException as error:
        sys.last_value, status = error, 1
        sys.excepthook(type(error), error, error.__traceback__)
    shut_down()
    for value in vars(main).values():
        if isinstance(value, io.TextIOWrapper):
            value.close()
    vars(sys).pop("_perdure_status", None)
    return status


def serve(connection):
    while True:
        try:
            command, targets = json.loads(connection.recv_bytes())
        except EOFError:
            return
        descriptors = {target: recv_handle(connection) for target in targets}
        answer, told = socket.socketpair()
        if (between := os.fork()) == 0:
            told.send(str(fork(command, descriptors)).encode())
            os._exit(0)
        os.waitpid(between, 0)
        for descriptor in descriptors.values():
            os.close(descriptor)
        with answer, told:
            connection.send_bytes(answer.recv(100))


if __name__ == "__main__":
    gc.disable()
    for name in [*PRELOADED, *filter(importlib.util.find_spec, PRELOADED_IF_INSTALLED)]:
        importlib.import_module(name)
    sys.modules["perdure.worker.shared_work"].after_preloading()
    gc.freeze()
    runpy.run_path(Path(__file__).with_name("huge_pages.py"))
    gc.enable()
    PATH, is_warm, subprocess.Popen = sys.path.copy(), True, Popen
    serve(Connection(int(sys.argv[1])))
    os._exit(0)
