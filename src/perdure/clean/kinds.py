"""The kinds of file that can be deleted, and the consequence of deleting each."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Kind:
    #: Also its flag.
    name: str
    what: str
    afterwards: str
    #: Whether results and final weights are deleted too. Such a kind is deleted only if its flag is given.
    is_whole_runs: bool = False


_GONE = "Their results, logged metrics and weights are lost permanently."

CHECKPOINTS = Kind(
    "checkpoints",
    "earlier checkpoints of finished runs",
    "Forking those runs at an earlier step, or using --fill-missing, will train them again from step 0.",
)
WINDOWS = Kind(
    "windows",
    "final-window snapshots that have been evaluated",
    "The scores are kept. A new evaluator or eval --force will need --fill-missing, which trains the runs again.",
)
LEFTOVERS = Kind(
    "leftovers", "caches, and half-written files left by killed processes", "The next report will take longer to make."
)
SET_ASIDE = Kind("set-aside", "runs and evaluations that were set aside", _GONE, is_whole_runs=True)
OUTSIDE = Kind("outside", "runs made with --set, and runs that are no longer in the plan", _GONE, is_whole_runs=True)
FORKS = Kind("forks", "runs made with perdure fork", _GONE, is_whole_runs=True)

KINDS = (CHECKPOINTS, WINDOWS, LEFTOVERS, SET_ASIDE, OUTSIDE, FORKS)
