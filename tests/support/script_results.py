"""Results for scripts without a tuning: the sites are really observed, and the answers are given."""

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
    path, argv, modules = list(sys.path), sys.argv, set(sys.modules)
    sys.path.insert(0, os.getcwd())
    sys.argv, wrote, sys.dont_write_bytecode = list(arguments), sys.dont_write_bytecode, True
    sys.path_importer_cache.clear()
    try:
        yield
    finally:
        sys.path[:], sys.argv, sys.dont_write_bytecode = path, argv, wrote
        for name in set(sys.modules) - modules:
            if os.getcwd() in str(
                vars(sys.modules[name]).get("__file__") or vars(sys.modules[name]).get("__path__")
            ):
                del sys.modules[name]


def names_of(script="train.py", *arguments):
    """Its top level is run, without its main guard."""
    with as_a_script(script, *arguments):
        return runpy.run_path(os.path.abspath(script))


def result_for(*answers, script="train.py", accelerator=None, **facts):
    """`answers` are for the first loaders that the script's top level builds."""
    source.tree_of.cache_clear()
    source.nodes_of.cache_clear()
    sites.calls_in.cache_clear()
    events = ScriptEvents()
    events.install()
    try:
        _alive = names_of(script)
    finally:
        events.uninstall()
    machine = replace(
        Resources().machine("fork", None),
        torch=str(sys.modules["torch"].__version__),
        accelerator=accelerator,
    )
    results = []
    for answer, seen in zip(answers, events.loaders.all, strict=False):
        loader = seen.loader()
        own = internals.settings_of(loader, "fork").but(pin_memory=loader.pin_memory and bool(accelerator))
        ours = tuple(pair for pair in seen.site.sources if not os.path.isabs(pair[0]))
        workload = workload_with(
            2,
            len(loader),
            site=Survey(replace(seen.site, sources=ours), Path.cwd()).completed(),
            own_settings=own,
            samples=length_of(loader.dataset),
            batch_size=loader.batch_size,
            batch=BatchShape(1 << 20, 1 << 20, 1),
            step_seconds=0.01,
            own_timeout=loader.timeout > 0,
            has_worker_init=loader.worker_init_fn is not None,
            default_context="fork",
            **facts,
        )
        choices = choice_of(own, workload, 9.0), choice_of(answer, workload, 3.0)
        gain = Gain(3.0, 2.5, 3.5, 3, True, True)
        results.append(Result(SCHEMA, "0", machine, workload, *choices, gain, (), (), ()))
    return with_whole_snippet(replace(results[0], other_loaders=tuple(results[1:])))
