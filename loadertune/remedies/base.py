"""What a remedy tells the search. It needs `name`, `does`, `changes`, and a symptom, a cure or a promise."""

from collections.abc import Iterable
from typing import Literal, Protocol

from loadertune.model.code import Code, printed_code
from loadertune.model.costs import Costs, Sharing, StartCost
from loadertune.results import Finding, Settings, Trial, Workload


class Remedy(Protocol):
    name: str
    does: str  # what follows its name in a sentence
    # One that changes loading is blamed if the data changes. One that changes the start has it timed anew.
    changes: Literal["loading", "start", "shutdown"]
    cures: str | None = None  # the code of a finding
    may_cause: tuple[str, ...] = ()  # codes that it is blamed for, beside changed values
    libraries: tuple[str, ...] = ()  # `code` may ask which of these the dataset imports
    has_common_symptom: bool = False  # then it is tried only where the cost model expects a gain too
    is_speed_up: bool = False  # it has no symptom, and is tried wherever `costs` promises a gain
    flag: Literal["--wrap", "--cache"] | None = None  # that it needs, since it wraps the dataset
    needs_workers: bool = True
    changes_the_process: bool = False  # that loads, for good

    @property
    def parameter(self) -> str:
        """The name of its parameter in a study. Remedies that share one exclude each other."""
        return self.name

    @property
    def strength(self) -> bool | int:
        """The value that its parameter has in a trial that uses it."""
        return True

    def strengths(self) -> list["Remedy"]:
        """Remedies of its class that exclude each other, the weakest first."""
        return [self]

    def code(self, settings: Settings, workload: Workload) -> list[Code]:
        """By default, printed.py in the remedy's folder."""
        return [printed_code(type(self).__module__)]

    def is_safe(self, settings: Settings, platform: str) -> bool:
        return True

    def suits(self, settings: Settings, workload: Workload) -> bool:
        """Whether there is anything for it to work on."""
        return True

    def objection(self, workload: Workload) -> str:
        """A sentence on why it would change this dataset's data, if it would."""
        return ""

    def is_comparable(self, workload: Workload) -> bool:
        """Whether samples read through it can be compared one by one. If not, the traits vouch for it."""
        return True

    def notes(self, workload: Workload) -> Iterable[Finding]:
        """What the user should know if it is recommended."""
        return ()

    def is_needed(self, workload: Workload, start: StartCost) -> bool:
        """Its symptom, before any trial with workers."""
        return self.cures in workload.curable

    def is_shown_by(self, trial: Trial, in_process: Trial | None) -> bool:
        """Its symptom in a trial with workers."""
        return False

    def costs(self, costs: Costs, settings: Settings, workload: Workload, cores: float) -> Costs:
        """A hopeful guess, until a trial with the remedy corrects it."""
        return costs

    def warm_share(self, workload: Workload) -> float:
        """Of a later epoch's samples."""
        return 0.0

    def start_cost(self, start: StartCost, workload: Workload) -> StartCost:
        return start

    def sharing(self, sharing: Sharing, settings: Settings, workload: Workload) -> Sharing:
        """What it changes about memory."""
        return sharing
