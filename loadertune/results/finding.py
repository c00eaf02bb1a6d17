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
    """A region of the search space. By default, every setting with workers.

    This is a diagnostic, whose fields are not promised to programs.
    """

    min_workers: int = 1
    max_workers: int | None = None
    contexts: tuple[Context, ...] = CONTEXTS
    persistent: bool | None = None
    min_prefetch: int = 1
    pinned: bool = False  # only with pin_memory
    remedies: tuple[str, ...] = ()  # only with all of these
    unless_remedy: str | None = None
    unless_workers: int | None = None

    def covers(self, settings: Settings) -> bool:
        workers = settings.num_workers
        return (
            self.min_workers <= workers
            and (self.max_workers is None or workers <= self.max_workers)
            and workers != self.unless_workers
            and (not workers or settings.multiprocessing_context in self.contexts)
            and self.persistent in (None, settings.persistent_workers)
            and settings.prefetch_factor >= self.min_prefetch
            and (settings.pin_memory or not self.pinned)
            and set(self.remedies) <= set(settings.remedies)
            and self.unless_remedy not in settings.remedies
        )

    def sparing(self, settings: Settings) -> "Ban":
        """Returns a ban that leaves these settings' count of workers out, if this one covers them."""
        if not self.covers(settings):
            return self
        return replace(self, unless_workers=settings.num_workers)


NO_WORKERS = Ban(min_workers=0, max_workers=0)


@dataclass(frozen=True)
class Finding:
    code: str
    message: str
    level: Level = "note"
    fix: str = ""  # a command or a traceback, shown as typed. Never code that was not run
    bans: tuple[Ban, ...] = ()
    speedup_if_fixed: float | None = None
    details: str = ""  # such as a profile; the short screen leaves it out

    def rules_out(self, settings: Settings) -> bool:
        return any(ban.covers(settings) for ban in self.bans)


class Section(enum.Enum):
    """The tables of docs/findings.md."""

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
    # Findings with these codes are only its symptoms, where they show under settings that it rules out.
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
        """Makes a finding of this kind. `fix` is a command or a traceback, and is shown as typed."""
        return Finding(self.code, message, level=level or self.level, fix=fix, bans=tuple(bans))

    def matches(self, finding: Finding) -> bool:
        return finding.code == self.code

    def first_in(self, findings: Iterable[Finding]) -> Finding | None:
        for finding in findings:
            if self.matches(finding):
                return finding
        return None
