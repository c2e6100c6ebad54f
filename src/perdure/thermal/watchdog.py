"""Continues a guarded command once its guard has gone."""

import sys

from perdure import processes

if __name__ == "__main__":
    processes.block_leave_signals(True)
    sys.stdin.buffer.read()
    processes.signal_family(int(sys.argv[1]), processes.CONTINUE_SIGNAL)
