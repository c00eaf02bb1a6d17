"""What a check can record and judge. It overrides only the methods that its hazard needs."""

import contextlib
from collections.abc import Callable, Iterable
from typing import Any, Protocol

from loadertune.checks.comparing.indexed import IndexedComparison
from loadertune.checks.comparing.streams import StreamComparison
from loadertune.model.reading import Evidence, Reading
from loadertune.results import Ban, Finding, Trial, Workload

Attributes = Callable[[], Iterable[tuple[str, Any]]]  # the dataset's, nested ones too, with their paths


class Check(Protocol):
    code: str
    symptom_of: str | None = None  # where that code is found, this one goes unsaid
    is_about_data: bool = True  # that one rank gets

    @property
    def name(self) -> str:
        """Unique, where several checks may share a code."""
        return type(self).__name__

    def record(self, attributes: Attributes) -> contextlib.AbstractContextManager[list[str]]:
        """Runs in the trial process while workers read. The list ends up in `Reading.records[name]`."""
        return contextlib.nullcontext([])

    def judge_record(self, reading: Reading) -> Iterable[Finding]:
        """A finding here ends the judging, and explains a reading that failed."""
        return ()

    def judge_indexed(self, comparison: IndexedComparison) -> Iterable[Finding]:
        """What workers read from a map-style dataset."""
        return ()

    def judge_stream(self, comparison: StreamComparison) -> Iterable[Finding]:
        return ()

    def judge_ranks(self, reading: Reading, reference: Reading) -> Iterable[Finding]:
        """What all ranks' workers read from a stream. A finding here ends the judging."""
        return ()

    def judge_references(self, evidence: Evidence, workload: Workload) -> Iterable[Finding]:
        """What was read without workers."""
        return ()

    def judge_trials(self, trials: list[Trial], workload: Workload, known: set[str]) -> Iterable[Finding]:
        """Timed epochs, which are longer than any reading. `known` has the codes found so far."""
        return ()

    def problem(self, message: str, *bans: Ban) -> Finding:
        """The message says the cure in words: we cannot run a change to the user's code."""
        return Finding(self.code, message, "problem", bans=bans)
