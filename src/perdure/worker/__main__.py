"""A worker in a fresh interpreter. Its job is one line of standard input, and its reply goes to standard output."""

import json
import os
import sys

from perdure import processes

if __name__ == "__main__":
    processes.block_shutdown_signals(True)
    from perdure.worker.jobs import parse_job
    from perdure.worker.main import serve_and_exit

    job = parse_job(json.loads(sys.stdin.buffer.readline()))
    lifeline, reply_to = os.dup(0), os.dup(1)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    serve_and_exit(job, lifeline, reply_to)
