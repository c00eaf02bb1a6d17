"""Gathers the figures from which `bottleneck.explain` names what limits a loader."""

from loadertune.remedies.costs import Costs
from loadertune.results import Estimate, Settings, Trial, trial_figures
from loadertune.search.planning.candidates import Candidates
from loadertune.search.racing.race import Race
from loadertune.search.runner import TrialRunner
from loadertune.supervisor.result.bottleneck import Facts

_THREADED = 1.2  # A batch that takes this much more CPU than time is made on several threads.
_KEEPING_UP = 1.05  # Workers keep up if a batch takes no more than this times the training process's part.


def facts_about(chosen: Settings, runner: TrialRunner, race: Race | None = None) -> Facts | None:
    """Returns the figures from which the report names what limits the chosen settings.

    The result is None if no cost model has been fitted yet. `race` is the final comparison of the best
    settings with the user's own. If it timed these settings in a script's own training loop, the times of the
    run and the step come from there.
    """
    forecast = runner.forecast
    if forecast is None:
        return None
    model = forecast.model
    costs = model.costs
    workload = model.workload
    estimate = forecast.estimate(chosen)
    if race:
        on_real_steps = race.real_estimates()
        if chosen in on_real_steps:
            workload = race.workload
            estimate = on_real_steps[chosen]
    with_workers: Estimate | None = estimate
    if chosen.num_workers == 0:
        candidates = Candidates(forecast, runner.space, runner.constraints.allows)
        with_workers = candidates.leader_with_workers()

    in_process_trial = runner.log.first_trial(Settings())
    in_process_cpu = costs.cold.cpu
    if in_process_trial:
        in_process_cpu, _ = trial_figures.cpu_per_batch(in_process_trial)
    receive_seconds = 0.0
    handover_seconds = 0.0
    if with_workers:
        receive_seconds = model.receive_seconds(with_workers.settings)
        handover_seconds = receive_seconds + _extra_cpu_in_a_worker(costs, in_process_cpu)

    step_seconds = workload.step_seconds
    using_seconds = step_seconds + model.receive_seconds(chosen)
    overlaps_a_step = chosen.num_workers > 0 and step_seconds > 0
    return Facts(
        workload=workload,
        costs=costs,
        cpus=runner.space.cpus,
        busy_cpus=runner.backend.busy_cpus(),
        chosen=estimate,
        with_workers=with_workers,
        making_seconds=min(in_process_cpu, costs.cold.cpu),
        handover_seconds=handover_seconds,
        receive_seconds=receive_seconds,
        keeps_up=overlaps_a_step and estimate.batch_seconds < _KEEPING_UP * using_seconds,
        straggler_share=_straggler_share(costs, in_process_trial),
    )


def _extra_cpu_in_a_worker(costs: Costs, in_process_cpu: float) -> float:
    """Returns how much more CPU time a batch takes in a worker than in-process, including sending it.

    `costs.cold` is what a worker takes to make a batch that has not been read before, and `costs.send` to
    send it.
    """
    if costs.cold.cpu > _THREADED * costs.cold.seconds:
        return costs.send  # The spinning of a library's threads is no part of the hand-over.
    in_worker_cpu = costs.cold.cpu + costs.send
    return max(costs.send, in_worker_cpu - in_process_cpu)


def _straggler_share(costs: Costs, in_process_trial: Trial | None) -> float:
    """Returns the fraction of the loading time that a few very slow batches take.

    It is the larger of two figures: one from an IterableDataset's regular pauses, and one from the timing
    without workers.
    """
    share = 0.0
    if costs.pause:
        share = costs.pause / costs.pause_every / costs.cold.seconds
    if in_process_trial:
        share = max(share, trial_figures.straggler_share(in_process_trial))
    return min(1.0, share)
