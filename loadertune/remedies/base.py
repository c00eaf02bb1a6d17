"""What a remedy tells the search. It needs `name`, `changes`, and a symptom or a finding that it cures."""

from typing import Literal, Protocol

from loadertune.model.code import Code, printed_code
from loadertune.model.costs import Costs, Sharing, StartCost
from loadertune.model.workload import Workload
from loadertune.results import Settings, Trial


class Remedy(Protocol):
    name: str
    # One that changes loading is blamed if the data changes. One that changes the start has it timed anew.
    changes: Literal["loading", "start", "shutdown"]
    cures: str | None = None  # the code of a finding
    may_cause: tuple[str, ...] = ()  # codes that it is blamed for, beside changed values
    libraries: tuple[str, ...] = ()  # `code` may ask which of these the dataset imports
    has_common_symptom: bool = False  # then it is tried only where the cost model expects a gain too

    def code(self, workload: Workload) -> list[Code]:
        """By default, printed.py in the remedy's folder."""
        return [printed_code(type(self).__module__)]

    def is_safe(self, settings: Settings, platform: str) -> bool:
        return True

    def is_needed(self, workload: Workload, start: StartCost) -> bool:
        """Its symptom, before any trial with workers."""
        return self.cures in workload.dataset.curable

    def is_shown_by(self, trial: Trial, in_process: Trial | None) -> bool:
        """Its symptom in a trial with workers."""
        return False

    def costs(self, costs: Costs) -> Costs:
        """A hopeful guess, until a trial with the remedy corrects it."""
        return costs

    def start_cost(self, start: StartCost, workload: Workload) -> StartCost:
        return start

    def sharing(self, sharing: Sharing, workload: Workload) -> Sharing:
        """What it changes about memory."""
        return sharing
