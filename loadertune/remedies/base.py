"""The interface between a remedy and the rest of loadertune.

Nothing outside a remedy's folder knows it by name. The search, the data checks, the memory model and the
snippet each loop over the remedies and ask the questions below.
"""

from collections.abc import Iterable
from typing import Literal, Protocol

from loadertune.remedies.code import Code, printed_code
from loadertune.remedies.costs import Costs, Sharing, StartCost
from loadertune.remedies.flags import Flag
from loadertune.results import Finding, FindingKind, Settings, Trial, Workload


class Remedy(Protocol):
    """A few lines of set-up code that remove a cost which no DataLoader keyword reaches.

    A subclass must set `name`, `does` and `changes`, and have a printed.py in its folder. It must also give
    the search a reason to try it: `cures`, `is_needed`, `symptom_shows_in` or `is_speed_up`. Every other
    member has a default, and a typical remedy overrides two or three. `private_descriptors/` is an example.

    A tuning takes a remedy through six stages, and the members below are grouped in the same order:

    1. Filtering. `remedies.usable` drops a remedy that is not allowed, is useless or is unsafe.
       It uses `flag`, `why_useless`, `objection` and `is_safe`.
    2. Searching. The search gives the remedy a parameter in the study, and decides whether it is worth
       a trial. It uses `is_speed_up`, `cures`, `is_needed` and `symptom_shows_in`.
    3. Predicting. The cost model and the memory model estimate a run with the remedy.
       They use `costs`, `start_cost` and `sharing`.
    4. Printing. The snippet is built from `code`, and a trial runs that very snippet.
    5. Checking. The data checks read samples through the snippet, as `for_data_checks` adjusts it.
    6. Reporting. If the remedy is part of the answer, the result shows its `notes`.

    Stages 1 to 5 repeat for each setting that is considered. They run in the supervisor, which has not
    imported torch. So the methods must be quick, and must keep no state. A remedy that has to look at the
    dataset first subclasses `ProbedWrapper`, and one that keeps data subclasses `Cache`.
    """

    # Every remedy sets these three.

    name: str
    """Settings and result files know the remedy by this name of lower-case letters, digits and hyphens."""

    does: str
    """Reports complete a sentence with this text, after the name: "imports torch once in the forkserver"."""

    changes: Literal["loading", "start", "shutdown"]
    """This is the phase of a loader's life that the remedy acts on.

    A remedy that changes loading is blamed if the data changes. One that changes the start makes the search
    time the start of workers again.
    """

    # 1. Filtering: may the remedy be used? `remedies.usable` asks this for each setting that is considered.

    flag: Flag | None = None
    """A remedy that wraps the dataset is offered only if the user gave this option, such as `--wrap`."""

    tested_platforms: tuple[str, ...] | None = None
    """A remedy that might change the data on an untested platform names the tested ones here.

    Its printed code must turn itself off on all others.
    """

    def why_useless(self, settings: Settings, workload: Workload) -> str | None:
        """Returns the reason that the remedy could gain nothing here, for `--debug`, or else None."""
        if settings.num_workers == 0:
            return "it acts only on workers"
        return None

    def objection(self, workload: Workload) -> str | None:
        """Returns a sentence on why the remedy would change this dataset's data, or None if it would not.

        A user who gave the remedy's `flag` sees that sentence.
        """
        return None

    def is_safe(self, settings: Settings, platform: str) -> bool:
        """Returns True if the remedy's code works beside these keywords on this `sys.platform`.

        The result must not depend on `pin_memory`, which may stay the user's own. `loadertune exec` calls
        this again before it applies an answer.
        """
        return self.tested_platforms is None or platform in self.tested_platforms

    # 2. Searching: is the remedy worth a trial? The search asks this each time that it chooses a setting.

    is_speed_up: bool = False
    """If True, the remedy needs no symptom, and is tried wherever `costs` promises a gain."""

    cures: str | None = None
    """A finding with this code does not rule out the settings that have the remedy."""

    has_common_symptom: bool = False
    """If True, `symptom_shows_in` leads to a trial only where the cost model also expects a gain."""

    has_a_timed_saving: bool = False
    """If True, a probe has timed the remedy's saving. Another speed-up then needs no trial without it."""

    @property
    def parameter(self) -> str:
        """The name of the remedy's parameter in the Optuna study. Remedies that share one are exclusive."""
        return self.name

    @property
    def strength(self) -> bool | int:
        """The value of the remedy's study parameter in a trial that uses the remedy."""
        return True

    def is_needed(self, workload: Workload, start: StartCost) -> bool:
        """Returns True if the problem that the remedy fixes is evident before any trial with workers.

        `start` is the cost of starting and stopping workers. By default, a remedy is needed if the data
        checks have reported the finding that it `cures`.
        """
        return self.cures in workload.curable

    def symptom_shows_in(self, trial: Trial, in_process: Trial | None) -> bool:
        """Returns True if this timed trial with workers shows the problem that the remedy fixes.

        `in_process` is a trial without workers to compare with, if one has run.
        """
        return False

    # 3. Predicting: what would the remedy change? Each estimate is optimistic, until a trial corrects it.

    def costs(self, costs: Costs, settings: Settings, workload: Workload, cores: float) -> Costs:
        """Returns the predicted costs of a batch with the remedy, given the costs without it."""
        return costs

    def start_cost(self, start: StartCost, workload: Workload) -> StartCost:
        """Returns the cost of starting and stopping workers with the remedy, given the cost without it."""
        return start

    def sharing(self, sharing: Sharing, settings: Settings, workload: Workload) -> Sharing:
        """Returns `sharing`, updated with the memory and the open files that the remedy takes or saves."""
        return sharing

    def wanted_bytes(self, workload: Workload) -> int:
        """Returns the bytes that a cache needs for the whole dataset, to suggest a size for `--cache`."""
        return 0

    def warm_share(self, workload: Workload) -> float:
        """Returns the fraction of a later epoch's samples that a cache serves, at the cost `Costs.warm`."""
        return 0.0

    # 4. Printing: what is the remedy's code? The snippet asks this for each trial, and when a result loads.

    suits_any_dataset: bool = False
    """If False, a wrapper is printed with a guard that keeps it off any dataset that was not checked."""

    libraries: tuple[str, ...] = ()
    """Those of these modules that the dataset imports are put in `workload.thread_controls`, for `code`."""

    changes_the_process: bool = False
    """If True, the code cannot be undone, so a trial process that ran it without workers is not reused."""

    def code(self, settings: Settings, workload: Workload) -> list[Code]:
        """Returns the remedy's code for the user to paste. By default, that is printed.py in its folder."""
        return [printed_code(type(self).__module__)]

    # 5. Checking: does the remedy keep the data? The data checks ask this for each reading that has it.

    may_cause: tuple[str, ...] = ()
    """The remedy is blamed for findings with these codes, as well as for changed values."""

    def for_data_checks(self, workload: Workload) -> Workload | None:
        """Returns the description of the job from which the data checks build the remedy's code.

        A cache, for example, asks for less memory there. It returns None if samples that pass through the
        remedy cannot be compared one by one. The checks then leave the remedy out, so its probe.py must have
        shown that it keeps the data.
        """
        return workload

    # 6. Reporting: what should the user know? The result asks this once.

    kinds: tuple[FindingKind, ...] = ()
    """These rows of the table of findings are declared in the remedy's folder, since only it uses them."""

    def notes(self, workload: Workload) -> Iterable[Finding]:
        """Returns the notes to show beside an answer that has the remedy."""
        return ()
