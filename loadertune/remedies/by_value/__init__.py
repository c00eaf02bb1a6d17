"""Sends small tensors as bytes. Sharing one costs a file, a descriptor and a mapping, whatever its size."""

from dataclasses import replace

from loadertune.findings.machine import DESCRIPTOR_LIMIT
from loadertune.remedies.base import Remedy
from loadertune.remedies.costs import Costs, Sharing, StartCost
from loadertune.results import Settings, Trial, Workload
from loadertune.results.trial_figures import receiving_share

_MANY_TENSORS = 8  # With this many small tensors in a batch, the remedy is tried from the start.
_BUSY_RECEIVER = 0.15  # It is also tried if the training process spends this share of its time receiving.
_HOPED_SHARE = 0.3  # We hope that this share of the hand-over's cost is left.


class ByValue(Remedy):
    name = "by-value"
    does = "sends small tensors as bytes, which is cheaper than sharing their memory"
    changes = "loading"
    cures = DESCRIPTOR_LIMIT.code
    has_common_symptom = True

    def is_safe(self, settings: Settings, platform: str) -> bool:
        if settings.pin_memory:
            return False  # Each epoch that is stopped early would leak the pinning thread.
        # A worker that is killed while it sends hangs the loader, unless SIGCHLD reports its death.
        return settings.multiprocessing_context != "forkserver" and platform != "win32"

    def is_needed(self, workload: Workload, start: StartCost) -> bool:
        return workload.batch.small_tensors >= _MANY_TENSORS

    def is_shown_by(self, trial: Trial, in_process: Trial | None) -> bool:
        return trial.batch.small_tensors > 0 and receiving_share(trial) > _BUSY_RECEIVER

    def costs(self, costs: Costs, settings: Settings, workload: Workload, cores: float) -> Costs:
        return replace(costs, send=costs.send * _HOPED_SHARE, receive=costs.receive * _HOPED_SHARE)

    def sharing(self, sharing: Sharing, settings: Settings, workload: Workload) -> Sharing:
        return replace(sharing, copied_tensors=workload.batch.small_tensors)
