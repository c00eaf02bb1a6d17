"""Decides which DataLoader keywords an answer sets, and which of them differ from the user's call.

The recommended `Settings` alone do not say that. Pinning may not have been measured, the call may take only
some keywords, and torch refuses several of them when there are no workers.
"""

from dataclasses import dataclass
from functools import cached_property

from loadertune import frameworks
from loadertune.answer import set_up
from loadertune.answer.names import Names
from loadertune.frameworks.base import Framework
from loadertune.remedies.code import Code
from loadertune.results import DEFAULT_PREFETCH, KEYWORDS, Settings, Workload

Value = int | bool | str | None

# Torch accepts no other values for these keywords when there are no workers.
WITHOUT_WORKERS: dict[str, Value] = {
    "multiprocessing_context": None,
    "persistent_workers": False,
    "prefetch_factor": None,
}


@dataclass(frozen=True)
class Answer:
    """The settings for one call in the user's code, which may build several loaders."""

    settings: Settings
    workloads: tuple[Workload, ...]  # There is one for each loader that the call builds.
    names: Names = Names()
    can_pin: bool = False  # True if the tuning is known to have had a device that pins memory.

    @property
    def workload(self) -> Workload:
        """The first loader's workload, which holds the facts about the call itself."""
        return self.workloads[0]

    @property
    def framework(self) -> Framework:
        """The framework whose call takes the answer. That is plain PyTorch if there is no other."""
        return frameworks.named(self.workload.framework)

    @property
    def is_a_change(self) -> bool:
        """True if some loader of the call has other settings now."""
        return any(workload.baseline != self.settings for workload in self.workloads)

    @property
    def decides_pinning(self) -> bool:
        """True if the answer sets `pin_memory`. Without a device to measure it with, it stays the user's."""
        if self.workload.pins_untimed:
            return False
        # Settings have `pin_memory` only where a device can pin, so they show that there was one too.
        return self.can_pin or self.settings.pin_memory or self.workload.baseline.pin_memory

    @property
    def keywords(self) -> dict[str, Value]:
        """Every keyword that the answer decides, with a value that torch accepts.

        The user's own value stays for any keyword that is missing.
        """
        keywords = {}
        for name, value in _values_of(self.settings).items():
            if self._decides(name):
                keywords[name] = value
        if self._clears_timeout:
            keywords["timeout"] = 0
        return keywords

    def changes_from(self, *starts: Settings) -> dict[str, Value]:
        """Returns the keywords that the call must be given, if its loaders now have the settings `starts`."""
        changes = {}
        for name, value in self.keywords.items():
            for start in starts:
                if self._values_if_unchanged(name, start) != {value}:
                    changes[name] = value
        return changes

    @cached_property
    def codes(self) -> list[Code]:
        """The pieces of extra code, such as lines of a worker_init_fn, that these settings need."""
        return set_up.codes_of(self.settings, self.workload)

    @property
    def init_worker(self) -> str | None:
        """The name of the answer's worker_init_fn, if it has one."""
        if any(code.in_worker for code in self.codes):
            return self.names.init_worker
        return None

    @property
    def wrap_dataset(self) -> str | None:
        """The name of the answer's function that wraps the dataset, if it has one."""
        if any(code.wrapping for code in self.codes):
            return self.names.wrap_dataset
        return None

    def _decides(self, name: str) -> bool:
        """Returns True if the answer sets this keyword, and False if the user's own value stays."""
        if not self.workload.accepts(name):
            return False
        if name == "pin_memory":
            return self.decides_pinning
        if name == "in_order":
            # Torch has this keyword only from 2.6, so it is left out unless it changes.
            return any(workload.baseline.in_order != self.settings.in_order for workload in self.workloads)
        if name == "persistent_workers" and self.settings.num_workers > 0:
            # Some loader classes keep their workers by themselves, and must not be asked to as well.
            return not self.workload.workers_persist
        return True

    @property
    def _clears_timeout(self) -> bool:
        """True if the user's timeout has to go, since torch refuses one without workers.

        A framework that takes its settings as fields of an object, as the Hugging Face Trainer does, is given
        no `timeout`.
        """
        if self.settings.num_workers > 0 or self.framework.has_settings_object:
            return False
        return any(workload.own_timeout for workload in self.workloads)

    def _values_if_unchanged(self, name: str, start: Settings) -> set[Value]:
        """Returns the values that a keyword may have if the user's call gets only the new `num_workers`.

        `start` is the loader's settings before that change. The keyword need not be written into the call if
        the only possible value is the recommended one.
        """
        value = _values_of(start).get(name)
        if self.settings.num_workers == 0:
            return {value}
        if name == "prefetch_factor" and start.num_workers == 0:
            return {DEFAULT_PREFETCH}
        if name == "multiprocessing_context":
            new_default = self.workload.default_context_of(self.settings)
            if start.num_workers == 0:
                return {new_default}
            if value == self.workload.default_context_of(start):
                # We cannot tell whether the call names this start method or leaves it to the default.
                return {value, new_default}
        return {value}


def _values_of(settings: Settings) -> dict[str, Value]:
    """Returns the value of every tuned keyword, in a combination that torch accepts."""
    values = {keyword.name: getattr(settings, keyword.name) for keyword in KEYWORDS}
    if settings.num_workers == 0:
        values.update(WITHOUT_WORKERS)
    return values


def literal(value: Value, quote: str = '"') -> str:
    """Returns a keyword's value as Python source."""
    if isinstance(value, str):
        return f"{quote}{value}{quote}"
    return repr(value)
