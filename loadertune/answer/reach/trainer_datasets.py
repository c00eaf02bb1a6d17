"""Finds datasets that a Hugging Face Trainer would read with an answer, although they were not checked.

The Trainer builds all its loaders from the same `dataloader_*` fields, and no guard can go around those. So
the fields also reach the dataset in `trainer.predict(dataset)` or `trainer.evaluate(dataset)`, which a tuning
usually stops before. If that dataset is a stream, each worker may deliver all of it.

Such a dataset counts as checked only if the source makes it with the same classes and functions as the
datasets that the Trainer was created with.
"""

import ast
import re
from collections.abc import Callable, Iterator

from loadertune.analysis import source
from loadertune.answer.reach.origins import Origins

_TRAINER = re.compile("trainer", re.IGNORECASE)
# These are the methods that take a further dataset, each with the name of that parameter.
_DATASET_PARAMETERS = {"predict": "test_dataset", "evaluate": "eval_dataset"}
# `train_dataset` and `eval_dataset` are the fourth and fifth parameters of the Trainer.
_POSITIONS_OF_ITS_OWN_DATASETS = slice(3, 5)


def calls_with_another_dataset(
    calls: list[ast.Call], new_origins: Callable[[], Origins]
) -> Iterator[ast.Call]:
    """Yields each `predict` or `evaluate` call that gives a Trainer a dataset unlike those it was made with.

    The tuned settings would reach that dataset, although it was not checked. Datasets count as alike if the
    source builds them with the same classes and functions. `new_origins` makes an object that traces an
    expression back through the source.
    """
    own_origins = new_origins()
    own_expressions = set()
    for dataset in _own_datasets(calls):
        own_origins.add(dataset)
        own_expressions.add(ast.unparse(dataset))

    for call in calls:
        further_dataset = _further_dataset(call, new_origins)
        if further_dataset is None or ast.unparse(further_dataset) in own_expressions:
            continue
        origins = new_origins()
        origins.add(further_dataset)
        origin_is_unknown = not origins.called
        if origin_is_unknown or not origins.called.issubset(own_origins.called):
            yield call


def _own_datasets(calls: list[ast.Call]) -> list[ast.expr]:
    """Returns the training and evaluation datasets of each of these calls that creates a Trainer."""
    datasets = []
    for call in calls:
        if not source.name_of(call.func).endswith("Trainer"):
            continue
        datasets += call.args[_POSITIONS_OF_ITS_OWN_DATASETS]
        for keyword in call.keywords:
            if keyword.arg in ("train_dataset", "eval_dataset"):
                datasets.append(keyword.value)
    return datasets


def _further_dataset(call: ast.Call, new_origins: Callable[[], Origins]) -> ast.expr | None:
    """Returns the dataset that this call gives to a Trainer's `predict` or `evaluate`, if it gives one."""
    method = call.func
    if not isinstance(method, ast.Attribute) or method.attr not in _DATASET_PARAMETERS:
        return None
    owner = new_origins()
    owner.add(method.value)
    if not any(_TRAINER.search(name) for name in owner.names):
        return None  # Models and metrics have methods of these names too.

    if call.args:
        return call.args[0]
    for keyword in call.keywords:
        if keyword.arg == _DATASET_PARAMETERS[method.attr]:
            return keyword.value
    return None
