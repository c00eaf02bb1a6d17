"""Everything that belongs to the tuning of one loader. The stages fill it in, and the decision reads it."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from loadertune.options import Options
from loadertune.protocol.reading import TimeSpent
from loadertune.remedies import could_change_the_data
from loadertune.results import Machine, Settings, Workload
from loadertune.search.racing.race import Race
from loadertune.search.runner import TrialRunner
from loadertune.supervisor.data_checks import DataChecks
from loadertune.supervisor.processes.pool import ProcessPool

if TYPE_CHECKING:
    from loadertune.search.study import Search


@dataclass(eq=False)
class LoaderTuning:
    """The state of one loader's tuning: its processes, measurements, data checks, study and race."""

    options: Options
    pool: ProcessPool
    runner: TrialRunner
    checks: DataChecks
    search: "Search"
    secrets: list[str]  # No saved message may repeat these texts.
    # True if the race will feed a script's own loop, which leaves no use for a race with the stand-in step.
    awaits_real_steps: bool = False
    # The search's winner so far, once its data has passed the checks.
    winner: Settings | None = None
    race: Race | None = None
    # A script's run also has these seconds, which no settings of this loader's line can change.
    other_seconds: float = 0.0
    time_spent: TimeSpent = field(default_factory=TimeSpent)

    @property
    def workload(self) -> Workload:
        """The training run to optimise for, with all that is known so far about its data and its step."""
        return self.runner.log.workload

    @property
    def baseline(self) -> Settings:
        """The user's own settings, which any answer is compared with."""
        return self.workload.baseline

    @property
    def machine(self) -> Machine:
        """The machine that the tuning runs on. With several ranks, it is that of rank 0."""
        return self.runner.constraints.nodes[0].machine

    def allows(self, settings: Settings) -> bool:
        """Returns True if no detected problem, option or limit of the machine rules these settings out."""
        return self.runner.constraints.allows(settings)

    def was_checked(self, settings: Settings, was_timed: bool = False) -> bool:
        """Returns True if the data was compared with loading without workers, under settings like these.

        For a map-style dataset, a check with several workers holds for any count. An IterableDataset may
        split wrongly at one count only, so it needs a check at that very count, or else a timed trial there
        (`was_timed`). The user's own settings, and any that cannot change the data, always count as checked.
        """
        if not could_change_the_data(settings) or settings == self.baseline:
            return True
        evidence = self.checks.evidence
        if not any(reference.passes for reference in evidence.references):
            return False
        counts = {settings.num_workers}
        if settings.num_workers > 0 and (was_timed or not self.workload.stream):
            checked_counts = [reading.settings.num_workers for reading in evidence.readings]
            counts |= {count for count in checked_counts if count > 1}
        equivalents = [settings.but(num_workers=count) for count in counts]
        return any(evidence.reading_of(equivalent, self.workload) for equivalent in equivalents)

    def check_late(self, settings: Settings) -> bool:
        """Returns True if these settings pass the data checks. It is for use after this loader's search.

        If they were not checked yet, it starts a child process for that, and stops it again.
        """
        if self.allows(settings) and not self.was_checked(settings):
            self.checks.ensure_a_reference()
            self.checks.verify(settings)
            self.pool.close()
        return self.allows(settings) and self.was_checked(settings)
