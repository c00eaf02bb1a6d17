"""Runs inside the training process under `exec`, and puts the answer into each loader that was tuned.

As a loader's constructor ends, matching.py says which tuned loader it is. Its attributes are then set as if
the script had passed the answer's keywords, and guarding.py watches over it from then on.

Frameworks need two more things. Lightning and accelerate copy the script's loader, and the copy must get the
answer too. A trainer may keep loader settings of its own, which must agree with the loader that it builds.
"""

import functools
import importlib
import logging
import os
import weakref
from collections.abc import Callable
from typing import Any

from loadertune import frameworks
from loadertune.answer.exec import entry, matching
from loadertune.answer.exec.guarding import Guard, GuardedLoader
from loadertune.answer.exec.matching import FrameworkLocals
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
    """The state of `exec` in one training process. `module_name` names the module with the answer's code."""

    def __init__(self, plan: Plan, module_name: str) -> None:
        self._plan = plan
        self._module_name = module_name
        self._recognised: weakref.WeakKeyDictionary[Loader, TunedLoader] = weakref.WeakKeyDictionary()
        # For the id of each trainer whose settings now hold an answer, these are the keywords that it had.
        self._own_keywords_of_trainers: dict[int, dict[str, Any]] = {}
        self._keywords_set_on_trainers: set[str] = set()
        entry.set_up_logging(plan.debug)
        self._reader = SampleCodeReader(os.getcwd())
        self._guard = Guard(self._reader)
        self._wait_report = WaitReport(plan, self._recognised.get)
        self._wait_report.timer.install()

    def built(self, loader: Loader) -> None:
        """Gives a new loader the tuned settings, if it is recognised as one that was tuned.

        sitecustomize.py calls this as each DataLoader's constructor ends.
        """
        in_frameworks = matching.framework_locals()
        self._restore_trainer_settings(loader, in_frameworks)
        original = self._loader_being_copied(loader, in_frameworks)
        if original is None:
            tuned = self._match(loader, in_frameworks)
        else:
            logger.debug("A framework is building a copy of a loader that was recognised.")
            tuned = self._recognised[original]
        if tuned is None:
            logger.debug("It matches no tuned loader, so it is left as it is.")
            return

        self._recognised[loader] = tuned
        self._wait_report.timer.follow_subclass(loader)
        if not tuned.keywords:
            logger.debug("It is the loader tuned at %s, which keeps its settings.", tuned.site.place)
            return
        own_arguments = self._own_arguments(loader, tuned, original)
        self._apply_the_answer(loader, tuned, original, own_arguments)
        self._tell_the_framework(loader, tuned, own_arguments, in_frameworks)

    def _apply_the_answer(
        self, loader: Loader, tuned: TunedLoader, original: Loader | None, own_arguments: dict[str, Any]
    ) -> None:
        """Gives the loader its tuned keywords, and any worker_init_fn or dataset wrapper that goes with them.

        From then on, the dataset is checked for changes that workers would miss. `own_arguments` are the
        script's own values, which come back if the tuned ones turn out to be unsafe. `original` is the loader
        of which this one is a framework's copy, if it is one.
        """
        known_code = self._known_code(loader, tuned, original)
        code_arguments = self._code_arguments(loader, tuned, original)
        logger.debug("It is the loader tuned at %s, and gets %s.", tuned.site.place, tuned.keywords)
        for name in code_arguments:
            logger.debug("Its %s now goes through the answer's code.", name)
        internals.reconfigure(loader, keywords_for(loader, tuned) | code_arguments)

        add_worker_init = self._worker_init_adder(tuned)
        guarded = GuardedLoader(tuned, own_arguments, known_code, add_worker_init, loader.worker_init_fn)
        self._guard.add(loader, guarded)

    def _tell_the_framework(
        self,
        loader: Loader,
        tuned: TunedLoader,
        own_arguments: dict[str, Any],
        in_frameworks: FrameworkLocals,
    ) -> None:
        """Gives the tuned keywords to the trainer, or other framework object, that is building this loader.

        Its own loader settings must agree with the loader. Its former values are kept, so that they can be
        restored before it builds another one.
        """
        building_framework = frameworks.named(tuned.framework)
        for framework, value in in_frameworks:
            if framework is not building_framework or not framework.owns(value):
                continue
            framework.adopt(value, loader, tuned.keywords)
            if framework.has_settings_object:
                own_keywords = {name: own_arguments[name] for name in _keywords_of(loader)}
                self._own_keywords_of_trainers[id(value)] = own_keywords
                self._keywords_set_on_trainers.update(tuned.keywords)

    def _restore_trainer_settings(self, loader: Loader, in_frameworks: FrameworkLocals) -> None:
        """Undoes an earlier loader's tuned keywords in the trainer that builds this loader, and in this one.

        A trainer whose settings hold them would pass them to every loader, even one that was not checked.
        """
        for framework, value in in_frameworks:
            if id(value) not in self._own_keywords_of_trainers or not framework.owns(value):
                continue
            own_keywords = self._own_keywords_of_trainers.pop(id(value))
            internals.reconfigure(loader, own_keywords)
            to_restore = {name: own_keywords[name] for name in self._keywords_set_on_trainers}
            framework.adopt(value, loader, to_restore)

    def _match(self, loader: Loader, in_frameworks: FrameworkLocals) -> TunedLoader | None:
        """Returns the tuned loader that this new one is, or None if it is none of them.

        If the same call in the source builds it, but other code now makes its samples, this warns and returns
        None.
        """
        candidates = matching.candidates_for(loader, self._plan.loaders, in_frameworks)
        if not candidates:
            return None
        likeliest = candidates[0]
        must_compare_code = any(tuned.keywords and tuned.site.checked for tuned in candidates)
        if not must_compare_code:
            return likeliest

        code = self._reader.read(loader.dataset, loader.collate_fn)
        for tuned in candidates:
            if not matching.difference(code, tuned):
                return tuned
        self._wait_report.note_left_alone(likeliest)
        why = matching.difference(code, likeliest)
        say_once(f"warning: a loader at {likeliest.site.place} is left as it is, since {why}.")
        return None

    def _own_arguments(self, loader: Loader, tuned: TunedLoader, original: Loader | None) -> dict[str, Any]:
        """Returns the script's own values of the DataLoader arguments that the tuned ones may replace.

        They are kept so that the change can be undone. If a framework copied this loader from `original`, it
        may have the tuned values already, so those that were kept for `original` are used.
        """
        guarded_original = None
        if original is not None:
            guarded_original = self._guard.state_of(original)
        if guarded_original:
            arguments = dict(guarded_original.own_arguments)
        else:
            arguments = _keywords_of(loader)
            arguments["timeout"] = loader.timeout
            arguments["worker_init_fn"] = loader.worker_init_fn
        if tuned.wrap_dataset:
            arguments["dataset"] = attributes.unwrapped(loader.dataset)
        return arguments

    def _known_code(self, loader: Loader, tuned: TunedLoader, original: Loader | None) -> SampleCode | None:
        """Returns a record of the dataset and collate code that this loader may run in workers, or None.

        That is the code that the data checks ran. If a framework copied this loader from `original`, it may
        also run the framework's own wrappers, which depend on the number of ranks. None means that the code
        is not known, so it will not be compared later.
        """
        checked = tuned.site.checked
        if checked is None or original is None:
            return checked
        code_of_the_copy = self._reader.read(loader.dataset, loader.collate_fn)
        if code_of_the_copy is None:
            return None
        return checked.joined(code_of_the_copy)

    def _worker_init_adder(self, tuned: TunedLoader) -> Callable[[Any], Any] | None:
        """Returns a function that puts the tuning's worker set-up code before a script's worker_init_fn.

        It is needed if the script assigns a worker_init_fn later. This returns None if there is no such code.
        """
        if not tuned.init_worker:
            return None
        module = importlib.import_module(self._module_name)
        init_worker = getattr(module, tuned.init_worker)
        return functools.partial(module.chained, init_worker)

    def _code_arguments(self, loader: Loader, tuned: TunedLoader, original: Loader | None) -> dict[str, Any]:
        """Returns the `worker_init_fn` and the wrapped `dataset` for this loader, if the tuning chose any.

        If a framework copied this loader from `original`, it shares those of `original`.
        """
        module = importlib.import_module(self._module_name)  # Its top level may be part of the answer.
        arguments = {}
        if original is None:
            if tuned.init_worker:
                init_worker = getattr(module, tuned.init_worker)
                arguments["worker_init_fn"] = module.chained(init_worker, loader.worker_init_fn)
            if tuned.wrap_dataset:
                wrap_dataset = getattr(module, tuned.wrap_dataset)
                arguments["dataset"] = wrap_dataset(loader.dataset)
        else:
            if tuned.init_worker:
                arguments["worker_init_fn"] = original.worker_init_fn
            if getattr(original.dataset, "__wrapped__", None) is loader.dataset:
                arguments["dataset"] = original.dataset
        return arguments

    def _loader_being_copied(self, loader: Loader, in_frameworks: FrameworkLocals) -> Loader | None:
        """Returns the tuned loader of which a framework is now building this copy, or None.

        Lightning and accelerate make such copies. One may be made from the arguments that the script gave,
        and so would lose the tuned settings.
        """
        for framework, value in in_frameworks:
            if not framework.copies_loaders or not internals.is_loader(value) or value is loader:
                continue
            other: Loader = value
            if other in self._recognised and _has_the_dataset_of(loader, other):
                return other
        return None


def _has_the_dataset_of(copy: Loader, original: Loader) -> bool:
    """Returns True if both loaders read the same dataset object.

    Either dataset may be wrapped: the original's by the answer, and the copy's by the framework.
    """
    inner_dataset_of_the_copy = getattr(copy.dataset, "dataset", None)
    unwrapped = getattr(original.dataset, "__wrapped__", original.dataset)
    for dataset in (original.dataset, unwrapped):
        if copy.dataset is dataset or inner_dataset_of_the_copy is dataset:
            return True
    return False


def _keywords_of(loader: Loader) -> dict[str, Any]:
    """Returns the loader's present value of each keyword that loadertune tunes."""
    keywords = {}
    for keyword in KEYWORDS:
        if hasattr(loader, keyword.name):
            keywords[keyword.name] = getattr(loader, keyword.name)
    return keywords


def keywords_for(loader: Loader, tuned: TunedLoader) -> dict[str, Any]:
    """Returns the tuned DataLoader keywords, with the loader's own for those that the tuning left open."""
    keywords = _keywords_of(loader)
    if tuned.keywords["num_workers"]:
        # A loader that was built without workers has None here, which its new workers could not use.
        keywords["prefetch_factor"] = loader.prefetch_factor or DEFAULT_PREFETCH
    else:
        keywords.update(WITHOUT_WORKERS)
    return keywords | tuned.keywords


def start(plan_fields: dict[str, Any], module_name: str) -> Training:
    """Patches torch for `exec`. sitecustomize.py calls this once in each process that uses a DataLoader."""
    return Training(decode(Plan, plan_fields), module_name)
