"""Builds results for scripts without tuning them.

The script really runs, so that the places where it builds its loaders are observed. The test gives the
answers.
"""

import contextlib
import os
import runpy
import sys
from dataclasses import replace
from pathlib import Path

from helpers import workload_with

from loadertune.analysis import source
from loadertune.answer.reach.survey import Survey
from loadertune.answer.snippet import choice_of, with_whole_snippet
from loadertune.machine.resources import Resources
from loadertune.results import SCHEMA, BatchShape, Gain, Result, Settings
from loadertune.script.inside import sites
from loadertune.script.inside.events import ScriptEvents
from loadertune.script.inside.loaders import length_of
from loadertune.trial import internals

FOUR = Settings(4, "spawn", True)


@contextlib.contextmanager
def as_a_script(*arguments):
    """Sets `sys.argv` and `sys.path` as they would be for a script in the current folder, during the block.

    Afterwards it restores them, and forgets the modules that were imported from that folder.
    """
    old_path = list(sys.path)
    old_argv = sys.argv
    old_modules = set(sys.modules)
    old_dont_write_bytecode = sys.dont_write_bytecode
    sys.path.insert(0, os.getcwd())
    sys.argv = list(arguments)
    sys.dont_write_bytecode = True
    sys.path_importer_cache.clear()
    try:
        yield
    finally:
        sys.path[:] = old_path
        sys.argv = old_argv
        sys.dont_write_bytecode = old_dont_write_bytecode
        for name in set(sys.modules) - old_modules:
            attributes = vars(sys.modules[name])
            location = attributes.get("__file__") or attributes.get("__path__")
            if os.getcwd() in str(location):
                del sys.modules[name]


def names_of(script="train.py", *arguments):
    """Runs a script's top level, but not its `if __name__ == "__main__"` block, and returns its globals."""
    with as_a_script(script, *arguments):
        return runpy.run_path(os.path.abspath(script))


def result_for(*answers, script="train.py", accelerator=None, **facts):
    """Runs a script's top level, and returns a made-up result that recommends `answers` for its loaders.

    The answers are Settings, one for each of the first loaders that the script builds. Each claims to be
    three times faster. `facts` are set on every loader's workload.
    """
    source.tree_of.cache_clear()
    source.nodes_of.cache_clear()
    sites.calls_in.cache_clear()
    events = ScriptEvents()
    events.install()
    try:
        _globals = names_of(script)  # This reference keeps the script's loaders alive.
    finally:
        events.uninstall()

    torch_version = str(sys.modules["torch"].__version__)
    machine = replace(Resources().machine("fork", None), torch=torch_version, accelerator=accelerator)
    gain = Gain(3.0, 2.5, 3.5, 3, True, True)
    results = []
    for answer, observed in zip(answers, events.loaders.all, strict=False):
        workload = _workload_of(observed, accelerator, facts)
        baseline = choice_of(workload.own_settings, workload, 9.0)
        recommendation = choice_of(answer, workload, 3.0)
        results.append(Result(SCHEMA, "0", machine, workload, baseline, recommendation, gain, (), (), ()))
    first, *others = results
    return with_whole_snippet(replace(first, other_loaders=tuple(others)))


def _workload_of(observed, accelerator, facts):
    """Returns the Workload for a loader that the script built, with made-up batch bytes and step time."""
    loader = observed.loader()
    pins_memory = loader.pin_memory and bool(accelerator)
    own_settings = internals.settings_of(loader, "fork").but(pin_memory=pins_memory)
    # Files outside the project, such as the test's own, have absolute paths.
    project_sources = [entry for entry in observed.site.sources if not os.path.isabs(entry[0])]
    site = replace(observed.site, sources=tuple(project_sources))
    return workload_with(
        epochs=2,
        batches=len(loader),
        site=Survey(site, Path.cwd()).completed(),
        own_settings=own_settings,
        samples=length_of(loader.dataset),
        batch_size=loader.batch_size,
        batch=BatchShape(1 << 20, 1 << 20, 1),
        step_seconds=0.01,
        own_timeout=loader.timeout > 0,
        has_worker_init=loader.worker_init_fn is not None,
        default_context="fork",
        **facts,
    )
