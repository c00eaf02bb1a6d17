"""What can go wrong between ranks: shares that overlap, counts that differ, and a node that lags."""

import itertools
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace

from loadertune.diagnose import hazards, streams
from loadertune.diagnose.repetition import IMPROBABLE, surprise
from loadertune.model.finding import Ban, Finding
from loadertune.model.machine import Node
from loadertune.model.reading import Pass, Reading
from loadertune.model.settings import PICKLING, Settings
from loadertune.model.trial import Trial, paces_of
from loadertune.model.units import format_number, format_seconds
from loadertune.model.workload import Workload

_BEYOND_PADDING = 16
_LAGS = 1.3
_SPLITTING = """\
self.rank, self.ranks = dist.get_rank(), dist.get_world_size()  # in __init__
items = items[self.rank :: self.ranks]  # in __iter__, then split by worker"""


def of_rank(reading: Reading, rank: int) -> Reading:
    own = reading.peers[rank - 1] if rank and reading.peers else reading
    return replace(own, host=reading.host, peers=[])


def pooled(reading: Reading) -> Reading:
    """A stream may deal its shards to ranks and workers together, so only their sum must stay the same."""
    everyone = [reading, *reading.peers]
    return replace(
        reading,
        passes=[_interleaved(passes) for passes in zip(*(one.passes for one in everyone), strict=True)],
        moved_handles=[handle for one in everyone for handle in one.moved_handles],
        garbled=sorted({field for one in everyone for field in one.garbled}),
        peers=[],
    )


def _interleaved(passes: tuple[Pass, ...]) -> Pass:
    """Cut to the shortest that did not end, so that the beginnings of two passes still line up."""
    samples = []
    for worker in sorted({worker for seen in passes for worker in seen.workers}):
        shares = [seen.of(worker) for seen in passes]
        cut = min(
            (len(share) for share, seen in zip(shares, passes, strict=True) if not seen.complete),
            default=None,
        )
        samples += [s for row in itertools.islice(itertools.zip_longest(*shares), cut) for s in row if s]
    return replace(passes[0], samples=samples, complete=all(seen.complete for seen in passes))


def _overlapping_fields(reading: Reading, reference: Reading) -> list[str]:
    """Those in which rank 0's samples are another rank's too: all of them, or all that are not random."""
    own = reading.passes[0].samples if reading.passes else []
    everything = [field for field in own[0].values if field not in reading.opaque] if own else []
    for fields, peer in itertools.product((everything, streams.stable_fields(reference)), reading.peers):
        ours, theirs = (
            [tuple(map(sample.values.get, fields)) for sample in samples]
            for samples in (own, peer.passes[0].samples)
        )
        # Samples that are naturally equal repeat within a rank too.
        distinct = set(ours)
        shared, repeats = len(distinct & set(theirs)), len(ours) - len(distinct)
        if shared > 4 * repeats + _BEYOND_PADDING or (
            Counter(ours) == Counter(theirs) and shared > 3 + repeats
        ):
            return fields
        pairs = list(zip(ours, theirs, strict=False))
        in_step = reading.settings.num_workers < 2 and all(one == other for one, other in pairs)
        if in_step and surprise([hash(one) for one, _ in pairs]) > IMPROBABLE:
            return fields
    return []


def of_reference(reference: Reading, workload: Workload) -> Iterator[Finding]:
    """No setting cures these, so they rule none out."""
    if not (workload.stream and reference.peers and reference.passes):
        return
    if fields := _overlapping_fields(reference, reference):
        message = (
            "The ranks read the same samples, so an epoch trains on each of them several times. `__iter__`"
            " does not give each rank a share of its own."
        )
        if len(fields) < len(reference.passes[0].samples[0].values):
            message = (
                f"The ranks' samples agree in {hazards.names(fields)}, and differ only where they are random."
                " Unless those values repeat by design, `__iter__` does not give each rank its own share."
            )
        yield Finding("unsplit-between-ranks", message, "problem", _SPLITTING)
    passes = [one.passes[0] for one in (reference, *reference.peers)]
    counts = [workload.batches_in(len(seen.samples)) for seen in passes]
    if all(seen.complete for seen in passes) and len(set(counts)) > 1:
        yield unequal_batches(counts)


def overlap_from_workers(reading: Reading, reference: Reading) -> Finding | None:
    if not _overlapping_fields(reading, reference) or _overlapping_fields(reference, reference):
        return None
    if reading.settings.multiprocessing_context in PICKLING:
        return worker_lost_rank("the ranks read the same samples")
    message = (
        f"With {reading.settings}, the ranks read the same samples: workers ignore the split between ranks."
    )
    return Finding(
        "unsplit-between-ranks", message, "problem", _SPLITTING, (Ban(min(reading.settings.num_workers, 2)),)
    )


def worker_lost_rank(symptom: str) -> Finding:
    message = (
        f"Under spawn and forkserver, {symptom}. Those workers are in no process group, so they cannot ask"
        " for their rank."
    )
    fix = _SPLITTING.partition("\n")[0]
    return Finding("worker-lost-rank", message, "problem", fix, (Ban(contexts=PICKLING),))


def unequal_batches(counts: list[int], settings: Settings | None = None) -> Finding:
    fewest, most = min(counts), max(counts)
    message = (
        f"{f'With {settings}, r' if settings else 'R'}ank {counts.index(fewest)} ends its epoch after"
        f" {fewest:,} batches, and rank {counts.index(most)} goes on to {most:,}. DDP would hang there,"
        " unless you stop all ranks alike."
    )
    fix = "for batch in itertools.islice(loader, batches):  # one count for all ranks"
    bans = (Ban(settings.num_workers, settings.num_workers),) if settings else ()
    return Finding("unequal-batches", message, "problem", fix, bans)


def of_trials(trials: list[Trial], known: list[Finding]) -> Iterator[Finding]:
    """Each worker ends on a short batch of its own, so a worker count can unbalance ranks that were equal."""
    if any(finding.code == "unequal-batches" for finding in known):
        return
    for trial in sorted(trials, key=lambda trial: trial.settings.num_workers):
        counts = [pace.batches for pace in trial.paces]
        if any(pace.complete and pace.batches < max(counts) for pace in trial.paces):
            yield unequal_batches(counts, trial.settings if trial.settings.num_workers else None)
            if not trial.settings.num_workers:
                return


def laggard(
    trials: list[Trial], chosen: Settings, nodes: tuple[Node, ...], workload: Workload
) -> Finding | None:
    alone = [pace.loading_seconds(workload.step_seconds) for pace in paces_of(trials, Settings())]
    if not alone or max(alone) < _LAGS * min(alone) + 0.001:
        return None
    by_node = len(nodes) > 1
    groups = [node.ranks for node in nodes] if by_node else [(rank,) for rank in range(len(alone))]
    seconds = [sum(alone[rank] for rank in group) / len(group) for group in groups]
    slow = seconds.index(max(seconds))
    if seconds[slow] < _LAGS * min(seconds):
        return None
    who = f"Node {slow} ({nodes[slow].name})" if by_node else f"Rank {slow}"
    message = (
        f"{who} lags: without workers it loads a batch in {format_seconds(seconds[slow])},"
        f" {format_number(seconds[slow] / max(min(seconds), 1e-6))} times as long as the fastest."
    )
    if paces := paces_of(trials, chosen):
        message += (
            f" With these settings, others wait for up to {max(p.waiting_share for p in paces):.0%} of the"
            " time."
        )
    return Finding(
        "lagging-rank", f"{message} Look at its storage, its share of the data and what else it runs."
    )
