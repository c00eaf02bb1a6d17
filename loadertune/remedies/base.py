"""The interface between a remedy and the rest of loadertune.

Nothing outside a remedy's folder knows it by name. The search, the data checks, the memory model and the
snippet each loop over the remedies and ask the questions below.
"""

from collections.abc import Iterable
from typing import Literal, Protocol

from loadertune.remedies.code import Code, printed_code
from loadertune.remedies.costs import Costs, Sharing, StartCost
from loadertune.remedies.flags import Flag
from loadertune.results import Estimate, Finding, FindingKind, Settings, Trial, Workload


class Remedy(Protocol):
    """A few lines of set-up code that remove a cost which no DataLoader keyword reaches.

    A subclass must set `name`, `does` and `changes`, and have a printed.py in its folder. It must also give
    the search a reason to try it: `cures`, `is_needed`, `is_shown_by` or `is_speed_up`. Every other member
    has a default. A tuning uses the members in this order:

    1. `remedies.usable` asks whether the remedy may be offered at all.
    2. The search asks whether it is worth a trial.
    3. The cost model and the memory model ask what it would change.
    4. The snippet asks for its code, and a trial runs that code.
    5. The data checks read samples through that code.
    6. If it is part of the answer, the result asks for its notes.

    All of them are called many times, in a process that has not imported torch. They must be quick, and must
    keep no state. A wrapper that has to look at the dataset first subclasses `ProbedWrapper` instead.
    """

    # What the remedy is.

    name: str
    """Settings and result files know it by this name of lower-case letters, digits and hyphens."""

    does: str
    """Reports complete a sentence with this text, after the name: "imports torch once in the forkserver"."""

    changes: Literal["loading", "start", "shutdown"]
    """This is the phase of a loader's life that it acts on.

    A remedy that changes loading is blamed if the data changes. One that changes the start makes the search
    time the start of workers again.
    """

    @property
    def parameter(self) -> str:
        """The name of its parameter in a study. Remedies that share a parameter exclude each other."""
        return self.name

    @property
    def strength(self) -> bool | int:
        """The value that its parameter has in a trial that uses it."""
        return True

    # 1. May it be offered? `remedies.usable` asks this for each setting that the search considers.

    flag: Flag | None = None
    """A remedy that wraps the dataset is offered only if the user gave this option."""

    def why_useless(self, settings: Settings, workload: Workload) -> str | None:
        """Returns the reason that it has nothing to work on, or None if it has. `--debug` prints it."""
        if settings.num_workers == 0:
            return "it acts only on workers"
        return None

    def objection(self, workload: Workload) -> str | None:
        """Returns a sentence on why it would change this dataset's data, or None if it would not.

        A user who gave the remedy's `flag` sees that sentence.
        """
        return None

    tested_platforms: tuple[str, ...] | None = None
    """If it might change the data where it has never run, this names the platforms where it has.

    Its printed code must turn itself off on all others.
    """

    def is_tested_on(self, platform: str) -> bool:
        return self.tested_platforms is None or platform in self.tested_platforms

    def is_safe(self, settings: Settings, platform: str) -> bool:
        """Returns True if its code works beside these keywords on this `sys.platform`.

        It must not depend on `pin_memory`, which may stay the user's own. `exec` asks again before it
        applies an answer.
        """
        return self.is_tested_on(platform)

    # 2. Is it worth a trial? The search asks this each time that it chooses the next setting.

    is_speed_up: bool = False
    """If True, it needs no symptom, and is tried wherever `costs` promises a gain."""

    cures: str | None = None
    """A finding with this code stops ruling out the settings that have the remedy."""

    def is_needed(self, workload: Workload, start: StartCost) -> bool:
        """Returns True if its symptom shows before any trial with workers has run."""
        return self.cures in workload.curable

    def is_shown_by(self, trial: Trial, in_process: Trial | None) -> bool:
        """Returns True if its symptom shows in this trial with workers. `in_process` is a trial without."""
        return False

    has_common_symptom: bool = False
    """If True, `is_shown_by` leads to a trial only where the cost model also expects a gain."""

    has_a_timed_saving: bool = False
    """If True, its probe has timed what it saves. Beside another speed-up, it needs no trial without it."""

    # 3. What would it change? Each answer is a hopeful guess, until a trial with the remedy corrects it.

    def costs(self, costs: Costs, settings: Settings, workload: Workload, cores: float) -> Costs:
        """Returns the costs of a batch with the remedy, given those without it."""
        return costs

    def wanted_bytes(self, workload: Workload) -> int:
        """Returns the room in which it could keep all that it wants to. A hint gives `flag` that size."""
        return 0

    def warm_share(self, workload: Workload) -> float:
        """Returns the fraction of a later epoch's samples that it serves at the price of `Costs.warm`."""
        return 0.0

    def start_cost(self, start: StartCost, workload: Workload) -> StartCost:
        """Returns the cost of starting and stopping workers with the remedy, given that without it."""
        return start

    def sharing(self, sharing: Sharing, settings: Settings, workload: Workload) -> Sharing:
        """Returns `sharing` with the memory and the open files that the remedy takes or saves."""
        return sharing

    # 4. What is its code? The snippet asks this for each trial, and again when a result file is loaded.

    def code(self, settings: Settings, workload: Workload) -> list[Code]:
        """Returns the code to print. By default, that is printed.py in the remedy's folder."""
        return [printed_code(type(self).__module__)]

    suits_any_dataset: bool = False
    """If False, a wrapper is printed with a guard that keeps it off any dataset that was not checked."""

    libraries: tuple[str, ...] = ()
    """Those of these modules that the dataset imports are put in `workload.thread_controls`, for `code`."""

    changes_the_process: bool = False
    """If True, its code cannot be undone, so a trial process that ran it without workers is not reused."""

    # 5. Does it keep the data? The data checks ask this around each reading that has the remedy.

    def for_data_checks(self, workload: Workload) -> Workload | None:
        """Returns the workload that its code is written for while the data checks read through it.

        It returns None if samples that pass through it cannot be compared one by one. The checks then leave
        it out, so its probe must have shown that it keeps the data.
        """
        return workload

    may_cause: tuple[str, ...] = ()
    """It is blamed for findings with these codes, as well as for changed values."""

    # 6. What should the user know? The result asks this once.

    kinds: tuple[FindingKind, ...] = ()
    """These rows of the table of findings are declared in its folder, because only its notes use them."""

    def notes(self, workload: Workload) -> Iterable[Finding]:
        """Returns the notes to show beside an answer that has the remedy."""
        return ()

    def advice(self, workload: Workload, answer: Estimate, is_used: bool) -> Iterable[Finding]:
        """Returns what the user could do by hand. `is_used` is True if the answer has the remedy."""
        return ()
