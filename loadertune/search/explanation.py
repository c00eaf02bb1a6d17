"""Gathers what `diagnose.bottleneck` needs to name the limit."""

from loadertune.diagnose import symptoms
from loadertune.diagnose.bottleneck import Facts
from loadertune.model.settings import Settings
from loadertune.search.candidates import Candidates
from loadertune.search.runner import TrialRunner


def facts_about(chosen: Settings, runner: TrialRunner) -> Facts | None:
    forecast, space = runner.forecast, runner.space
    if forecast is None:
        return None
    model, best = forecast.model, forecast.estimate(chosen)
    with_workers = (
        best
        if chosen.num_workers
        else Candidates(forecast, space, runner.constraints.allows).leader_with_workers()
    )
    alone = next((trial for trial in runner.log.trials if trial.ok and not trial.settings.num_workers), None)
    in_process_cpu = symptoms.cpu_per_batch(alone)[0] if alone else model.costs.cold.cpu
    pause_share = (
        model.costs.pause / model.costs.pause_every / model.costs.cold.seconds if model.costs.pause else 0.0
    )
    handover = 0.0
    if with_workers:
        in_worker = model.costs.cold.cpu + model.costs.send
        has_threads = model.costs.cold.cpu > 1.2 * model.costs.cold.seconds  # whose spinning is no hand-over
        extra = model.costs.send if has_threads else max(model.costs.send, in_worker - in_process_cpu)
        handover = model.receive_seconds(with_workers.settings) + extra
    return Facts(
        workload=model.workload,
        costs=model.costs,
        cpus=space.cpus,
        busy_cpus=runner.bench.busy_cpus(),
        chosen=best,
        with_workers=with_workers,
        making_seconds=min(in_process_cpu, model.costs.cold.cpu),
        handover_seconds=handover,
        receive_seconds=model.receive_seconds(with_workers.settings) if with_workers else 0.0,
        keeps_up=chosen.num_workers > 0
        and best.batch_seconds < 1.05 * (model.workload.step_seconds + model.receive_seconds(chosen))
        and model.workload.step_seconds > 0,
        straggler_share=min(1.0, max(pause_share, symptoms.straggler_share(alone) if alone else 0.0)),
    )
