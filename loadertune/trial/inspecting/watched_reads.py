"""Reads a few samples under a profiler, to see what a dataset does as it reads.

Source code does not show which branches run, or what a library calls. So `WatchedReads` reads each sample
once while it notes every call, and once more from another seed to see which fields are random. The wrappers'
probes draw their own conclusions from that record.
"""

import sys
from types import CodeType, FrameType
from typing import Any

from loadertune.analysis.source import is_library
from loadertune.trial import seeds
from loadertune.trial.inspecting import attributes
from loadertune.trial.inspecting.generator_resets import ResetWatcher
from loadertune.trial.reading import fields

Hashes = dict[str, int]  # The hash of each field of one sample.


def read_hashes(dataset: Any, keys: list[Any], seed: int) -> list[Hashes]:
    """Returns the hashes of these samples, read with seeded global generators that are then restored."""
    with seeds.seeded(seed):
        return [fields.hashes_of(dataset[key]) for key in keys]


class WatchedReads:
    """Reads the samples with these keys under a profiler, and records what the dataset did meanwhile."""

    def __init__(self, dataset: Any, keys: list[Any]) -> None:
        """Reads the samples at these indices twice, to see what code runs and which values are random."""
        self.dataset = dataset
        self.keys = keys
        self.samples: list[Hashes] = []
        self.ran: set[CodeType] = set()  # The Python code that ran, that of libraries included.
        self.native_calls: set[str] = set()  # The names of the functions written in C that were called.
        # For each of the user's methods that ran, this has the object in the dataset that was its `self`.
        self.selves: dict[CodeType, Any] = {}
        self.enclosed: dict[str, Any] = {}  # The variables that the user's closures share, by name.
        self.shared_file: str | None = None  # The name of an open file in which two samples called seek().

        self._resets = ResetWatcher()
        self._ids_of_parts = {id(part) for _, part in attributes.walk(dataset)}
        # For each file, this has the first sample that called its seek(). The file is kept, to pin its id.
        self._first_seeks: dict[int, tuple[Any, int]] = {}

        generators_before = seeds.fingerprint()
        state_before = attributes.state_of(dataset)
        with self._resets.watching():
            self._read_under_the_profiler()
        self.resets_a_generator = self._resets.saw_a_reset  # A read seeded or rewound a global generator.
        self.advanced = self._changed_since(state_before)  # The paths of counters and generators that moved.
        self.varying = self._fields_that_vary()  # The fields that have other values under another seed.
        # This is True if reading a sample draws random numbers.
        self.draws = bool(self.varying) or generators_before != seeds.fingerprint()

    def _read_under_the_profiler(self) -> None:
        """Reads and hashes each sample, while `_note_event` sees every call that the dataset makes."""
        users_profiler = sys.getprofile()
        for key in self.keys:
            sys.setprofile(self._note_event)
            try:
                sample = self.dataset[key]
            finally:
                sys.setprofile(users_profiler)
            self.samples.append(fields.hashes_of(sample))
        self._first_seeks.clear()

    def _changed_since(self, before: dict[str, str]) -> list[str]:
        """Returns the paths of the dataset's numbers and random generators that differ from `before`."""
        now = attributes.state_of(self.dataset)
        return [path for path in now if path in before and before[path] != now[path]]

    def _fields_that_vary(self) -> set[str]:
        """Reads the samples again from another seed, and returns the fields whose values then differ."""
        varying = set()
        again = read_hashes(self.dataset, self.keys, seed=1)
        for first, second in zip(self.samples, again, strict=True):
            for field in first:
                if first[field] != second.get(field):
                    varying.add(field)
        return varying

    def _note_event(self, frame: FrameType, event: str, called: Any) -> None:
        """The profile function, which Python calls for each call of a C function or a Python function."""
        if event == "c_call":
            self._note_native_call(called)
        elif event == "call":
            self._note_python_call(frame)

    def _note_native_call(self, called: Any) -> None:
        """Records a call of a C function, and notices if two samples call `seek()` on the same file."""
        name = getattr(called, "__name__", "")
        self.native_calls.add(name)
        self._resets.note_native_call(called)
        if name != "seek":
            return
        file = called.__self__
        this_sample = len(self.samples)
        _, first_sample = self._first_seeks.setdefault(id(file), (file, this_sample))
        if first_sample != this_sample:
            self.shared_file = str(getattr(file, "name", f"a {type(file).__name__}"))

    def _note_python_call(self, frame: FrameType) -> None:
        """Records the code that is called. For the user's code, it records its `self` and closure too."""
        code = frame.f_code
        self.ran.add(code)
        if is_library(code.co_filename):
            return
        variables = frame.f_locals
        if code.co_argcount > 0:
            first_argument = variables.get(code.co_varnames[0])
            if id(first_argument) in self._ids_of_parts and hasattr(first_argument, "__dict__"):
                self.selves[code] = first_argument
        for name in code.co_freevars:
            if name in variables:
                self.enclosed[name] = variables[name]
