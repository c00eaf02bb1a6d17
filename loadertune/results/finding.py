"""A finding is a problem or a note for the user. Its bans say which settings it rules out.

A `Finding` is saved with a result. A `FindingKind` is never saved: it holds what is true of every finding
with one code, and is a row of the table in loadertune/findings/table.py.
"""

import enum
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Literal

from loadertune.results.settings import CONTEXTS, Context, Settings

Level = Literal["problem", "note"]


@dataclass(frozen=True)
class Ban:
    """A set of DataLoader settings that a finding rules out. By default, it is all that have workers.

    Each field is a condition, and settings are ruled out if they meet them all. This is a diagnostic, whose
    fields are not promised to programs.
    """

    min_workers: int = 1
    max_workers: int | None = None
    contexts: tuple[Context, ...] = CONTEXTS
    # If this is set, only settings with this `persistent_workers` are ruled out.
    persistent: bool | None = None
    min_prefetch: int = 1
    pinned: bool = False  # If this is True, only settings with `pin_memory` are ruled out.
    remedies: tuple[str, ...] = ()  # Only settings that have all of these remedies are ruled out.
    unless_remedy: str | None = None  # Settings that have this remedy are not ruled out.
    unless_workers: int | None = None  # Settings with exactly this many workers are not ruled out.

    def covers(self, settings: Settings) -> bool:
        """Return True if this ban rules the settings out."""
        workers = settings.num_workers
        if workers < self.min_workers or workers == self.unless_workers:
            return False
        if self.max_workers is not None and workers > self.max_workers:
            return False
        if workers > 0 and settings.multiprocessing_context not in self.contexts:
            return False
        if self.persistent is not None and self.persistent != settings.persistent_workers:
            return False
        if settings.prefetch_factor < self.min_prefetch:
            return False
        if self.pinned and not settings.pin_memory:
            return False
        if self.unless_remedy in settings.remedies:
            return False
        return set(self.remedies) <= set(settings.remedies)

    def except_worker_count_of(self, settings: Settings) -> "Ban":
        """Return this ban, with an exception for these settings' worker count if it rules them out."""
        if not self.covers(settings):
            return self
        return replace(self, unless_workers=settings.num_workers)


NO_WORKERS = Ban(min_workers=0, max_workers=0)


@dataclass(frozen=True)
class Finding:
    """A problem or a note about the user's data or machine, and the settings that it rules out."""

    code: str
    message: str
    level: Level = "note"
    fix: str = ""  # A command or a traceback, which is shown as typed. It is never code that was not run.
    bans: tuple[Ban, ...] = ()
    speedup_if_fixed: float | None = None  # How many times faster the run could be without the bans.
    details: str = ""  # Further text, such as a profile, which the short screen leaves out.

    def rules_out(self, settings: Settings) -> bool:
        """Return True if any of this finding's bans covers the settings."""
        return any(ban.covers(settings) for ban in self.bans)


class Section(enum.Enum):
    """The groups of finding codes. Each value is the heading of one table in docs/findings.md."""

    DATA = "The data would change"
    HARM = "Workers would harm the run"
    RANKS = "Between ranks"
    SCRIPT = "In a script or a notebook"
    FAILURE = "A trial failed"
    MACHINE = "The machine is the limit"
    NOTE = "Nothing is wrong, but"
    BOTTLENECK = "What limits the loader"


@dataclass(frozen=True, kw_only=True)
class FindingKind:
    """One finding code, how loadertune treats it, and what the manual says about it."""

    code: str

    # These four make its row in docs/findings.md. The texts are Markdown, and fill one cell each.
    section: Section
    meaning: str
    rules_out: str = ""
    fix: str = ""

    # Its findings have this level, unless `finding()` is given another.
    level: Level = "note"
    # True if `--allow` takes the code. That suits a change to what training gets, but not a failure to run.
    may_be_allowed: bool = False
    # False if a note of this kind asks nothing of the user, so that only `--details` shows it.
    is_urgent: bool = True
    # True for a fault in one rank's data. Settings that only such faults rule out are still timed,
    # to say what a fix would gain.
    is_about_data: bool = False
    # A finding with one of these codes is only a symptom of this kind, if this kind rules out its settings.
    explains: tuple[str, ...] = ()
    # True if it rules out spawn and forkserver, which leaves macOS and Windows without workers.
    leaves_only_fork: bool = False
    # True if it holds for all of a script's loaders alike, so that a report does not repeat it for each.
    is_about_the_tuning: bool = False

    def finding(
        self,
        message: str,
        *,
        bans: Iterable[Ban] = (),
        fix: str = "",
        level: Level | None = None,
    ) -> Finding:
        """Return a finding with this code. `fix` is a command or a traceback, and is shown as typed."""
        return Finding(self.code, message, level=level or self.level, fix=fix, bans=tuple(bans))

    def matches(self, finding: Finding) -> bool:
        """Return True if the finding has this kind's code."""
        return finding.code == self.code

    def first_in(self, findings: Iterable[Finding]) -> Finding | None:
        """Return the first of the findings that has this kind's code, or None if none has."""
        for finding in findings:
            if self.matches(finding):
                return finding
        return None
