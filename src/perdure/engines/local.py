"""The local engine: forked workers where that is safe, and fresh interpreters elsewhere."""

import os
from collections.abc import Callable

from perdure import processes
from perdure.engines.engine import Engine
from perdure.engines.forkserver import ForkedEngine, ServerSetup
from perdure.engines.fresh import FreshEngine


def local_engine(setup: ServerSetup, threads: int, say: Callable[[str], None], check: Callable[[], None]) -> Engine:
    """`check` is called while the server starts, and may raise to give up."""
    if not processes.LINUX or os.environ.get("PERDURE_FORK") == "0":
        return FreshEngine(threads)
    engine = ForkedEngine(setup, threads)
    try:
        while engine.alive and not engine.ready:
            engine.wait(0.1)
            check()
    except BaseException:
        engine.close()
        raise
    if engine.ready and engine.unsafe is None:
        return engine
    engine.close()
    say(f"note: {engine.unsafe or 'the fork server died'}, so each run starts a fresh interpreter, which is slower")
    return FreshEngine(threads)
