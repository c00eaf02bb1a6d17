"""Merges the answers of all ranks into one. Ranks wait for each other, so the slowest usually counts."""

from dataclasses import replace
from typing import Any

from loadertune.checks import CHECKS
from loadertune.findings.machine import DEVICE_BUSY
from loadertune.findings.script import UNSUPPORTED
from loadertune.protocol.found import FoundLoader, FoundLoaders
from loadertune.protocol.messages import Built, UserError
from loadertune.protocol.reading import Reading
from loadertune.results import Calibration, Failure, MemoryInUse, Node, Trial


def nodes(described: list[tuple[str, Node]]) -> tuple[Node, ...]:
    """Returns one node for each machine, listing its ranks. `described` has each rank's node id and node."""
    by_id: dict[str, Node] = {}
    for rank, (node_id, node) in enumerate(described):
        first = by_id.setdefault(node_id, replace(node, ranks=()))
        by_id[node_id] = replace(first, ranks=(*first.ranks, rank))
    return tuple(by_id.values())


def answer(answers: list[Any]) -> object:
    """Returns one answer that stands for those of all ranks, which are given in the order of the ranks.

    It is a failure if any rank failed. A timing is that of the slowest rank, since the others would wait for
    it in training. The hashed samples of a data check are rank 0's, with the others attached.
    """
    if any(failure_in(one) for one in answers):
        return _failed(answers)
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
        return max(answers, key=_seconds_a_sample)
    if isinstance(first, Reading):
        return replace(first, peers=answers[1:])
    return first


def _failed(answers: list[Any]) -> object:
    """Returns the failure that most likely caused the others. It names its rank, unless all failed alike."""
    failures = {}
    for rank, one in enumerate(answers):
        found = failure_in(one)
        if found:
            failures[rank] = found
    rank = min(failures, key=lambda rank: _is_caused_by_a_peer(failures[rank]))
    failure = failures[rank]

    messages = {found.message for found in failures.values()}
    all_failed_alike = len(failures) == len(answers) and len(messages) == 1
    if not all_failed_alike:
        failure = replace(failure, message=f"{failure.message} (on rank {rank})")
        if isinstance(failure, Failure) and failure.traceback:
            failure = replace(failure, traceback=f"On rank {rank}:\n{failure.traceback}")
    if isinstance(answers[rank], Reading):
        return replace(answers[rank], failure=failure)
    return failure


def _seconds_a_sample(calibration: Calibration) -> float:
    """Returns the mean time that one sample took to load in this calibration."""
    seconds = sum(fetch.seconds for fetch in calibration.fetches)
    samples = sum(fetch.samples for fetch in calibration.fetches)
    return seconds / max(1, samples)


def _is_caused_by_a_peer(failure: Failure | UserError) -> bool:
    """Returns True if this failure looks like the result of waiting for another rank that had failed."""
    return (
        "gloo" in failure.message.lower()
        or "another rank was" in failure.message
        or getattr(failure, "code", None) in ("hang", "out-of-time")
    )


def failure_in(one: object) -> Failure | UserError | None:
    """Returns the failure that one rank's answer is or contains, or None if the rank succeeded."""
    if isinstance(one, Failure | UserError):
        return one
    return getattr(one, "failure", None)


def _found(ranks: list[FoundLoaders]) -> FoundLoaders:
    """Merges the loaders that a script built on each rank, keeping only those that every rank has.

    Each one gets the slowest rank's training step, and the fewest real steps that any rank can spare for
    comparing settings.
    """
    tuned = []
    for on_each_rank in _common_loaders(ranks):
        steps = [loader.step for loader in on_each_rank]
        slowest_step = max(steps, key=lambda step: step.seconds)
        most_real_steps = min(loader.most_real_steps for loader in on_each_rank)
        tuned.append(replace(on_each_rank[0], step=slowest_step, most_real_steps=most_real_steps))
    if any(len(found.tuned) > len(tuned) for found in ranks):
        left_out = UNSUPPORTED.finding("A loader that only some of the ranks read was not tuned.")
        tuned[0] = replace(tuned[0], findings=(*tuned[0].findings, left_out))
    return replace(ranks[0], tuned=tuple(tuned), by_rank=tuple(ranks))


def _common_loaders(ranks: list[FoundLoaders]) -> list[tuple[FoundLoader, ...]]:
    """Returns each loader that all ranks build at the same line, as a tuple with every rank's copy.

    It stops at the first loader on which the ranks differ. If that is the very first, each rank's training
    loader is taken.
    """
    common = []
    loaders_by_rank = [found.tuned for found in ranks]
    for on_each_rank in zip(*loaders_by_rank, strict=False):
        sites = {loader.site for loader in on_each_rank}
        if len(sites) != 1:
            break
        common.append(on_each_rank)
    if not common:
        common.append(tuple(found.training for found in ranks))
    return common


def _built(builds: list[Built]) -> Built:
    """Merges the ranks' reports of building the dataset, taking the most memory and the slowest times.

    It adds a finding if the ranks have unequal numbers of batches, or if one of them has a busy device.
    """
    workloads = [built.workload for built in builds]
    most_bytes = {}
    for name in vars(workloads[0].residence):
        most_bytes[name] = max(getattr(of_rank.residence, name) for of_rank in workloads)
    slowest_start = max(workloads, key=lambda workload: workload.startup_seconds)
    slowest_sampler = max(workloads, key=lambda workload: workload.shuffle_seconds)
    workload = workloads[0].but(
        residence=MemoryInUse(**most_bytes),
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
    """Returns the trial of the slowest rank, with every rank's timings attached.

    The slowest rank is the one that spent the least time waiting for the others.
    """
    slowest = min(trials, key=lambda trial: trial.paces[0].waited_seconds)
    return replace(
        slowest,
        paces=tuple(trial.paces[0] for trial in trials),
        pruned=any(trial.pruned for trial in trials),
        stalled_workers=max(trial.stalled_workers for trial in trials),
    )
