"""Keeps freed memory in the process that loads, so that the next batch's pages are there already."""

from dataclasses import replace

from loadertune.model.code import Code, printed_code
from loadertune.model.costs import FRESH_SECONDS_A_BYTE, LARGE_BATCH, Costs, Sharing
from loadertune.remedies.base import Remedy
from loadertune.results import Settings, Workload


class KeptMemory(Remedy):
    name = "kept-memory"
    does = "keeps freed memory for the next batch, which spares its page faults"
    changes = "loading"
    is_speed_up = True
    needs_workers = False
    changes_the_process = True

    def code(self, settings: Settings, workload: Workload) -> list[Code]:
        code = printed_code(__name__)
        if settings.num_workers:
            return [code]
        return [replace(code, in_worker=""), Code(top_level=code.in_worker.strip())]

    def is_safe(self, settings: Settings, platform: str) -> bool:
        return platform == "linux"

    def suits(self, settings: Settings, workload: Workload) -> bool:
        return workload.batch.bytes >= LARGE_BATCH

    def costs(self, costs: Costs, settings: Settings, workload: Workload, cores: float) -> Costs:
        copies = 1 if settings.num_workers else 2  # the samples, and the batch unless that is shared
        return costs.less_cpu(copies * workload.batch.bytes * FRESH_SECONDS_A_BYTE, 0.35 * copies)

    def sharing(self, sharing: Sharing, settings: Settings, workload: Workload) -> Sharing:
        return replace(sharing, kept_bytes=workload.batch.bytes * max(1, settings.num_workers))
