"""Connecting to a Ray cluster, or starting one on this machine."""

import contextlib
import importlib.util
import logging
import os
import signal
import socket
import tempfile
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from perdure.errors import BadInput
from perdure.formatting import missing_extra
from perdure.processes import variables_set
from perdure.worker.devices import VARIABLES

CONNECT_SECONDS = 10
_QUIET = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_USAGE_STATS_REPORT_URL": "disabled://none"}


def inherited_variables() -> list[str]:
    """On a cluster that Perdure starts, attempts get the driver's whole environment, except that Ray picks the GPUs."""
    return [name for name in os.environ if not any(name in names for names in VARIABLES.values())]


def check_address(address: str | None) -> None:
    """Fail early on a bad address, where Ray itself would keep trying for minutes."""
    if importlib.util.find_spec("ray") is None:
        raise BadInput(missing_extra("--engine ray", "ray"))
    if address in (None, "auto"):
        return
    host, _, port = str(address).rpartition(":")
    if not host or "/" in host or not (port.isascii() and port.isdecimal() and int(port) < 65_536):
        raise BadInput(f'the Ray address "{address}" should be "auto", or the head\'s "host:port", as in "head:6379".')
    try:
        socket.create_connection((host.strip("[]"), int(port)), CONNECT_SECONDS).close()
    except (OSError, UnicodeError) as error:
        raise BadInput(f'no Ray cluster answers at "{address}": {getattr(error, "strerror", None) or error}.') from None


@contextlib.contextmanager
def connected(address: str | None) -> Iterator[None]:
    """A program that has connected to Ray by itself keeps its connection."""
    with contextlib.ExitStack() as stack:
        with variables_set(_QUIET | ({} if address else _private_cluster(stack))):
            import ray

            if not ray.is_initialized():
                stack.callback(ray.shutdown)
                _connect(address)
        yield


def _connect(address: str | None) -> None:
    import ray

    ours = signal.getsignal(signal.SIGTERM)
    try:
        local: dict[str, Any] = {} if address else {"include_dashboard": False, "object_store_memory": 100_000_000}
        ray.init(address or "local", log_to_driver=False, logging_level=logging.ERROR, **local)
    except (ConnectionError, RuntimeError, ValueError, ray.exceptions.RayError) as error:
        raise BadInput(f'Ray cannot be used at "{address or "this machine"}": {error}') from None
    finally:
        if threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, ours)  # Ray's handler would exit without letting the runs save.


def _private_cluster(stack: contextlib.ExitStack) -> dict[str, str]:
    """Variables for a cluster on loopback, behind a token. The YAML file stops Ray from probing for a cloud host."""
    home = stack.enter_context(tempfile.TemporaryDirectory(prefix="perdure-ray-"))
    Path(home, "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
    token = {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": os.urandom(32).hex()}
    user_packages = {"PYTHONUSERBASE": os.environ.get("PYTHONUSERBASE", os.path.expanduser("~/.local"))}
    return {"HOME": home, "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"} | token | user_packages
