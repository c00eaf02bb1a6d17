"""Says whether a script may read a sample by itself, as in `dataset[0]`, before its workers start.

A dataset that opens a file on first use is safe in workers only while the training process has read nothing.
A read that has already run shows in the data checks. One behind a flag, or at the end of every fifth epoch,
shows only in the source. So the code is divided at the step: what runs before the loader first starts its
workers, and what runs from then on until training ends.
"""

import ast
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import PurePath
from typing import Any

from torch.utils.data import Dataset

from loadertune.analysis import objects
from loadertune.analysis.source import FunctionNode, definitions_of, name_of, tree_of
from loadertune.results.workload import OwnReads
from loadertune.script.inside import loops, source
from loadertune.script.inside.changes.holders import Holders, Holds, arguments_of
from loadertune.script.inside.changes.training_code import CALLBACK
from loadertune.script.inside.loaders import SeenLoader
from loadertune.trial.changes.blocks import users_definitions, users_modules
from loadertune.trial.changes.used_state import UsedState
from loadertune.trial.inspecting.sample_state import is_memoized

# A library's function that is given the dataset may read it, unless it is one of these, or a class.
_READS_NOTHING = re.compile(
    r"[A-Z]\w*|len|print|repr|str|format|info|debug|type|id|isinstance|vars|(has|get|set)attr|partial"
    r"|random_split|append|prepare|fit"
)
_BUILDS_A_LOADER = re.compile(r"\w*Loader")
_HOOK_BEFORE_TRAINING = re.compile(r"setup|prepare_data|\w+_dataloader|on_\w+_(start|begin)")
_COUNTS_THE_TRAINING = re.compile(r"(?i).*(epoch|step|iter|batch).*|i|idx")
_CONSTANTS = (str, bytes, int, float, tuple, frozenset, PurePath)


@dataclass(frozen=True)
class _Site:
    """A syntax node in one of the user's files that may run."""

    file: str
    node: ast.AST
    is_sure: bool  # False if it runs only under some flag, or if that cannot be told.


class SampleReads:
    """Searches the user's source for places where the script reads samples from one dataset by itself."""

    def __init__(
        self, used_state: UsedState, stack: loops.Stack, framework_runs_loop: bool, folder: str
    ) -> None:
        """`stack` has the user's frames as the script trains. It is empty if no step was reached."""
        self._used_state = used_state
        self._folder = folder
        self._stack = stack
        self._framework_runs_loop = framework_runs_loop
        self._datasets = [thing for thing in used_state.objects if isinstance(thing, Dataset)]
        if not self._datasets:
            self._datasets = used_state.objects[:1]  # The dataset need not be a subclass of Dataset.
        self._dataset_ids = {id(dataset) for dataset in self._datasets}
        self._own_classes = {type(dataset) for dataset in self._datasets if not _is_torchs(type(dataset))}
        # What the dataset sets up outside itself is there for every dataset of its class.
        self._keeps_state_outside = _keeps_state_outside(used_state)
        self._sample_code: set[FunctionNode] = set()
        for function in used_state.state.users_functions:
            self._sample_code.update(definitions_of(function.__code__))

        self._modules = users_modules()
        for frame, _ in self._stack:
            self._modules.setdefault(frame.f_code.co_filename, frame.f_globals)
        self._definitions = users_definitions(self._modules)
        self._files: dict[FunctionNode, str] = {}
        for namesakes in self._definitions.values():
            for definition in namesakes:
                self._files[definition.node] = definition.file
        classes: set[type] = set()
        for own_class in self._own_classes:
            bases_without_object = own_class.__mro__[:-1]
            classes.update(base for base in bases_without_object if not _is_torchs(base))
        frames = [frame for frame, _ in self._stack]
        self._holders = Holders(self._is_the_dataset, classes, self._modules, self._definitions, frames)

    def around(self, loader: SeenLoader, is_training: bool, others: list[SeenLoader]) -> OwnReads:
        """Return where the script may call `dataset[i]` itself, and if `loader` starts workers after that.

        Such a read may open a file that forked workers would then share. Of several reads, the one that rules
        out the most settings is chosen. `others` are the script's other loaders.
        """
        loops_around = loops.loops_in(self._stack)
        if not is_training or not (loops_around or self._framework_runs_loop):
            # We cannot tell what runs before this loader's workers start, so any read counts.
            whole_files = [_Site(file, tree_of(file), is_sure=False) for file in self._modules]
            everything = self._reached_from(whole_files)
            return self._first_read(everything, loader) or self._read_by_another_loader(others)

        before_training = self._reached_from(
            self._before_the_loops(loops_around) + self._hooks(are_early=True)
        )
        during_training = self._reached_from(_bodies_of(loops_around) + self._hooks(are_early=False))
        early_read = self._first_read(before_training, None)
        late_read = self._first_read(during_training, loader) or self._read_by_another_loader(others)
        is_rebuilt = loader.built_each_epoch or any(self._builds(site, loader) for site in during_training)
        if late_read.when == "never":
            return early_read or late_read
        if early_read and not (late_read.is_sure and is_rebuilt):
            return early_read
        if is_rebuilt:
            # A rebuilt loader starts new workers, so even a read during training comes before some of them.
            return OwnReads("any-time", late_read.place, late_read.is_sure)
        return OwnReads("after-start", late_read.place, late_read.is_sure)

    def _is_the_dataset(self, thing: Any, depth: int = 3) -> bool:
        """Return True if indexing `thing` would open the same files, or fill the same caches, as the dataset.

        That includes wrappers such as Subset and ConcatDataset, which are searched `depth` levels deep.
        """
        if id(thing) in self._dataset_ids or (self._keeps_state_outside and type(thing) in self._own_classes):
            return True
        if depth == 0 or not issubclass(type(thing), Dataset):
            return False
        for name, part in objects.attributes_of(thing):
            parts = list(objects.stored_values(part)) if name == "datasets" else [part]
            if any(self._is_the_dataset(inner, depth - 1) for inner in parts):
                return True
        return False

    def _read_by_another_loader(self, others: list[SeenLoader]) -> OwnReads:
        """Return a read at the place of another loader over the same dataset, or "never" if there is none.

        Such a loader reads in the training process, unless it gets workers too.
        """
        for other in others:
            loader = other.loader()
            if loader is not None and self._is_the_dataset(loader.dataset):
                return OwnReads("any-time", other.site.place)
        return OwnReads("never")

    def _before_the_loops(self, loops_around: list[loops.Loop]) -> list[_Site]:
        """Return the statements that may have run before the innermost of the training loops began.

        They are those above the current line of each function on the stack. A sample that they read is read
        before the workers start.
        """
        stack = list(self._stack)
        if loops_around:
            innermost = loops_around[0]
            depth = [frame for frame, _ in stack].index(innermost.frame)
            stack = [(innermost.frame, innermost.node.lineno), *stack[depth + 1 :]]
        sites = []
        for frame, line in stack:
            file = frame.f_code.co_filename
            is_top_level = frame.f_code.co_name == "<module>"
            blocks = [tree_of(file)] if is_top_level else definitions_of(frame.f_code)
            for block in blocks:
                for statement in _statements_above(line, block):
                    sites.append(_Site(file, statement, is_sure=False))
        return sites

    def _hooks(self, are_early: bool) -> list[_Site]:
        """Return the user's functions that are named like the hooks of a framework such as Lightning.

        With `are_early`, these are the hooks that run before training, such as `setup`. Otherwise they are
        those that run during it, such as `training_step`.
        """
        if not self._framework_runs_loop:
            return []
        sites = []
        for name, definitions in self._definitions.items():
            is_early = bool(_HOOK_BEFORE_TRAINING.fullmatch(name))
            is_a_hook = is_early or CALLBACK.fullmatch(name)
            if is_a_hook and is_early == are_early:
                for definition in definitions:
                    sites.append(_Site(definition.file, definition.node, is_sure=False))
        return sites

    def _reached_from(self, starts: list[_Site]) -> list[_Site]:
        """Return every syntax node inside `starts`, and inside the user's functions that those nodes name.

        That is all the code that may run once `starts` do. The dataset's `__getitem__` and what it calls are
        left out, since they run only once a sample is being read.
        """
        sites = list(starts)
        entered = set(self._sample_code)
        for site in sites:  # The list grows as it is read.
            node = site.node
            is_sure = site.is_sure and not _depends_on_a_flag(node)
            has_definitions = isinstance(node, ast.Module | ast.ClassDef)
            for child in ast.iter_child_nodes(node):
                is_an_inner_function = isinstance(child, ast.FunctionDef) and not has_definitions
                if not is_an_inner_function and child not in self._sample_code:
                    sites.append(_Site(site.file, child, is_sure))
            if isinstance(node, ast.Name | ast.Attribute):
                for function in self._holders.functions_named(name_of(node)):
                    if function not in entered:
                        entered.add(function)
                        sites.append(_Site(self._files[function], function, is_sure))
        return sites

    def _first_read(self, sites: Iterable[_Site], loader: SeenLoader | None) -> OwnReads | None:
        """Return the first of these nodes at which the script reads a sample itself, or None if none does.

        A read that is sure to run is preferred to one behind a flag. If `loader` is given, building any other
        loader over the dataset counts as a read too.
        """
        reads = []
        for site in sites:
            for read in self._read_from(site.node):
                is_sure = site.is_sure and self._holders.is_surely_the_dataset(read)
                reads.append(OwnReads("any-time", self._place(site.file, read.lineno), is_sure))
            if loader and _is_a_loaders_call(site.node) and not self._builds(site, loader):
                reads += self._reads_by_a_new_loader(site)
        return max(reads, key=lambda read: read.is_sure, default=None)

    def _reads_by_a_new_loader(self, site: _Site) -> list[OwnReads]:
        """Return a list of one read if this DataLoader call may be given the dataset, or else an empty one.

        That loader may have no workers, and would then read samples in the training process.
        """
        assert isinstance(site.node, ast.Call)
        if self._holders.is_passed_to(site.node):
            return [OwnReads("any-time", self._place(site.file, site.node.lineno))]
        return []

    def _read_from(self, node: ast.AST) -> Iterator[ast.expr]:
        """Yield each expression for the dataset from which this syntax node reads a sample.

        It does so by indexing, unpacking, looping, using a reading method, or passing the dataset to a
        library.
        """
        candidates: list[ast.expr] = []
        match node:
            case ast.Subscript(value=value, ctx=ast.Load()) | ast.Starred(value=value):
                candidates = [value]
            case ast.For(iter=items) | ast.comprehension(iter=items):
                candidates = [items]
            case ast.Attribute(value=owner, attr=name) if self._is_a_reading_method(name):
                candidates = [owner]
            case ast.Call(func=function):
                is_searched = bool(self._holders.functions_called_by(node))
                if not is_searched and not _READS_NOTHING.fullmatch(name_of(function)):
                    candidates = arguments_of(node)
        for candidate in candidates:
            if self._holders.of(candidate) is Holds.THE_DATASET:
                yield candidate

    def _is_a_reading_method(self, name: str) -> bool:
        """Return True if the dataset has a method or a property of this name that reads samples."""
        for dataset in self._datasets:
            class_attribute = getattr(type(dataset), name, None)
            is_code = hasattr(type(class_attribute), "__get__")
            if is_code and self._used_state.is_reading(dataset, name):
                return True
        return False

    def _builds(self, site: _Site, loader: SeenLoader) -> bool:
        """Return True if a node is the call that builds this loader."""
        node = site.node
        if not isinstance(node, ast.Call):
            return False
        line = int(loader.site.place.rpartition(":")[2])
        is_at_its_line = node.lineno <= line <= (node.end_lineno or node.lineno)
        return is_at_its_line and self._place(site.file, line) == loader.site.place

    def _place(self, file: str, line: int) -> str:
        """Return a place for the user, such as "train.py:12"."""
        return f"{source.shortened(file, self._folder)}:{line}"


def _keeps_state_outside(used_state: UsedState) -> bool:
    """Return True if reading sets something up in a global, a class or a memoized function.

    Reading from any dataset of the same class then has the same effect as reading from this one.
    """
    for variable in used_state.state.variables.values():
        value = variable.value()
        # A class's `file = None` is only a default, which each object replaces for itself.
        is_a_default = isinstance(variable.holder, type) and value is None
        is_set_up = variable.name in used_state.names_set_by_sample_code and not isinstance(value, _CONSTANTS)
        if is_memoized(value) or (is_set_up and not is_a_default):
            return True
    return False


def _bodies_of(loops_around: list[loops.Loop]) -> list[_Site]:
    """Return the statements in the bodies of these loops, marked as sure to run."""
    sites = []
    for loop in loops_around:
        file = loop.frame.f_code.co_filename
        sites += [_Site(file, statement, is_sure=True) for statement in loop.node.body]
    return sites


def _statements_above(line: int, block: ast.AST) -> Iterator[ast.AST]:
    """Yield the statements that end above a line. Definitions are left out, since they run when called."""
    for child in ast.iter_child_nodes(block):
        if not isinstance(child, ast.stmt) or isinstance(child, ast.FunctionDef | ast.ClassDef):
            continue
        if (child.end_lineno or child.lineno) < line:
            yield child
        elif child.lineno < line:
            yield from _statements_above(line, child)


def _depends_on_a_flag(node: ast.AST) -> bool:
    """Return True if the code under a node may never run, because the node is a branch.

    A condition like `epoch % 5 == 4` does not count, since training will meet it sooner or later.
    """
    if isinstance(node, ast.If | ast.IfExp):
        names = [name_of(part) for part in ast.walk(node.test) if isinstance(part, ast.expr)]
        tests_a_counter = any(_COUNTS_THE_TRAINING.fullmatch(name) for name in names)
        return isinstance(node.test, ast.BoolOp) or not tests_a_counter
    return isinstance(node, ast.BoolOp | ast.Match | ast.ExceptHandler)


def _is_a_loaders_call(node: ast.AST) -> bool:
    """Return True if a node calls something whose name ends in "Loader"."""
    return isinstance(node, ast.Call) and bool(_BUILDS_A_LOADER.fullmatch(name_of(node.func)))


def _is_torchs(kind: type) -> bool:
    """Return True if a class comes from torch, or from `typing`, as the base class Generic does."""
    return kind.__module__.startswith(("torch.", "typing"))
