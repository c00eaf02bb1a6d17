"""Runs inside the training process, and puts the answer into each loader as its constructor ends."""

import functools
import importlib
import logging
import os
import weakref
from collections.abc import Callable
from typing import Any

from loadertune import frameworks
from loadertune.answer.exec import entry, matching
from loadertune.answer.exec.guarding import Guard, Guarded
from loadertune.answer.exec.messages import say_once
from loadertune.answer.exec.plan import Plan, TunedLoader
from loadertune.answer.exec.waiting import WaitReport
from loadertune.answer.keywords import WITHOUT_WORKERS
from loadertune.results import SampleCode
from loadertune.results.codec import decode
from loadertune.results.settings import DEFAULT_PREFETCH, KEYWORDS
from loadertune.script.inside.sample_code import SampleCodeReader
from loadertune.trial import internals
from loadertune.trial.inspecting import attributes
from loadertune.trial.internals import Loader

logger = logging.getLogger(__name__)


class Training:
    def __init__(self, plan: Plan, module_name: str) -> None:
        self._plan = plan
        self._module_name = module_name
        self._recognised: weakref.WeakKeyDictionary[Loader, TunedLoader] = weakref.WeakKeyDictionary()
        # For each object of a framework's that has taken an answer, the keywords that it had before.
        self._own_keywords: dict[int, dict[str, Any]] = {}
        self._adopted_keywords: set[str] = set()
        entry.set_up_logging(plan.debug)
        self._reader = SampleCodeReader(os.getcwd())
        self._guard = Guard(self._reader)
        self._waiting = WaitReport(plan, self._recognised.get)
        self._waiting.timer.install()

    def built(self, loader: Loader) -> None:
        """Gives a new loader its answer, if it is one that was tuned."""
        held = matching.held_by_frameworks()
        self._undo_earlier_answers(loader, held)
        original = self._original_of(loader, held)
        if original is None:
            tuned = self._match(loader, held)
        else:
            logger.debug("A framework is building a copy of a loader that was recognised.")
            tuned = self._recognised[original]
        if tuned is None:
            logger.debug("It matches no tuned loader, so it is left as it is.")
            return
        self._recognised[loader] = tuned
        self._waiting.timer.follow_subclass(loader)
        if not tuned.keywords:
            logger.debug("It is the loader tuned at %s, which keeps its settings.", tuned.site.place)
            return

        own_arguments = self._own_arguments(loader, tuned, original)
        known_code = self._known_code(loader, tuned, original)
        code = self._code_arguments(loader, tuned, original)
        logger.debug("It is the loader tuned at %s, and gets %s.", tuned.site.place, tuned.keywords)
        for name in code:
            logger.debug("Its %s now goes through the answer's code.", name)
        internals.reconfigure(loader, keywords_for(loader, tuned) | code)
        guarded = Guarded(tuned, own_arguments, known_code, self._chaining(tuned), loader.worker_init_fn)
        self._guard.add(loader, guarded)
        maker = frameworks.named(tuned.framework)
        for framework, value in held:
            if framework is maker and maker.owns(value):
                maker.adopt(value, loader, tuned.keywords)
                if maker.has_settings_object:
                    self._own_keywords[id(value)] = {
                        name: own_arguments[name] for name in _keywords_of(loader)
                    }
                    self._adopted_keywords.update(tuned.keywords)

    def _undo_earlier_answers(self, loader: Loader, held: matching.Held) -> None:
        """A framework's object that has taken an answer would hand it to each loader that it builds."""
        for framework, value in held:
            if id(value) in self._own_keywords and framework.owns(value):
                keywords = self._own_keywords.pop(id(value))
                internals.reconfigure(loader, keywords)
                framework.adopt(value, loader, {name: keywords[name] for name in self._adopted_keywords})

    def _match(self, loader: Loader, held: matching.Held) -> TunedLoader | None:
        """Returns the tuned loader that this one is, unless other code makes its samples."""
        candidates = matching.matches(loader, self._plan.loaders, held)
        if not any(tuned.keywords and tuned.site.checked for tuned in candidates):
            return next(iter(candidates), None)
        code = self._reader.read(loader.dataset, loader.collate_fn)
        for tuned in candidates:
            if not matching.difference(code, tuned):
                return tuned
        likeliest = candidates[0]
        self._waiting.note_left_alone(likeliest)
        why = matching.difference(code, likeliest)
        say_once(f"warning: a loader at {likeliest.site.place} is left as it is, since {why}.")
        return None

    def _own_arguments(self, loader: Loader, tuned: TunedLoader, original: Loader | None) -> dict[str, Any]:
        """Returns what the answer replaces. A copy may have been made from a loader that had the answer."""
        of_the_original = self._guard.of(original) if original is not None else None
        if of_the_original:
            arguments = dict(of_the_original.own_arguments)
        else:
            arguments = _keywords_of(loader) | {
                "timeout": loader.timeout,
                "worker_init_fn": loader.worker_init_fn,
            }
        if tuned.wrap_dataset:
            arguments["dataset"] = attributes.unwrapped(loader.dataset)
        return arguments

    def _known_code(self, loader: Loader, tuned: TunedLoader, original: Loader | None) -> SampleCode | None:
        """A framework's copy may have the framework's own wrappers, which depend on the number of ranks."""
        checked = tuned.site.checked
        if checked is None or original is None:
            return checked
        of_the_copy = self._reader.read(loader.dataset, loader.collate_fn)
        return checked.joined(of_the_copy) if of_the_copy else None

    def _chaining(self, tuned: TunedLoader) -> Callable[[Any], Any] | None:
        if not tuned.init_worker:
            return None
        module = importlib.import_module(self._module_name)
        return functools.partial(module.chained, getattr(module, tuned.init_worker))

    def _code_arguments(self, loader: Loader, tuned: TunedLoader, original: Loader | None) -> dict[str, Any]:
        """Returns the worker_init_fn and the wrapped dataset. A copy shares those of its original."""
        module = importlib.import_module(self._module_name)  # Its top level may be part of the answer.
        arguments = {}
        if original is None:
            if tuned.init_worker:
                ours = getattr(module, tuned.init_worker)
                arguments["worker_init_fn"] = module.chained(ours, loader.worker_init_fn)
            if tuned.wrap_dataset:
                arguments["dataset"] = getattr(module, tuned.wrap_dataset)(loader.dataset)
        else:
            if tuned.init_worker:
                arguments["worker_init_fn"] = original.worker_init_fn
            if getattr(original.dataset, "__wrapped__", None) is loader.dataset:
                arguments["dataset"] = original.dataset
        return arguments

    def _original_of(self, loader: Loader, held: matching.Held) -> Loader | None:
        """Returns the recognised loader that a framework is copying, if it is.

        Such a copy may be made from the arguments that the script gave, and so would lose ours.
        """
        for framework, value in held:
            if not framework.copies_loaders or not internals.is_loader(value) or value is loader:
                continue
            other: Loader = value
            if other in self._recognised and _has_the_dataset_of(loader, other):
                return other
        return None


def _has_the_dataset_of(copy: Loader, original: Loader) -> bool:
    """Either dataset may be wrapped: the original's by the answer, and the copy's by the framework."""
    inside_the_copys = getattr(copy.dataset, "dataset", None)
    unwrapped = getattr(original.dataset, "__wrapped__", original.dataset)
    for dataset in (original.dataset, unwrapped):
        if copy.dataset is dataset or inside_the_copys is dataset:
            return True
    return False


def _keywords_of(loader: Loader) -> dict[str, Any]:
    keywords = {}
    for keyword in KEYWORDS:
        if hasattr(loader, keyword.name):
            keywords[keyword.name] = getattr(loader, keyword.name)
    return keywords


def keywords_for(loader: Loader, tuned: TunedLoader) -> dict[str, Any]:
    """Returns the answer's keywords, with the loader's own for those that the answer does not decide."""
    keywords = _keywords_of(loader)
    if tuned.keywords["num_workers"]:
        keywords["prefetch_factor"] = loader.prefetch_factor or DEFAULT_PREFETCH
    else:
        keywords.update(WITHOUT_WORKERS)
    return keywords | tuned.keywords


def start(plan: dict[str, Any], module_name: str) -> Training:
    """Patches torch for `exec`. sitecustomize.py calls this once in each process that uses a DataLoader."""
    return Training(decode(Plan, plan), module_name)
