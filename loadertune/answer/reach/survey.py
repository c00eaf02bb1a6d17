"""Works out what the source shows about one call that builds a loader.

A tuning sees only the loaders of one run. The source shows whether the same call may build others, whether it
may be given another worker_init_fn, and which code puts its dataset together. `run` saves these facts in the
call's site, for the screen and the snippet. `apply` works them out again, since the program may have been
edited meanwhile.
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
from loadertune.answer.reach import spreads
from loadertune.answer.reach.alternatives import Alternative, alternatives_of
from loadertune.answer.reach.origins import Origins
from loadertune.answer.reach.trainer_datasets import calls_with_another_dataset
from loadertune.results import KEYWORDS, CallSite

_LOADER_CLASS = re.compile(r"([A-Z]\w*)?Loader")
_SAMPLE_METHODS = {"__getitem__", "__iter__", "__call__"}
# The guard reads or sets these arguments as keywords, so it cannot go around a call that has one by position.
_GUARDS_KEYWORDS = {"collate_fn", "worker_init_fn", "timeout"} | {keyword.name for keyword in KEYWORDS}
_POSITION_OF_NUM_WORKERS = 5
# A loop whose length is not written out is taken to have this many turns.
_ASSUMED_TURNS = 2


class Survey:
    """Answers questions about one call, from the project's source as it is now."""

    def __init__(self, site: CallSite, folder: Path) -> None:
        """Finds the loader's call that `site` records, and traces its dataset back through the source.

        `folder` is the one that the site's paths are relative to.
        """
        self._site = site
        self._folder = str(folder)
        self._files = [self.path_of(name) for name, _ in site.sources]
        self.program = Program(self._import_roots())
        self._call = call_names.call_of(site, self._calls_in(self.path_of(site.file)))
        self._origins = self._new_origins()
        for expression in self._expressions_that_make_samples():
            self._origins.add(expression)

    def path_of(self, name: str) -> str:
        """Returns the absolute path of a file that a result names, even one that was saved on Windows."""
        return os.path.abspath(os.path.join(self._folder, name.replace("\\", "/")))

    def completed(self) -> CallSite:
        """Returns the record of the loader's call, with the facts that only the source can show.

        They say whether the call may build other loaders, get another worker_init_fn, or be wrapped in a
        function that edits its keywords. There is also a hash of the code that builds the dataset. The record
        is returned unchanged if the call cannot be found.
        """
        if self._call is None or not self._site.fingerprint:
            return self._site
        builds_others = self._builds_others(self._origins)
        choices = self._origins.choices
        return replace(
            self._site,
            set_up=self.set_up(),
            builds_others=builds_others,
            depends_on=choices[0] if choices else "",
            possible_classes=self._possible_classes() if builds_others else (),
            has_torchs_defaults=self._calls_torchs_loader(),
            init_varies=self._init_varies(),
            takes_keywords=self._takes_keywords(),
        )

    def alternatives(self) -> list[Alternative]:
        """Returns the ways in which the call's dataset may be built, or [] if some of them are unknown."""
        dataset = self._argument("dataset") if self._call else None
        if dataset is None:
            return []
        return alternatives_of(dataset, self.program, self._new_origins())

    def set_up(self) -> str:
        """Returns a hash of the code that puts the dataset together, and of the code that changes it.

        `apply` compares it with the saved hash, to notice an edit since the tuning.
        """
        spellings = {*self._origins.spellings, *self._changes_to_the_dataset()}
        return definitions.hash_of(sorted(spellings))

    def has_unseen_uses(self, seen: Collection[CallSite]) -> bool:
        """Returns True if the source suggests that this call builds more loaders than the tuning saw.

        `seen` has a record of the call behind each loader that was built before the script was stopped.
        """
        if self.unchecked_use_of_the_trainer(seen):
            return True
        if self._origins.has_a_choice and self._meets_unchecked_classes(seen):
            return True

        seen_lines = self._lines_that_led_to(seen)
        files_of_this_program = self.program.with_their_imports(self._files)
        for caller in self._origins.callers:
            is_in_this_program = self.program.file_of(caller) in files_of_this_program
            if is_in_this_program and seen_lines.isdisjoint(self._places_of(caller)):
                return True

        loaders_built_here = list(seen).count(self._site)
        return any(loaders_built_here < _turns_of(loop) for loop in self._origins.loops)

    def unchecked_use_of_the_trainer(self, seen: Collection[CallSite]) -> str | None:
        """Returns `file:line` of a call that gives a Trainer a kind of dataset that was not checked.

        It returns None if there is no such call, or if the tuned call does not make a Hugging Face Trainer's
        arguments. `seen` has a record of the call behind each loader that the tuning saw.
        """
        if not self._site.prefix:
            return None
        calls = []
        for file in self.program.with_their_imports(self._files):
            calls += self._calls_in(file)
        seen_lines = self._lines_that_led_to(seen)
        for call in calls_with_another_dataset(calls, self._new_origins):
            if seen_lines.isdisjoint(self._places_of(call)):
                file = self.program.file_of(call)
                return f"{os.path.basename(file)}:{call.lineno}"
        return None

    def _lines_that_led_to(self, sites: Collection[CallSite]) -> set[str]:
        """Returns `file:line` for each line of the user's that was running as these loaders were built."""
        lines: set[str] = set()
        for site in sites:
            lines.update(self._absolute_place(place) for place in site.callers)
        return lines

    def unseen_calls_with_a_count(self, seen_places: Collection[str]) -> Iterator[str]:
        """Yields `file:line` for each loader's call that did not run, and whose worker count is a variable.

        A flag of the script that sets the tuned loader's worker count may set theirs too. `seen_places` has
        `file:line` for the calls that did run.
        """
        seen_lines = {self._absolute_place(place) for place in seen_places}
        for file in self.program.with_their_imports(self._files):
            for call in self._calls_in(file):
                is_unseen = seen_lines.isdisjoint(self._places_of(call))
                if is_unseen and _may_take_a_variable_count(call) and self._builds_a_loader(call):
                    yield f"{file}:{call.lineno}"

    def _new_origins(self) -> Origins:
        """Returns a new tracer, which follows expressions back through this project's source."""
        return Origins(self.program, self._folder, self._files)

    def _calls_in(self, file: str) -> list[ast.Call]:
        return call_names.calls_among(ast.walk(self.program.tree_of(file)))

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

    def _import_roots(self) -> list[str]:
        """Returns the folders that the program may import from, as far as its known files show."""
        files = list(reversed(self._files))  # The script's own folder comes first, as it does in Python.
        files += [self.path_of(definition.file) for definition in self._site.definitions]
        roots = [_folder_above_its_package(file) for file in files]
        return [*roots, self._folder]

    def _argument(self, name: str) -> ast.expr | None:
        """Returns the user's expression for one argument of the loader's call, or None if it is not given.

        If `loadertune apply` has wrapped that expression in a call of its own, this returns what is inside.
        """
        assert self._call
        given: dict[str | None, ast.expr] = dict(zip(self._site.positional, self._call.args, strict=False))
        for keyword in self._call.keywords:
            given[keyword.arg] = keyword.value
        value = given.get(name)
        if isinstance(value, ast.Call) and call_names.is_ours(value) and value.args:
            return value.args[-1]
        return value

    def _expressions_that_make_samples(self) -> list[ast.expr]:
        """Returns the expressions in the loader's call that decide its samples: callee, dataset, collate_fn.

        If no argument is known to be the dataset, all are returned. The list is empty if the call was not
        found, or if it only makes a framework's settings.
        """
        call = self._call
        if call is None or self._site.prefix:
            return []
        callee = call_names.callee_of(call)
        dataset = self._argument("dataset")
        if dataset is None:
            keyword_values = [keyword.value for keyword in call.keywords]
            return [callee, *call.args, *keyword_values]
        collate_fn = self._argument("collate_fn")
        if collate_fn is None:
            return [callee, dataset]
        return [callee, dataset, collate_fn]

    def _possible_classes(self) -> tuple[str, ...]:
        """Returns the classes that the call's dataset may have, if the class alone shows a checked loader.

        That is so if one constructor call builds the checked class, and neither that call nor the rest of the
        loader's call has a choice in it. Otherwise the result is empty.
        """
        alternatives = self.alternatives()
        constructors = {other.call for other in alternatives if other.class_name == self._site.dataset_class}
        if len(constructors) != 1:
            return ()
        origins = self._new_origins()
        origins.add_one_branch(constructors.pop())
        for expression in self._expressions_that_make_samples():
            if expression is not self._argument("dataset"):
                origins.add(expression)
        if self._builds_others(origins):
            return ()
        return tuple(sorted({other.class_name for other in alternatives}))

    def _builds_others(self, origins: Origins) -> bool:
        """Returns True if the call may also build a loader with another dataset, transform or collate_fn.

        The tuned settings were not checked with those, and must be kept from such a loader. `origins` has
        traced the code that makes the samples.
        """
        if self._site.prefix:
            return False  # The call makes a framework's settings, and no guard can go around that.
        if origins.has_a_choice:
            return True
        if self._may_unpack("collate_fn") and self._is_mentioned("collate_fn"):
            return True
        if not origins.has_settings:
            return False
        # A value from outside the source may be the dataset itself, unless the trace has met its classes.
        classes = set(self._site.dataset.split("/")) - {"Subset", "list"}
        has_met_its_classes = bool(classes) and classes <= origins.names
        return not has_met_its_classes

    def _init_varies(self) -> bool:
        """Returns True if the loader may get another worker_init_fn than the one that the tuning saw."""
        if self._callee_may_add("worker_init_fn"):
            return True
        given = self._argument("worker_init_fn")
        if given is None:
            return self._may_unpack("worker_init_fn")
        origins = self._new_origins()
        is_a_setting = origins.add(given)
        return is_a_setting or origins.has_a_choice or isinstance(given, ast.IfExp | ast.BoolOp)

    def _takes_keywords(self) -> bool:
        """Returns True if a function around the call would see the arguments that its DataLoader gets.

        The dataset must come first. `collate_fn`, `worker_init_fn`, `timeout` and the tuned keywords must not
        be given by position, and the callee must not add a function of its own.
        """
        assert self._call
        arguments = self._call.args
        if self._site.positional[:1] != ("dataset",):
            return False
        if any(isinstance(argument, ast.Starred) for argument in arguments):
            return False
        given_by_position = self._site.positional[: len(arguments)]
        if not _GUARDS_KEYWORDS.isdisjoint(given_by_position):
            return False
        # Another library's loader may add functions of its own, as MONAI's does.
        if self._origins_of_the_callee.libraries - {"torch"}:
            return False
        return not self._callee_may_add("worker_init_fn") and not self._callee_may_add("collate_fn")

    @functools.cached_property
    def _origins_of_the_callee(self) -> Origins:
        """Where the class or function that builds the loader comes from, as far as the source shows."""
        assert self._call
        origins = self._new_origins()
        origins.add(call_names.callee_of(self._call))
        return origins

    def _callee_may_add(self, keyword: str) -> bool:
        """Returns True if what is called to build the loader may itself pass this keyword to DataLoader.

        That is so for a subclass that mentions the keyword, for a partial, and for a callee that is unknown.
        """
        origins = self._origins_of_the_callee
        if any(keyword in ast.unparse(kind) for kind in origins.classes):
            return True
        return "partial" in origins.names or origins.has_settings

    def _calls_torchs_loader(self) -> bool:
        """Returns True if the callee is torch's DataLoader, and no subclass, partial or other function."""
        origins = self._origins_of_the_callee
        is_indirect = origins.classes or origins.called or origins.has_settings or origins.has_a_choice
        return self._site.call == "DataLoader" and origins.libraries == {"torch"} and not is_indirect

    def _may_unpack(self, name: str) -> bool:
        """Returns True if the loader's call may get this keyword from an argument such as `**kwargs`."""
        assert self._call
        if any(keyword.arg == name for keyword in self._call.keywords):
            return False  # Python refuses a keyword that is given twice.
        for keyword in self._call.keywords:
            if keyword.arg is None and spreads.may_hold(keyword.value, name, self.program, self._origins):
                return True
        return False

    def _is_mentioned(self, word: str) -> bool:
        """Returns True if any of the user's own files has this word."""
        files = [*self._files, *self.program.files_that_mention(word, self._folder)]
        return any(word in self.program.text_of(file) for file in files if not _is_from_apply(file))

    def _changes_to_the_dataset(self) -> Iterator[str]:
        """Yields a text for each statement that may change an attribute or a global that makes samples.

        The texts are hashed, so that adding a line such as `dataset.size = 64` after the tuning is noticed.
        """
        members = self._members_of_the_sample_code()
        variables = {definition.name for definition in self._site.definitions}
        for file in self.program.with_their_imports(self._files):
            if _is_from_apply(file):
                continue
            for node in ast.walk(self.program.tree_of(file)):
                for target in self._changed_by(node, members, variables):
                    yield f"{type(node).__name__} {target}"

    def _members_of_the_sample_code(self) -> set[str]:
        """Returns the names of the attributes and methods through which a script could change its samples."""
        sample_code = []
        for definition in self._site.definitions:
            sample_code += definitions.nodes_named(
                self.program, self.path_of(definition.file), definition.name
            )
        members = {"dataset", "collate_fn"}
        for code in sample_code:
            for node in ast.walk(code):
                if isinstance(node, ast.Attribute) and root_name_of(node) == "self":
                    members.add(node.attr)
                elif isinstance(node, Function) and not node.name.startswith("__") and node.name != "forward":
                    members.add(node.name)
        return members

    def _changed_by(self, node: ast.AST, members: set[str], variables: set[str]) -> Iterator[str]:
        """Yields, as text, the attributes in `members` and globals in `variables` that `node` may change."""
        if isinstance(node, ast.Global):
            yield from variables.intersection(node.names)
        if isinstance(node, ast.Call) and source.name_of(node.func) == "setattr":
            yield " ".join(definitions.loose_words_of(node))

        targets = [target.node for target in written_by(node)]
        if isinstance(node, ast.Expr) and isinstance(node.value, ast.Call):
            targets.append(node.value.func)  # A method such as `set_size` is called for its effect.
        for target in targets:
            if isinstance(target, ast.Attribute):
                if target.attr in members and ast.unparse(target.value) != "self":
                    yield " ".join(definitions.loose_words_of(target))
            elif isinstance(target, ast.Name) and target.id in variables:
                # Outside a loop, an assignment defines the variable and does not change it.
                is_in_a_loop = any(isinstance(outer, source.LoopNode) for outer in self.program.around(node))
                if is_in_a_loop and not isinstance(node, ast.Expr):
                    yield target.id

    def _builds_a_loader(self, call: ast.Call) -> bool:
        """Returns True if the callee's name, or the name behind its alias or partial, is a loader's."""
        name = call_names.name_of(call)
        if name == self._site.call:
            return True
        names = [name]
        variable = Global(self.program.file_of(call), name)
        for statement in self.program.bindings_of(variable):
            if isinstance(statement, Import):
                names += [alias.name for alias in statement.names if alias.asname == name]
        if name == "partial" and call.args:
            names.append(source.name_of(call.args[0]))
        return any(_LOADER_CLASS.fullmatch(other) for other in names)

    def _absolute_place(self, place: str) -> str:
        """Returns a saved `file:line` with the file's absolute path."""
        file, _, line = place.rpartition(":")
        return f"{self.path_of(file)}:{line}"

    def _places_of(self, node: ast.AST) -> list[str]:
        """Returns `file:line` for each line that an expression covers."""
        assert isinstance(node, ast.expr)
        file = self.program.file_of(node)
        last_line = node.end_lineno or node.lineno
        return [f"{file}:{line}" for line in range(node.lineno, last_line + 1)]


def _is_from_apply(file: str) -> bool:
    """Returns True if the file is named like the module in which `apply` saves an answer."""
    return os.path.basename(file).startswith(SETTINGS_MODULE)


def _folder_above_its_package(file: str) -> str:
    """Returns the nearest folder around a file that has no __init__.py."""
    folder = os.path.dirname(file)
    while os.path.isfile(os.path.join(folder, "__init__.py")) and os.path.dirname(folder) != folder:
        folder = os.path.dirname(folder)
    return folder


def _turns_of(loop: ast.For) -> int:
    """Returns the number of times that a loop runs, which is a guess unless its items are written out."""
    if isinstance(loop.iter, ast.Tuple | ast.List):
        return len(loop.iter.elts)
    return _ASSUMED_TURNS


def _may_take_a_variable_count(call: ast.Call) -> bool:
    """Returns True if an argument that may be the call's worker count is anything but a constant."""
    values = call.args[_POSITION_OF_NUM_WORKERS:]
    for keyword in call.keywords:
        if keyword.arg is None or "workers" in keyword.arg:
            values.append(keyword.value)
    return any(not isinstance(value, ast.Constant) for value in values)
