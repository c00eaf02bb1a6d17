"""Says what the source shows about one call that builds a loader.

`run` saves these facts in the call's site, for the screen and the snippet. `apply` works them out again,
since the program may have been edited meanwhile.
"""

import ast
import functools
import os
import re
from collections.abc import Collection, Iterator
from dataclasses import replace
from pathlib import Path

from loadertune.analysis import definitions, source
from loadertune.analysis.effects import written_by
from loadertune.analysis.program import Function, Global, Import, Program, root_name_of
from loadertune.answer import call_names
from loadertune.answer.names import SETTINGS_MODULE
from loadertune.answer.reach.origins import Origins
from loadertune.results import KEYWORDS, CallSite

_LOADER_CLASS = re.compile(r"([A-Z]\w*)?Loader")
_SAMPLE_METHODS = {"__getitem__", "__iter__", "__call__"}
_BY_NAME = {*(keyword.name for keyword in KEYWORDS), "collate_fn", "worker_init_fn", "timeout"}


class Survey:
    def __init__(self, site: CallSite, folder: Path) -> None:
        """`folder` is the one that the site's paths are relative to."""
        self._site = site
        self._folder = str(folder)
        self._files = [self.path_of(name) for name, _ in site.sources]
        self.program = Program(self._roots())
        tree = self.program.tree_of(self.path_of(site.file))
        self._call = call_names.call_of(site, call_names.calls_among(ast.walk(tree)))
        self._origins = Origins(self.program, self._folder, self._files)
        for expression in self._expressions_that_make_samples():
            self._origins.add(expression)

    def path_of(self, name: str) -> str:
        return os.path.abspath(os.path.join(self._folder, name.replace("\\", "/")))

    def completed(self) -> CallSite:
        """Returns the site with the facts that come from the source."""
        if self._call is None or not self._site.fingerprint:
            return self._site
        return replace(
            self._site,
            set_up=self.set_up(),
            builds_others=self._builds_others(),
            init_varies=self._init_varies(),
            takes_keywords=self._takes_keywords(),
        )

    def set_up(self) -> str:
        """Returns a hash of the code that puts the dataset together, and of the code that changes it."""
        return definitions.hash_of(sorted({*self._origins.spellings, *self._changes_to_the_dataset()}))

    def has_unseen_uses(self, seen: Collection[CallSite]) -> bool:
        """Returns True if the script may go on to build other loaders here than the seen ones."""
        if self._origins.has_a_choice and self._meets_unchecked_classes(seen):
            return True
        seen_lines = {self._line_at(place) for site in seen for place in site.callers}
        in_this_program = self.program.with_their_imports(self._files)
        for use in self._origins.callers:
            if self.program.file_of(use) in in_this_program and seen_lines.isdisjoint(self._lines_of(use)):
                return True
        built_here = sum(site == self._site for site in seen)
        return any(built_here < _turns_of(loop) for loop in self._origins.loops)

    def unseen_calls_with_a_count(self, seen_places: Collection[str]) -> Iterator[str]:
        """Yields the program's other calls that build a loader, and whose worker count is not written out."""
        seen_lines = {self._line_at(place) for place in seen_places}
        for file in self.program.with_their_imports(self._files):
            for call in call_names.calls_among(ast.walk(self.program.tree_of(file))):
                is_unseen = seen_lines.isdisjoint(self._lines_of(call))
                if is_unseen and _may_take_a_count(call) and self._builds_a_loader(call):
                    yield f"{file}:{call.lineno}"

    def _meets_unchecked_classes(self, seen: Collection[CallSite]) -> bool:
        """Returns True if the call may be given a dataset or a transform of the user's that no check saw."""
        checked = set()
        for site in seen:
            for definition in site.definitions:
                checked.add(definitions.shown(definition.name))
        for kind in self._origins.classes:
            makes_samples = not _SAMPLE_METHODS.isdisjoint(self.program.locals_of(kind))
            if makes_samples and kind.name not in checked and not _LOADER_CLASS.fullmatch(kind.name):
                return True
        return False

    def _roots(self) -> list[str]:
        """Returns the folders that the program may import from, as far as its known files show."""
        files = list(reversed(self._files))  # The script's own folder comes first, as it does in Python.
        files += [self.path_of(definition.file) for definition in self._site.definitions]
        roots = []
        for file in files:
            folder = os.path.dirname(file)
            while os.path.isfile(os.path.join(folder, "__init__.py")) and os.path.dirname(folder) != folder:
                folder = os.path.dirname(folder)
            roots.append(folder)
        return [*roots, self._folder]

    def _argument(self, name: str) -> ast.expr | None:
        assert self._call
        given: dict[str | None, ast.expr] = dict(zip(self._site.positional, self._call.args, strict=False))
        given.update((keyword.arg, keyword.value) for keyword in self._call.keywords)
        value = given.get(name)
        if isinstance(value, ast.Call) and call_names.is_ours(value) and value.args:
            return value.args[-1]
        return value

    def _expressions_that_make_samples(self) -> list[ast.expr]:
        call = self._call
        if call is None or self._site.prefix:
            return []
        dataset = self._argument("dataset")
        if dataset is None:
            return [call_names.callee_of(call), *call.args, *(keyword.value for keyword in call.keywords)]
        expressions = [call_names.callee_of(call), dataset, self._argument("collate_fn")]
        return [expression for expression in expressions if expression]

    def _builds_others(self) -> bool:
        if self._site.prefix:
            return False  # The call makes a framework's settings, which no guard can stand around.
        if self._origins.has_a_choice:
            return True
        if self._has_a_spread() and self._is_mentioned("collate_fn"):
            return True
        # A setting may be the dataset itself, unless the trace has met its classes.
        classes = set(self._site.dataset.split("/")) - {"Subset", "list"}
        return self._origins.has_settings and not (classes and classes <= self._origins.names)

    def _init_varies(self) -> bool:
        own = self._argument("worker_init_fn")
        if own is None:
            return self._has_a_spread() or not self._has_a_plain_callee()
        origins = Origins(self.program, self._folder, self._files)
        return origins.add(own) or origins.has_a_choice or isinstance(own, ast.IfExp | ast.BoolOp)

    def _takes_keywords(self) -> bool:
        assert self._call
        arguments = self._call.args
        if self._site.positional[:1] != ("dataset",) or any(isinstance(a, ast.Starred) for a in arguments):
            return False
        return _BY_NAME.isdisjoint(self._site.positional[: len(arguments)]) and self._has_a_plain_callee()

    def _has_a_plain_callee(self) -> bool:
        """Returns False for a partial or a subclass that may bring a worker_init_fn of its own."""
        assert self._call
        callee = call_names.callee_of(self._call)
        origins = Origins(self.program, self._folder, self._files)
        origins.add(callee)
        if any("worker_init_fn" in ast.unparse(kind) for kind in origins.classes):
            return False
        return "partial" not in origins.names and not origins.has_settings

    def _has_a_spread(self) -> bool:
        assert self._call
        return any(keyword.arg is None for keyword in self._call.keywords)

    def _is_mentioned(self, word: str) -> bool:
        files = [*self._files, *self.program.files_that_mention(word, self._folder)]
        theirs = [file for file in files if not os.path.basename(file).startswith(SETTINGS_MODULE)]
        return any(word in self.program.text_of(file) for file in theirs)

    @functools.cached_property
    def _sample_code(self) -> list[ast.AST]:
        nodes = []
        for definition in self._site.definitions:
            nodes += definitions.nodes_named(self.program, self.path_of(definition.file), definition.name)
        return nodes

    def _changes_to_the_dataset(self) -> Iterator[str]:
        """Spells out each statement that sets an attribute or a global which the sample code uses."""
        members = {"dataset", "collate_fn"}
        for definition in self._sample_code:
            for node in ast.walk(definition):
                if isinstance(node, ast.Attribute) and root_name_of(node) == "self":
                    members.add(node.attr)
                elif isinstance(node, Function) and not node.name.startswith("__") and node.name != "forward":
                    members.add(node.name)
        variables = {definition.name for definition in self._site.definitions}
        for file in self.program.with_their_imports(self._files):
            if os.path.basename(file).startswith(SETTINGS_MODULE):
                continue
            for node in ast.walk(self.program.tree_of(file)):
                for target in self._written_by(node, members, variables):
                    yield f"{type(node).__name__} {target}"

    def _written_by(self, node: ast.AST, members: set[str], variables: set[str]) -> Iterator[str]:
        if isinstance(node, ast.Global):
            yield from variables.intersection(node.names)
        if isinstance(node, ast.Call) and source.name_of(node.func) == "setattr":
            yield " ".join(definitions.loose_words_of(node))
        targets = [target.node for target in written_by(node)]
        if isinstance(node, ast.Expr) and isinstance(node.value, ast.Call):
            targets.append(node.value.func)  # A method such as `set_size` is called for its effect.
        for target in targets:
            if not isinstance(target, ast.Attribute) or ast.unparse(target.value) == "self":
                continue
            if target.attr in members:
                yield " ".join(definitions.loose_words_of(target))
        for target in targets:
            is_in_a_loop = any(isinstance(outer, source.LoopNode) for outer in self.program.around(node))
            is_a_change = not isinstance(node, ast.Expr) and is_in_a_loop
            if is_a_change and isinstance(target, ast.Name) and target.id in variables:
                yield target.id

    def _builds_a_loader(self, call: ast.Call) -> bool:
        name = call_names.name_of(call)
        names = [name]
        for statement in self.program.bindings_of(Global(self.program.file_of(call), name)):
            if isinstance(statement, Import):
                names += [alias.name for alias in statement.names if alias.asname == name]
        if name == "partial" and call.args:
            names.append(source.name_of(call.args[0]))
        return name == self._site.call or any(_LOADER_CLASS.fullmatch(other) for other in names)

    def _line_at(self, place: str) -> str:
        file, _, line = place.rpartition(":")
        return f"{self.path_of(file)}:{line}"

    def _lines_of(self, node: ast.AST) -> list[str]:
        assert isinstance(node, ast.expr)
        file = self.program.file_of(node)
        return [f"{file}:{line}" for line in range(node.lineno, (node.end_lineno or node.lineno) + 1)]


def _turns_of(loop: ast.For) -> int:
    """A loop whose length is not written out counts as having two turns."""
    return len(loop.iter.elts) if isinstance(loop.iter, ast.Tuple | ast.List) else 2


def _may_take_a_count(call: ast.Call) -> bool:
    before_the_count = 5  # This many of DataLoader's parameters come before `num_workers`.
    values = call.args[before_the_count:]
    values += [keyword.value for keyword in call.keywords if keyword.arg is None or "workers" in keyword.arg]
    return any(not isinstance(value, ast.Constant) for value in values)
