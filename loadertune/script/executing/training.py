"""Runs inside the training process: puts the answer into each loader as its constructor ends."""

import importlib
import weakref
from typing import Any

import torch

from loadertune import frameworks
from loadertune.execution.trial_process import internals
from loadertune.execution.trial_process.internals import Loader
from loadertune.results.codec import decode
from loadertune.results.settings import DEFAULT_PREFETCH, KEYWORDS
from loadertune.script.answers import NEED_WORKERS
from loadertune.script.executing import matching
from loadertune.script.executing.plan import Plan, TunedLoader
from loadertune.script.executing.waiting import Waiting


class Training:
    def __init__(self, plan: Plan, module_name: str) -> None:
        self._plan, self._module_name = plan, module_name
        self._recognised: weakref.WeakKeyDictionary[Loader, TunedLoader] = weakref.WeakKeyDictionary()
        Waiting(plan, self._recognised.get).install()

    def built(self, loader: Loader) -> None:
        held = list(matching.held_by_frameworks())
        loaders = (value for maker, value in held if maker.copies_loaders and internals.is_loader(value))
        original = next((value for value in loaders if self._is_a_copy(loader, value)), None)
        tuned = matching.match(loader, self._plan.loaders) if original is None else self._recognised[original]
        if tuned is None:
            return
        self._recognised[loader] = tuned
        if not tuned.keywords:
            return
        module, code = importlib.import_module(self._module_name), {}
        if tuned.init_worker:
            ours = module.chained(getattr(module, tuned.init_worker), loader.worker_init_fn)
            code["worker_init_fn"] = ours if original is None else original.worker_init_fn
        if tuned.wrap_dataset and original is None:
            code["dataset"] = getattr(module, tuned.wrap_dataset)(loader.dataset)
        elif original is not None and getattr(original.dataset, "__wrapped__", None) is loader.dataset:
            code["dataset"] = original.dataset
        own = {k.name: getattr(loader, k.name) for k in KEYWORDS if hasattr(loader, k.name)}
        unsaid = {"prefetch_factor": loader.prefetch_factor or DEFAULT_PREFETCH}
        own |= unsaid if tuned.keywords["num_workers"] else NEED_WORKERS
        internals.reconfigure(loader, own | tuned.keywords | code)
        for maker, value in held:
            if maker is frameworks.named(tuned.framework) and maker.owns(value):
                maker.adopt(value, loader, tuned.keywords)

    def _is_a_copy(self, loader: Loader, other: Any) -> bool:
        """Lightning makes its copy from the arguments that the script gave, and so would lose ours."""
        if other is loader or other not in self._recognised:
            return False
        theirs = other.dataset, getattr(other.dataset, "__wrapped__", other.dataset)
        return any(loader.dataset is d or getattr(loader.dataset, "dataset", None) is d for d in theirs)


_training: Training | None = None


def about_to_set(loader: Loader, attribute: str, plan: dict[str, Any], module_name: str) -> None:
    global _training
    if internals.is_end_of_construction(loader, attribute) and not torch.utils.data.get_worker_info():
        _training = _training or Training(decode(Plan, plan), module_name)
        _training.built(loader)
