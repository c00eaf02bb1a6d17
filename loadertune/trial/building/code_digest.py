"""Hashes the code that makes a loader's samples, so that a study can tell when its timings are stale."""

import ast
import logging
from collections.abc import Iterator
from typing import Any

from torch.utils.data import DataLoader

from loadertune.analysis.digest import CodeDigest
from loadertune.target import Source, Target
from loadertune.trial.building.target import imported_module
from loadertune.trial.inspecting import attributes
from loadertune.trial.internals import Loader

logger = logging.getLogger(__name__)


def code_digest(loader: Loader, target: Source, named: Any = None) -> str:
    """Returns a hash of the dataset's and the collate function's code, or "" if that cannot be read.

    A resumed Optuna study uses it to tell that its timings are stale. `named` is the object that the command
    line named, such as a factory function.
    """
    digest = CodeDigest(_objects_in)
    for thing in (loader.dataset, loader.collate_fn, named):
        if not isinstance(thing, DataLoader):  # Its sampler and its settings do not make the samples.
            digest.add(thing)
    try:
        if isinstance(target, Target):
            module_globals = vars(imported_module(target))
            digest.add_expression(ast.parse(target.expression), module_globals)
        return digest.hexdigest()
    except Exception:  # A proxy, for one, may raise at any attribute. That must not stop the tuning.
        logger.debug("The dataset's code could not be hashed.", exc_info=True)
        return ""


def _objects_in(thing: Any) -> Iterator[Any]:
    """Yields an object, and the objects inside it."""
    for _, inner in attributes.walk(thing):
        yield inner
