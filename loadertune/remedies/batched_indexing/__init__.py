"""Indexes data that is in memory once for each batch, and not once for each sample."""

from dataclasses import replace

from loadertune.model.costs import BatchCost, Costs
from loadertune.remedies.base import Remedy
from loadertune.results import Settings, Workload


class BatchedIndexing(Remedy):
    name = "batched-indexing"
    does = "indexes the dataset once for each batch, not once for each sample"
    changes = "loading"
    flag = "--wrap"
    is_speed_up = True
    needs_workers = False

    def suits(self, settings: Settings, workload: Workload) -> bool:
        traits = workload.traits
        return traits is not None and traits.batch_seconds > 0 and not settings.num_workers

    def is_comparable(self, workload: Workload) -> bool:
        return False

    def costs(self, costs: Costs, settings: Settings, workload: Workload, cores: float) -> Costs:
        seconds = workload.traits.batch_seconds if workload.traits else costs.cold.seconds
        return replace(costs, cold=BatchCost(seconds, seconds), warm=BatchCost(seconds, seconds))
