"""The files that a run opens. A script may read some before it first calls Perdure, so this begins at the import."""

import contextlib
import functools
import glob
import os
import re
import sys
import time
from typing import Any, NamedTuple

#: Only this many are noted, each for reading and for writing. A dataset may have millions.
MAX_FILES = 200

#: Code, which has fingerprints of its own, and what libraries keep in hidden or temporary folders.
_OF_LIBRARIES = re.compile(
    r"\.(py|pyc|so|lock)$|/(site|dist)-packages/|\.(dist|egg)-info/|/\.(cache|config|local)/|/torchinductor"
    r"|/wandb/|^/tmp/tmp[^/]*$|^/dev/shm/(torch_|pym-|psm_|sem\.|nccl-|__KMP_|joblib_)"
)
#: The system's files. Users keep theirs elsewhere under /usr, as in /usr/src/app, and mount drives under /run.
_OF_THE_SYSTEM = re.compile(
    r"/(etc|proc|sys)/|/dev/(?!shm/)|/run/(?!(media|mnt|desktop|user/\d+/(doc|gvfs))/)"
    r"|/usr/(local/)?(s?bin|etc|include|lib(32|64|exec)?)/|/usr/share/"
    r"|/usr/local/(cuda[^/]*|nvidia|share/(ca-certificates|fonts))/"
)
_WRITING = os.O_WRONLY | os.O_RDWR


class Opening(NamedTuple):
    at: float
    #: When the file had last been changed, and its size. Both are 0 if it was not there.
    changed: float
    size: int
    empties: bool


#: The first opening of each file, by its absolute path.
Openings = dict[str, Opening]

#: A script's.
read: Openings = {}
written: Openings = {}
#: Python's own files. Libraries read the interpreter to learn which C library it uses.
_folders = [sys.executable, *(os.path.join(each, "lib", "") for each in (sys.prefix, sys.base_prefix))]
#: A file that was changed later than this may have been written by the script.
began = time.time()
#: Where the script was started, unless it changed folder before it imported Perdure.
first_folder = os.sep
with contextlib.suppress(OSError):  # It may have been deleted.
    first_folder = os.getcwd()


@functools.cache
def watch() -> None:
    sys.addaudithook(_hear)


def _script() -> str:
    return getattr(sys.modules.get("__main__"), "__file__", None) or ""


def watch_if_in_a_script() -> None:
    main = _script()
    if main.endswith(".py") and "-packages" not in main and not main.startswith(os.path.dirname(__file__)):
        watch()


def pass_over(folder: "os.PathLike[str]") -> None:
    watch()
    _folders.append(os.path.join(os.path.abspath(folder), ""))


def is_passed_over(path: str) -> bool:
    if path.startswith(tuple(_folders)) or _OF_LIBRARIES.search(path):
        return True
    # A project may have been put in one of the system's folders, such as /usr/share/app.
    home = os.path.join(os.path.dirname(_script()), "")
    return bool(_OF_THE_SYSTEM.match(path)) and not (_OF_THE_SYSTEM.match(home) and path.startswith(home))


def _hear(event: str, arguments: tuple[Any, ...]) -> None:
    if event == "open":
        note(arguments, read, written)


def note(arguments: tuple[Any, ...], read: Openings, written: Openings, own: tuple[str, ...] = ()) -> None:
    """`arguments` are those of Python's audit event "open". Paths that begin with one of `own` are left out."""
    noted = written if arguments[2] & _WRITING else read
    if type(arguments[0]) is int or len(noted) >= MAX_FILES:
        return
    try:
        if (path := os.fsdecode(arguments[0])).startswith(own) and os.pardir not in path:
            return
        path = os.path.abspath(path)
        if path not in noted and not path.startswith(own) and not is_passed_over(path):
            changed, size = (os.path.getmtime(path), os.path.getsize(path)) if os.path.isfile(path) else (0, 0)
            if changed or noted is written:
                noted[path] = Opening(time.time(), changed, size, bool(arguments[2] & os.O_TRUNC))
            if noted is read and path.endswith("config.json"):
                # A pretrained model's weights lie beside it, and are opened by compiled code.
                for weights in glob.glob(os.path.join(glob.escape(os.path.dirname(path)), "*.safetensors")):
                    note((weights, *arguments[1:]), read, written, own)
    except (OSError, TypeError, ValueError):
        pass  # It would be raised in the code that is opening the file.
