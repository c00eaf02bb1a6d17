"""Indexes data that is in memory once for each batch, and not once for each sample."""

from dataclasses import dataclass, replace

from loadertune.remedies.costs import BatchCost, Costs
from loadertune.remedies.wrappers import ProbedWrapper
from loadertune.results import Settings, Workload


@dataclass(frozen=True)
class BatchTraits:
    """What the probe found out about indexing the dataset with a list."""

    batch_seconds: float = 0.0  # The time to index a batch with a list, or 0 if that gives another batch.


class BatchedIndexing(ProbedWrapper[BatchTraits]):
    """Reads a batch as `dataset[indices]`, where the probe has shown that this gives the same batch."""

    name = "batched-indexing"
    does = "indexes the dataset once for each batch, not once for each sample"
    noun = "batched reads"
    traits_class = BatchTraits

    def why_useless(self, settings: Settings, workload: Workload) -> str | None:
        if not self._gives_the_same_batches(workload):
            return "indexing the dataset with a list was not shown to give the same batches"
        if settings.num_workers > 0:
            return "handing a batch over from a worker would cost more than indexing it"
        return None

    def excludes_other_wrappers(self, workload: Workload) -> bool:
        """Returns True if batched indexing works, since threads or a cache would then gain nothing."""
        return self._gives_the_same_batches(workload)

    def costs(self, costs: Costs, settings: Settings, workload: Workload, cores: float) -> Costs:
        """Predicts that a batch takes just the time that was measured for `dataset[indices]`."""
        seconds = costs.cold.seconds
        if workload.traits is not None:
            seconds = self.traits(workload).batch_seconds
        cost = BatchCost(seconds=seconds, cpu=seconds)
        return replace(costs, cold=cost, warm=cost)

    def for_data_checks(self, workload: Workload) -> Workload | None:
        """Returns None, to be left out of the data checks, since the wrapper yields no single samples.

        probe.py has instead compared every batch with the one that collating its samples gives.
        """
        return None

    def _gives_the_same_batches(self, workload: Workload) -> bool:
        """Returns True if `dataset[indices]` was shown to give the same batch as collating its samples."""
        return self.traits(workload).batch_seconds > 0
