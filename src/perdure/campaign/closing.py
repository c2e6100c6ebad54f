"""What a command says at its end: the table, and what is left to do."""

import shlex

from perdure.campaign.accounts import episodes_line
from perdure.campaign.api import Campaign
from perdure.campaign.session import Planned
from perdure.campaign.summary import summary
from perdure.errors import counted, listing
from perdure.scheduler.progress import Progress
from perdure.store.records import Cause, State

#: Failed runs that the closing lines name.
MAX_NAMED = 10


def report(plans: Planned, campaign: Campaign, shown: str, progress: Progress) -> None:
    print(f"\n{summary(plans.chosen, campaign)}", flush=True)
    failed = [run for run in campaign if run.state == State.FAILED]
    for run in failed[:MAX_NAMED]:
        progress.say(f"\n{run.name} failed: {run.error}\n  perdure logs {shlex.quote(shown)} {run.id[:8]}")
    if stale := sum(run.stale and run.state != State.FAILED for run in campaign):
        progress.say(
            f"\n{counted(stale, 'run')} used code that has since changed. "
            "Pass --stale rerun to train anew, or --stale accept if the change does not matter."
        )
    if campaign._windows:
        progress.say(f"\n{episodes_line(campaign._windows.values())}")
        window_advice(campaign, shown, progress)
    if not all(run._finished for run in campaign):
        paused = any(run.state == State.PAUSED for run in campaign)
        advice = f"Use perdure resume {shlex.quote(shown)}, then run" if paused else "Run the same command to try"
        hopeless = all(run.cause in (Cause.CONFIG, Cause.DAMAGE) for run in campaign if not run._finished)
        progress.say(f"\n{campaign._states}." + ("" if hopeless else f" {advice} again."))


def window_advice(campaign: Campaign, shown: str, progress: Progress) -> None:
    judged = [(run, run.evaluation) for run in campaign if run.evaluation and run.state == State.DONE]
    for run, evaluation in [pair for pair in judged if pair[1]["error"]][:MAX_NAMED]:
        logs = f"perdure logs {shlex.quote(shown)} {run.id[:8]}"
        progress.say(f"\nThe window of {run.name} is incomplete: {evaluation['error']}\n  {logs}")
    if sparse := {name: None for _, evaluation in judged for name in evaluation["sparse"]}:
        progress.say(f"\nOnly some episodes have {listing(sparse)}. Each mean is over those that do.")
    if stale := sum(evaluation["stale"] for _, evaluation in judged):
        progress.say(
            f"\n{counted(stale, 'window')} had an evaluator whose code has since changed. "
            "Use perdure eval with --stale rerun to evaluate anew, or with --stale accept."
        )
    if unsaved := sum(len(run._window.unsaved) for run, _ in judged if run._window):
        progress.say(
            f"\nThe windows lack {counted(unsaved, 'snapshot')}. "
            "--fill-missing makes them by exact replay, and --allow-missing does without."
        )
