"""Corrects a workload's step by what a race on the script's own steps has shown.

The first run timed only a few early steps. A race times hundreds, with the logging and the longer batches
that those few missed. Every figure that is printed for a raced script rests on the corrected step.
"""

import statistics
from collections import defaultdict

from loadertune.results import Settings, Trial, Workload, trial_figures


def with_the_real_step(workload: Workload, turns: list[Trial]) -> Workload:
    """Returns the workload with the training step's time as measured in the user's own script.

    Each of the `turns` timed a stretch of the script's loop with one setting. Workers may take cores from the
    step, so its time comes from the settings under which it was shortest.
    """
    by_settings: dict[Settings, list[Trial]] = defaultdict(list)
    for turn in turns:
        if turn.real_step_seconds:
            by_settings[turn.settings].append(turn)
    if not by_settings:
        return workload

    least_disturbed = min(by_settings.values(), key=_seconds_in_the_script)
    in_the_script = _seconds_in_the_script(least_disturbed)
    # A device's part of the step is not seen in a race, but it must fit within the fastest side's batch.
    fastest_batch = min(map(_batch_seconds, by_settings.values()))
    at_most = min(fastest_batch, in_the_script + workload.step_overlap_seconds)
    seconds = max(in_the_script, min(workload.step_seconds, at_most))
    return workload.but(
        step_seconds=seconds,
        step_batches=sum(turn.epochs[0].batches for turn in least_disturbed),
        step_overlap_seconds=min(seconds, workload.step_overlap_seconds),
    )


def _seconds_in_the_script(turns: list[Trial]) -> float:
    """Returns the mean time of the user's training step, without the wait for data, in these timings."""
    return statistics.geometric_mean(turn.real_step_seconds for turn in turns)


def _batch_seconds(turns: list[Trial]) -> float:
    """Returns the mean time between batches in these timings, with both the step and the wait for data."""
    rates = [trial_figures.steady_rate(turn.epochs[0].marks) for turn in turns]
    return statistics.fmean(seconds for seconds, _ in rates)
