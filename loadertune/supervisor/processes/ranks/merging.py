"""Every rank's answer as one."""

import itertools
from dataclasses import replace
from typing import Any

from loadertune.checks import CHECKS
from loadertune.findings.machine import DEVICE_BUSY
from loadertune.findings.script import UNSUPPORTED
from loadertune.protocol.found import FoundLoaders
from loadertune.protocol.messages import Built, UserError
from loadertune.protocol.reading import Reading
from loadertune.results import Calibration, Failure, MemoryInUse, Node, Trial


def nodes(described: list[tuple[str, Node]]) -> tuple[Node, ...]:
    """From each rank's node id and its own view of that node."""
    by_id: dict[str, Node] = {}
    for rank, (node_id, node) in enumerate(described):
        first = by_id.setdefault(node_id, replace(node, ranks=()))
        by_id[node_id] = replace(first, ranks=(*first.ranks, rank))
    return tuple(by_id.values())


def answer(answers: list[Any]) -> object:
    failures = [(rank, found) for rank, one in enumerate(answers) if (found := failure_in(one))]
    if failures:
        rank, failure = min(failures, key=lambda pair: _is_caused_by_a_peer(pair[1]))
        if len(failures) < len(answers) or len({found.message for _, found in failures}) > 1:
            failure = replace(failure, message=f"{failure.message} (on rank {rank})")
            if isinstance(failure, Failure) and failure.traceback:
                failure = replace(failure, traceback=f"On rank {rank}:\n{failure.traceback}")
        return replace(answers[rank], failure=failure) if isinstance(answers[rank], Reading) else failure
    first = answers[0]
    if isinstance(first, Built):
        return _built(answers)
    if isinstance(first, FoundLoaders):
        return _found(answers)
    if isinstance(first, Trial) and first.real_steps:
        return max(answers, key=lambda trial: trial.epochs[0].seconds)
    if isinstance(first, Trial):
        return _trial(answers)
    if isinstance(first, Calibration):
        return max(answers, key=_seconds_a_sample)  # the others would wait for that rank
    if isinstance(first, Reading):
        return replace(first, peers=answers[1:])
    return first


def _seconds_a_sample(calibration: Calibration) -> float:
    fetches = calibration.fetches
    return sum(fetch.seconds for fetch in fetches) / max(1, sum(fetch.samples for fetch in fetches))


def _is_caused_by_a_peer(failure: Failure | UserError) -> bool:
    """When one rank fails the others do too, with less useful messages."""
    return (
        "gloo" in failure.message.lower()
        or "another rank was" in failure.message
        or getattr(failure, "code", None) in ("hang", "out-of-time")
    )


def failure_in(one: object) -> Failure | UserError | None:
    return one if isinstance(one, Failure | UserError) else getattr(one, "failure", None)


def _found(ranks: list[FoundLoaders]) -> FoundLoaders:
    """Only the loaders that every rank has can be tuned in step."""
    rows = zip(*(found.tuned for found in ranks), strict=False)
    common = list(itertools.takewhile(lambda row: len({loader.site for loader in row}) == 1, rows))
    common = common or [tuple(found.training for found in ranks)]
    tuned = tuple(
        replace(
            row[0],
            step=max((loader.step for loader in row), key=lambda step: step.seconds),
            most_real_steps=min(loader.most_real_steps for loader in row),
        )
        for row in common
    )
    if any(len(found.tuned) > len(tuned) for found in ranks):
        left = UNSUPPORTED.finding("A loader that only some of the ranks read was not tuned.")
        tuned = replace(tuned[0], findings=(*tuned[0].findings, left)), *tuned[1:]
    return replace(ranks[0], tuned=tuned, by_rank=tuple(ranks))


def _built(builds: list[Built]) -> Built:
    workloads = [built.workload for built in builds]
    memory = MemoryInUse(*map(max, *(vars(w.residence).values() for w in workloads)))
    slowest_start = max(workloads, key=lambda workload: workload.startup_seconds)
    slowest_sampler = max(workloads, key=lambda workload: workload.shuffle_seconds)
    workload = workloads[0].but(
        residence=memory,
        import_seconds=slowest_start.import_seconds,
        build_seconds=slowest_start.build_seconds,
        shuffle_seconds=slowest_sampler.shuffle_seconds,
        sampler_batch_seconds=slowest_sampler.sampler_batch_seconds,
    )
    batch_counts = [of_rank.batches for of_rank in workloads]
    findings = list(builds[0].findings)
    for check in CHECKS:
        findings += check.judge_batch_counts(batch_counts)
    device = builds[0].device
    for built in builds[1:]:
        busy = DEVICE_BUSY.first_in(built.findings)
        if busy and device:
            # All ranks take the same settings, so none may pin if one has no device.
            findings.append(busy)
            device = None
    can_pin = all(built.can_pin for built in builds)
    return replace(builds[0], workload=workload, findings=tuple(findings), device=device, can_pin=can_pin)


def _trial(trials: list[Trial]) -> Trial:
    slowest = min(trials, key=lambda trial: trial.paces[0].waited_seconds)
    return replace(
        slowest,
        paces=tuple(trial.paces[0] for trial in trials),
        pruned=any(trial.pruned for trial in trials),
        stalled_workers=max(trial.stalled_workers for trial in trials),
    )
