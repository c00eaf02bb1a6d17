"""The base class of the checks."""

from collections.abc import Iterable
from typing import Any

from loadertune.checks.comparing.indexed import IndexedComparison
from loadertune.checks.comparing.streams import StreamComparison
from loadertune.findings.data import UNVERIFIED
from loadertune.protocol.probing import Probe
from loadertune.protocol.reading import Evidence, Reading
from loadertune.results import Ban, Failure, Finding, FindingKind, Settings, Trial, Workload


def unverified(doubt: str, workload: Workload, min_workers: int) -> Finding:
    """Returns an `unverified` finding, for worker counts that could not be shown to be safe.

    `doubt` says what is unknown. The finding rules out `min_workers` or more, except the count that the user
    has now. A user who has several workers keeps exactly that count, since one worker may change the data
    too.
    """
    own_workers = workload.baseline.num_workers
    if own_workers > 1:
        min_workers = 1
    ban = Ban(min_workers=min_workers, unless_workers=own_workers)
    return UNVERIFIED.finding(f"Data unverified: {doubt}.", bans=[ban])


class Check:
    """Detects one hazard. A subclass sets `kind`, and overrides only the methods that its hazard needs.

    A *reading* is a few short passes over the dataset with workers, in which the samples are hashed. A
    *reference* is a reading without workers. A *stream* is an IterableDataset, and a worker's *share* is the
    part of the stream that the worker yields. A check's methods are called at these moments:

        when                             process          methods
        ----                             -------          -------
        the dataset has been built       trial process    make_probe, judge_hazard, judge_open_files
        all ranks have built theirs      supervisor       judge_batch_counts
        before a reading                 supervisor       wants_probe
        during that reading              trial process    make_probe, and then see `Probe`
        after every reading              supervisor       judge_measurement, judge_ranks, judge_indexed or
                                                          judge_stream, explain_other_ranks, judge_evidence
        the answer is chosen             supervisor       doubt
        after every timed trial          supervisor       judge_trials
        a reading or a trial failed      supervisor       explain_failure

    All the evidence is judged anew whenever more has come in, so a check keeps no state, and may be asked
    about one reading many times. Findings with the same code are then merged into one.

    The supervisor never imports torch, so neither may a check's module. Only its probe.py may.
    """

    # This is the check's row in the table of findings: its code, its treatment, and its text in the manual.
    kind: FindingKind
    # The probe's experiment takes about as long as this many passes, each of which starts a process.
    extra_passes = 0
    # True if a fault that `judge_measurement` finds makes the reading's samples meaningless. The samples are
    # then not compared, and if the reading failed, the fault counts as the reason.
    spoils_the_reading = False
    # These words say what the faulty workers do. They continue the sentence "Workers that are forked too late
    # ...".
    effect = ""
    # True if the probe's `find_hazard` only reads the dataset's source, to guess what a training script would
    # do. It then runs once, and only if there is no script to look at. What it finds cancels no reading.
    stands_in_for_the_script = False

    @property
    def name(self) -> str:
        """The name of the check's class. It identifies the check, since several may share a finding code."""
        return type(self).__name__

    @property
    def kinds(self) -> tuple[FindingKind, ...]:
        """The rows that the check adds to the table of findings."""
        return (self.kind,)

    def problem(self, message: str, *bans: Ban) -> Finding:
        """Returns a finding of this check's kind, which rules out the settings that `bans` cover.

        The message should describe the fix in words and not as code, since we cannot test a change to the
        user's code.
        """
        return self.kind.finding(message, bans=bans)

    # The next four methods are for a check that takes a measurement of its own.

    def wants_probe(self, settings: Settings, evidence: Evidence, workload: Workload) -> bool:
        """Returns True if the check's probe should measure during the next reading, with these settings.

        A reading is a few short passes over the dataset, in which the samples are hashed. This is asked only
        about readings with workers. A reading that also times a worker's start has no probes, since importing
        them would slow that start.
        """
        return False

    def make_probe(self) -> Probe | None:
        """Returns a new probe, which takes this check's measurement in the processes that have the dataset.

        Import probe.py inside this method. It may import torch, which the supervising process must not do.
        """
        return None

    def judge_measurement(
        self, measurement: Any, settings: Settings, workload: Workload
    ) -> Iterable[Finding]:
        """Returns findings for what the check's probe measured on one rank, under these settings.

        `measurement` is what `Probe.experiment` returned, or if that is None, what `after_reading` did.
        """
        return ()

    def judge_hazard(self, hazard: Any) -> Iterable[Finding]:
        """Returns findings for what `Probe.find_hazard` found in the dataset before any worker started.

        A finding cancels the coming passes with workers, unless `stands_in_for_the_script` is set.
        """
        return ()

    # The next five methods judge the hashed samples.

    def judge_indexed(self, comparison: IndexedComparison) -> Iterable[Finding]:
        """Returns findings from comparing one rank's map-style samples, with workers and without."""
        return ()

    def judge_stream(self, comparison: StreamComparison) -> Iterable[Finding]:
        """Returns findings from comparing an IterableDataset's samples, with workers and without.

        The samples of all ranks are taken together.
        """
        return ()

    def judge_ranks(self, reading: Reading, reference: Reading) -> Iterable[Finding]:
        """Returns findings from comparing the samples that different ranks get from an IterableDataset.

        `reading` was made with workers, and `reference` without. After a finding here, `judge_stream` is not
        called.
        """
        return ()

    def judge_evidence(self, evidence: Evidence, workload: Workload) -> Iterable[Finding]:
        """Returns findings from all the measurements together, as opposed to one pass with workers.

        Examples are faults that show without workers, and the outcome of a probe's experiment.
        """
        return ()

    def doubt(self, settings: Settings, evidence: Evidence, workload: Workload) -> str | None:
        """Returns a clause on what is still unverified about the data under these settings, or None.

        This is asked once the settings have been chosen, so that the user learns what could not be checked.
        """
        return None

    # The next three methods judge what is known without a reading.

    def judge_open_files(self, paths: list[str]) -> Iterable[Finding]:
        """Returns findings for the attributes that were open files in an object passed to `tune()`.

        The copy of the dataset that loadertune reads has them closed, so its samples cannot show their
        effect.
        """
        return ()

    def judge_batch_counts(self, counts: list[int]) -> Iterable[Finding]:
        """Judges the number of batches in each rank's epoch. `counts` is in the order of the ranks."""
        return ()

    def judge_trials(self, trials: list[Trial], workload: Workload, known: set[str]) -> Iterable[Finding]:
        """Judges timed epochs, which are longer than any reading. `known` has the codes found so far."""
        return ()

    # The last two methods name the real cause of a symptom. The first check that names one is used.

    def explain_failure(self, settings: Settings, failure: Failure) -> Finding | None:
        """Returns the finding to report in place of this failure, if the check's hazard caused it."""
        return None

    def explain_other_ranks(self, settings: Settings, finding: Finding) -> Finding | None:
        """Returns the finding to report in place of one that only ranks other than 0 have, or None."""
        return None
