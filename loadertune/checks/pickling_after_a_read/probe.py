"""Pickles a worker's copy of the dataset after some reads, and names what they made unpicklable."""

import pickle
from typing import Any

import numpy as np
import torch

from loadertune.analysis import objects
from loadertune.protocol.probing import FinishedPasses, Probe, ProbedFetch
from loadertune.trial.changes.used_state import UsedState
from loadertune.trial.failures import unpicklable_part
from loadertune.trial.inspecting import attributes
from loadertune.trial.inspecting.sample_state import attribute_names_in, is_shared

_LONGEST_CONTAINER = 10_000


class PicklingProbe(Probe):
    """Tries to pickle a worker's dataset after the worker has read from it."""

    def wants_last_pass(self, passes: FinishedPasses) -> bool:
        """Returns True, since the pickling is tried in an extra last pass, after the worker has read."""
        return True

    def in_last_pass(self, fetch: ProbedFetch) -> str | None:
        """Returns the path of an attribute that reading has set and that cannot be pickled, or None."""
        dataset = attributes.unwrapped(fetch.dataset)
        path = unpicklable_part({"": dataset, "collate_fn": fetch.collate_fn}, _dump_without_the_data)
        if path is None:
            return None
        # What never pickled, such as a lambda, is reported as `not-picklable`.
        used = UsedState(dataset, fetch.collate_fn)
        is_set_by_reading = not used.names_set_by_sample_code.isdisjoint(attribute_names_in(path))
        return path if is_set_by_reading else None


class _PicklerWithoutData(pickle.Pickler):
    """A pickler that tests whether an object can be pickled, and skips its bulk data."""

    def persistent_id(self, thing: Any) -> str | None:
        """Returns a placeholder for large data and for shared objects, so that they are not pickled.

        Large data is slow to pickle, and a shared object pickles only while a process is being started.
        """
        is_data = isinstance(thing, torch.Tensor | np.ndarray)
        if is_data or is_shared(thing) or objects.stored_length(thing) > _LONGEST_CONTAINER:
            return "left out"
        return None


def _dump_without_the_data(thing: Any, file: Any) -> None:
    """Pickles an object into a file, but leaves out tensors, arrays and long containers."""
    _PicklerWithoutData(file).dump(thing)
