"""Asks each worker whether it has initialised CUDA, or has tried to."""

import torch

from loadertune.checks.workers_on_the_gpu.judge import REFUSED_AFTER_A_FORK
from loadertune.protocol.probing import Probe, ProbedFetch, ProbedLoader


class CudaProbe(Probe):
    """Measures whether any worker uses CUDA."""

    def after_fetch(self, fetch: ProbedFetch) -> bool | None:
        """Returns True if this worker has initialised CUDA or has tried to, and otherwise None."""
        # The probes before this one have run `collate_fn`, unless the batch is too large for that.
        if REFUSED_AFTER_A_FORK in fetch.collate_error:
            return True
        if torch.cuda.is_initialized():  # type: ignore[no-untyped-call]
            return True
        return None

    def after_reading(self, probed: ProbedLoader, reports: list[bool]) -> bool:
        """Returns True if any worker has initialised CUDA, or has tried to."""
        return any(reports)
