"""Keeps samples in shared memory from the first epoch on, or what is read before a random transform."""

import math
from collections.abc import Iterator
from dataclasses import replace

from loadertune.model.code import Code, printed_code
from loadertune.model.costs import BatchCost, Costs, Sharing
from loadertune.model.units import format_bytes
from loadertune.remedies.base import Remedy
from loadertune.results import Finding, Settings, Workload

_HEADROOM = 1.25  # since only a few samples were weighed
_SECONDS_A_BYTE = 0.3e-9  # to collate a batch, which no cache saves


def _needed(workload: Workload) -> int:
    traits = workload.traits
    return max(1, traits.cached_bytes * (workload.samples or 0) if traits else 0)


def _megabytes(workload: Workload) -> int:
    return max(1, min(workload.cache_bytes >> 20, math.ceil(_HEADROOM * _needed(workload) / 2**20)))


class SampleCache(Remedy):
    name = "sample-cache"
    does = "keeps samples in shared memory after their first read"
    changes = "loading"
    flag = "--cache"
    is_speed_up = True
    needs_workers = False

    def code(self, settings: Settings, workload: Workload) -> list[Code]:
        splits = workload.traits and workload.traits.caches_reads
        code = printed_code(__name__, "printed_reads" if splits else "printed")
        return [code.with_arguments(megabytes=_megabytes(workload))]

    def suits(self, settings: Settings, workload: Workload) -> bool:
        traits = workload.traits
        reads_all = (workload.batches + 1) * workload.batch_samples >= (workload.samples or 0)
        return traits is not None and not traits.batch_seconds and workload.epochs > 1 and reads_all

    def objection(self, workload: Workload) -> str:
        why = workload.traits.against_cache if workload.traits else ""
        return why and f"No cache: {why}."

    def warm_share(self, workload: Workload) -> float:
        return min(1.0, (_megabytes(workload) << 20) / _needed(workload))

    def notes(self, workload: Workload) -> Iterator[Finding]:
        splits = workload.traits and workload.traits.caches_reads
        what = "what is read before `transform`" if splits else "whole samples"
        message = (
            f"The cache holds {what}: {self.warm_share(workload):.0%} of about"
            f" {format_bytes(_needed(workload))}, with `megabytes={_megabytes(workload)}`. It would miss"
            " later changes to the dataset or its files."
        )
        yield Finding("cached-samples", message)

    def costs(self, costs: Costs, settings: Settings, workload: Workload, cores: float) -> Costs:
        hit = workload.traits.hit_seconds if workload.traits else 0.0
        seconds = hit * workload.batch_samples + workload.batch.bytes * _SECONDS_A_BYTE
        return replace(costs, warm=BatchCost(seconds, seconds))

    def sharing(self, sharing: Sharing, settings: Settings, workload: Workload) -> Sharing:
        return replace(sharing, cache_bytes=_megabytes(workload) << 20)
