"""Reads a few samples, and notes which code ran and whether it drew random numbers."""

import pickle
import sys
from types import CodeType, FrameType
from typing import Any

from loadertune.execution.trial_process import attributes, fields, seeds
from loadertune.execution.trial_process.tracebacks import is_library

Hashes = dict[str, int]


def read(dataset: Any, keys: list[Any], seed: int) -> list[Hashes]:
    with seeds.seeded(seed):
        return [fields.hashes_of(dataset[key]) for key in keys]


def _global_generators() -> bytes:
    python, numpy, pytorch = seeds.states()
    return pickle.dumps((python, numpy, pytorch.numpy()))


class Watched:
    def __init__(self, dataset: Any, keys: list[Any]) -> None:
        self.dataset, self.keys = dataset, keys
        self.ran: set[CodeType] = set()
        self.native_calls: set[str] = set()
        self.selves: dict[CodeType, Any] = {}  # of the user's methods that ran on a part of the dataset
        self.enclosed: dict[str, Any] = {}  # the variables that the user's closures share
        self.shared_file: str | None = None  # in which more than one sample seeks
        self._sought: dict[int, tuple[Any, int]] = {}  # each file, and the first sample that did
        self._parts = {id(part) for _, part in attributes.walk(dataset)}
        generators, own, profiler = _global_generators(), attributes.state_of(dataset), sys.getprofile()
        self.samples: list[Hashes] = []
        for key in keys:
            sys.setprofile(self._note)
            try:
                sample = dataset[key]
            finally:
                sys.setprofile(profiler)
            self.samples.append(fields.hashes_of(sample))
        self._sought.clear()
        self.advanced = [
            path for path, now in attributes.state_of(dataset).items() if own.get(path, now) != now
        ]
        again = read(dataset, keys, seed=1)
        pairs = zip(self.samples, again, strict=True)
        self.varying = {field for one, other in pairs for field in one if one[field] != other.get(field)}
        self.draws = generators != _global_generators() or bool(self.varying)

    def _note(self, frame: FrameType, event: str, called: Any) -> None:
        code = frame.f_code
        if event == "c_call":
            self.native_calls.add(name := getattr(called, "__name__", ""))
            if name == "seek":
                file, sample = called.__self__, len(self.samples)
                if self._sought.setdefault(id(file), (file, sample))[1] != sample:
                    self.shared_file = str(getattr(file, "name", f"a {type(file).__name__}"))
        elif event == "call":
            self.ran.add(code)
            if not is_library(code.co_filename):
                variables = frame.f_locals
                first = variables.get(code.co_varnames[0]) if code.co_argcount else None
                if id(first) in self._parts and hasattr(first, "__dict__"):
                    self.selves[code] = first
                self.enclosed |= {name: variables[name] for name in code.co_freevars if name in variables}
