"""One attempt, in a process of its own: claim it, do the work, record the outcome."""
