"""Replaces steps such as ToTensor and Normalize with a table of what they make of each byte.

Those steps make several passes over floats that are four times as large as the image. The table is made by
running the steps themselves on every byte, so its values are theirs to the last bit. It replaces only steps
that are known to treat each byte alone, since one that acts only on some sizes would pass any test on noise.
"""

from dataclasses import dataclass

from loadertune.remedies.costs import Costs
from loadertune.remedies.wrappers import ProbedWrapper
from loadertune.results import Settings, Workload

_MOST_SAVED_SHARE = 0.6  # The table is predicted to save at most this share of a batch's CPU time.


@dataclass(frozen=True)
class TableTraits:
    """What the probe measured about the lookup table."""

    table_saving: float = 0.0  # The seconds that the table saves for each sample.


class ByteTable(ProbedWrapper[TableTraits]):
    """Replaces torchvision's ToTensor, Normalize and the like with one table lookup for each byte."""

    name = "byte-table"
    does = "looks up what ToTensor and Normalize make of each byte"
    noun = "byte table"
    traits_class = TableTraits
    suits_any_dataset = True
    has_a_timed_saving = True

    def why_useless(self, settings: Settings, workload: Workload) -> str | None:
        if self.traits(workload).table_saving <= 0:
            return "no torchvision list has steps that a table would do faster"
        return None

    def costs(self, costs: Costs, settings: Settings, workload: Workload, cores: float) -> Costs:
        """Takes the time that the lookup table was measured to save off a batch's CPU time."""
        seconds = self.traits(workload).table_saving * workload.batch_samples
        return costs.less_cpu(seconds, most=_MOST_SAVED_SHARE)
