"""Keeps freed memory in the process that loads, so that the next batch's pages are there already."""

from dataclasses import replace

from loadertune.remedies.base import Remedy
from loadertune.remedies.code import Code, printed_code
from loadertune.remedies.costs import FRESH_SECONDS_A_BYTE, LARGE_BATCH, Costs, Sharing
from loadertune.results import Settings, Workload

_MOST_SAVED_SHARE = 0.35  # Page faults for one copy of a batch take at most this share of its CPU time.


class KeptMemory(Remedy):
    """Tells glibc's malloc to keep freed memory, so that large batches cause fewer page faults."""

    name = "kept-memory"
    does = "keeps freed memory for the next batch, which spares its page faults"
    changes = "loading"
    is_speed_up = True
    changes_the_process = True

    def why_useless(self, settings: Settings, workload: Workload) -> str | None:
        if workload.batch.bytes < LARGE_BATCH:
            return "batches are too small for their page faults to matter"
        return None

    def is_safe(self, settings: Settings, platform: str) -> bool:
        return platform == "linux"

    def costs(self, costs: Costs, settings: Settings, workload: Workload, cores: float) -> Costs:
        """Takes the estimated time of the page faults off a batch's CPU time."""
        # The samples take fresh memory. So does the batch, unless a worker collates it into shared memory.
        copies = 1 if settings.num_workers > 0 else 2
        saved_seconds = copies * workload.batch.bytes * FRESH_SECONDS_A_BYTE
        most = _MOST_SAVED_SHARE * copies
        # Large arrays on the way to a small sample take fresh memory too, which shows as the kernel's time.
        cold = costs.cold.less_cpu(max(saved_seconds, costs.cold.system), most)
        warm = costs.warm.less_cpu(max(saved_seconds, costs.warm.system), most)
        return replace(costs, cold=cold, warm=warm)

    def sharing(self, sharing: Sharing, settings: Settings, workload: Workload) -> Sharing:
        """Counts one batch's worth of kept memory for each process that loads."""
        loading_processes = max(1, settings.num_workers)
        return replace(sharing, kept_bytes=workload.batch.bytes * loading_processes)

    def code(self, settings: Settings, workload: Workload) -> list[Code]:
        """Returns code that sets malloc up in each worker, or in the training process if there are none."""
        code = printed_code(__name__)
        if settings.num_workers > 0:
            return [code]
        # The training process loads, so the body of init_worker runs at the snippet's top level instead.
        definitions = replace(code, in_worker="")
        call = Code(top_level=code.in_worker.strip())
        return [definitions, call]
