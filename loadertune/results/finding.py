"""A finding is a problem or a note for the user. Its bans say which settings it rules out."""

from dataclasses import dataclass
from typing import Literal

from loadertune.results.settings import CONTEXTS, Context, Settings


@dataclass(frozen=True)
class Ban:
    """A region of the search space. By default, every setting with workers."""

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


NO_WORKERS = Ban(min_workers=0, max_workers=0)
RANK_LOST = "rank-lost"


@dataclass(frozen=True)
class Finding:
    code: str
    message: str
    level: Literal["problem", "note"] = "note"
    fix: str = ""  # a command or a traceback, shown as typed. Never code that was not run
    bans: tuple[Ban, ...] = ()
    speedup_if_fixed: float | None = None
    details: str = ""  # such as a profile; the short screen leaves it out

    def rules_out(self, settings: Settings) -> bool:
        return any(ban.covers(settings) for ban in self.bans)


def device_busy(why: str) -> Finding:
    message = (
        f"{why}, so no batch was copied to it and pin_memory was not searched. Tune again when it is free,"
        " or name another with --device."
    )
    return Finding("device-busy", message, "problem")
