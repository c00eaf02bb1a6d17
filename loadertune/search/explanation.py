"""Gathers what `diagnose.bottleneck` needs to name the limit."""

from loadertune.diagnose.bottleneck import Facts
from loadertune.model import trial_figures
from loadertune.results import Settings
from loadertune.search.candidates import Candidates
from loadertune.search.runner import TrialRunner


def facts_about(chosen: Settings, runner: TrialRunner) -> Facts | None:
    forecast, space = runner.forecast, runner.space
    if forecast is None:
        return None
    model, costs, best = forecast.model, forecast.model.costs, forecast.estimate(chosen)
    candidates = Candidates(forecast, space, runner.constraints.allows)
    with_workers = best if chosen.num_workers else candidates.leader_with_workers()
    alone = next((trial for trial in runner.log.trials if trial.ok and trial.settings == Settings()), None)
    in_process_cpu = trial_figures.cpu_per_batch(alone)[0] if alone else costs.cold.cpu
    pause_share = costs.pause / costs.pause_every / costs.cold.seconds if costs.pause else 0.0
    handover = 0.0
    if with_workers:
        in_worker = costs.cold.cpu + costs.send
        has_threads = costs.cold.cpu > 1.2 * costs.cold.seconds  # whose spinning is no hand-over
        extra = costs.send if has_threads else max(costs.send, in_worker - in_process_cpu)
        handover = model.receive_seconds(with_workers.settings) + extra
    return Facts(
        workload=model.workload,
        costs=costs,
        cpus=space.cpus,
        busy_cpus=runner.bench.busy_cpus(),
        chosen=best,
        with_workers=with_workers,
        making_seconds=min(in_process_cpu, costs.cold.cpu),
        handover_seconds=handover,
        receive_seconds=model.receive_seconds(with_workers.settings) if with_workers else 0.0,
        keeps_up=chosen.num_workers > 0
        and best.batch_seconds < 1.05 * (model.workload.step_seconds + model.receive_seconds(chosen))
        and model.workload.step_seconds > 0,
        straggler_share=min(1.0, max(pause_share, trial_figures.straggler_share(alone) if alone else 0.0)),
    )
