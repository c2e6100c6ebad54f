"""The copy of a script's run in the object store that $PERDURE_STORE names."""

import contextlib
import dataclasses
import shlex

from perdure.campaign.mirrors import Mirrors, campaign_of_script, has_work_here
from perdure.errors import BadInput
from perdure.formatting import printable
from perdure.results.record import RunRecord
from perdure.scheduler.signals import DriverSignals
from perdure.script.identity import Script, shown
from perdure.worker.output import flush_open_files, note


class ScriptMirror:
    def __init__(self, script: Script, *, pull: bool) -> None:
        """It fetches this run alone, since scripts with other arguments may be starting beside it."""
        file = campaign_of_script(script.path)
        assert file is not None
        self._shown = shown(script.path)
        file = dataclasses.replace(file, shown=self._shown)
        self._mirrors = Mirrors(file, script.folder, lambda text: note(printable(f"perdure: {text}")))
        self._mirrors.open(pull=pull, only=script.id)

    def refuse_to_repeat(self, run: RunRecord) -> None:
        if self._mirrors.unreadable and not has_work_here(run):
            raise BadInput(
                "This run would start from step 0, but the object store could not be read and may have a checkpoint "
                "of it. Try again, or set PERDURE_PULL=0 to start without checking."
            )

    def begin(self) -> None:
        self._mirrors.begin()

    def finish(self) -> None:
        """As the process exits. Ctrl-C ends the wait, and changes nothing about how the script has ended."""
        flush_open_files()  # It may be killed while it waits.
        with self._mirrors, DriverSignals() as signals, contextlib.suppress(KeyboardInterrupt, SystemExit):
            self._mirrors.finish(signals, shlex.quote(self._shown))
