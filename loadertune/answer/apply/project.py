"""Finds a result's calls in the user's project, and refuses those that `apply` must not edit.

A result may be a stranger's, so no path in it is trusted. It may also be old, so the code that it checked is
compared with the code that the project has now.
"""

import ast
import os
import re
import stat
from dataclasses import replace
from pathlib import Path

from loadertune.analysis import definitions
from loadertune.analysis.program import Program, root_name_of
from loadertune.analysis.source import is_library
from loadertune.answer import call_names
from loadertune.answer.apply.call import Call
from loadertune.answer.apply.source_file import SourceFile
from loadertune.answer.calls import CallAnswer
from loadertune.answer.reach import guard
from loadertune.answer.reach.alternatives import Alternative
from loadertune.answer.reach.survey import Survey
from loadertune.errors import LoadertuneError

OR_EXEC = "`loadertune exec` trains with the answer and edits nothing."
TUNE_AGAIN = "Tune again with `loadertune run`."
_WRITE_PERMISSIONS = stat.S_IWUSR | stat.S_IWGRP | stat.S_IWOTH


def changed_since_the_tuning(name: str) -> LoadertuneError:
    """Returns the error for a file, a call or a definition that is no longer what was checked."""
    return LoadertuneError(f"{name} has changed since the tuning, so nothing was edited. {TUNE_AGAIN}")


class Project:
    """The folder in which `apply` runs. `files` has each file that has been opened for an edit."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder.resolve()
        self.files: dict[Path, SourceFile] = {}

    def path_of(self, answer: CallAnswer) -> Path:
        """Returns the file that has the answer's call. Raises if it is missing or must not be edited."""
        name = answer.site.file
        path = self.folder / name.replace("\\", "/")
        if not os.path.isfile(path):
            raise LoadertuneError(
                f"There is no {name} in {self.folder}. Run this in the folder where you ran `loadertune run`."
            )
        obstacle = _obstacle_to_editing(path, self.folder)
        if obstacle:
            raise LoadertuneError(f"The loader is built in {name}, which {obstacle}. {OR_EXEC}")
        return path.resolve()

    def call_of(self, answer: CallAnswer) -> Call:
        """Returns the answer's call, ready to edit. Raises if the file no longer has it.

        It also raises if the loader is built through an earlier answer's patch of DataLoader
        (`building_with`), which would override the edit.
        """
        site = answer.site
        path = self.path_of(answer)
        if not (site.fingerprint and site.sources):
            raise LoadertuneError(
                f"This result does not say which call at {site.place} builds the loader. If an earlier"
                f" release saved it, tune again. Otherwise, {OR_EXEC}"
            )
        saved_digests = dict(site.sources)
        if not saved_digests.get(site.file):
            raise changed_since_the_tuning(site.file)
        if path not in self.files:
            try:
                self.files[path] = SourceFile(path.read_bytes())
            except (OSError, SyntaxError, ValueError) as error:
                raise LoadertuneError(f"Cannot edit {site.file}: {error}. {OR_EXEC}") from None
        file = self.files[path]
        node = call_names.call_of(site, call_names.calls_among(ast.walk(file.tree)))
        if node is None:
            raise changed_since_the_tuning(site.file)
        earlier_code = self._earlier_code_around(node, answer)
        if _is_in_an_earlier_patch(node, file) or "def building_with(" in earlier_code:
            raise LoadertuneError(
                f"The loader is built through an earlier answer in {site.file}, which would override this"
                f" one. Take its `tuned(...)` off the call in your code. {TUNE_AGAIN}"
            )
        prefix = answer.framework.keyword_prefix if site.prefix else ""
        return Call(file, node, site.positional, prefix)

    def alternatives_of(self, answer: CallAnswer) -> list[Alternative]:
        """Returns the ways in which the call's dataset may be built, or [] if some of them are unknown."""
        return Survey(answer.site, self.folder).alternatives()

    def has_a_spare_wrapper(self, answer: CallAnswer, call: Call) -> bool:
        """Returns True if an earlier `apply` wrapped the call in `tuned(...)`, and that gives only keywords.

        The new answer can then take its place. A wrapper that adds code must stay, since the data was checked
        with that code.
        """
        earlier_code = self._earlier_code_around(call.node, answer)
        return bool(earlier_code) and not re.search(r"def \w*(init_worker|wrap_dataset)\(", earlier_code)

    def _earlier_code_around(self, call: ast.Call, answer: CallAnswer) -> str:
        """Returns the source of the module that an earlier `apply` generated for this call, or else "".

        It counts only if the call was already wrapped as `module.tuned(DataLoader)(...)` when it was tuned.
        """
        if not answer.site.was_wrapped or not call_names.is_as_tuned(call, answer.site):
            return ""
        wrappers = call_names.wrappers_of(call)
        if not wrappers:
            return ""
        module = root_name_of(wrappers[-1].func)
        return Program([]).text_of(str(self.path_of(answer).with_name(f"{module}.py")))

    def with_todays_source(self, answer: CallAnswer) -> CallAnswer:
        """Returns the answer with its facts about the DataLoader call updated from the present source.

        For example, a helper function may have gained a caller, and so build a loader that was not checked.
        The hash of the code that builds the dataset (`set_up`) stays as it was saved, so that a change to it
        can still be found.
        """
        workloads = []
        for workload in answer.workloads:
            saved = workload.site or answer.site
            now = Survey(saved, self.folder).completed()
            site = replace(now, set_up=saved.set_up, builds_others=saved.builds_others or now.builds_others)
            workloads.append(workload.but(site=site))
        return replace(answer, workloads=tuple(workloads))

    def require_the_checked_code(self, answer: CallAnswer, call: Call) -> None:
        """Raises unless the call, and the code that makes its samples, are as they were in the tuning.

        The tuned settings were shown to be safe only for that code. `site.checked` lists its classes and
        functions, and `site.set_up` is a hash of the code that builds the dataset. If a result lacks those,
        whole files are compared.
        """
        for site in guard.sites_of(answer):
            changed_files = call_names.changed_files([site], self.folder)
            if site.checked is None or not site.set_up:
                if changed_files:  # Such a result does not say which parts of those files matter.
                    raise changed_since_the_tuning(changed_files[0])
                continue
            survey = Survey(site, self.folder)
            for used in site.checked.definitions:
                path = survey.path_of(used.file)
                if not definitions.is_unchanged(survey.program, path, used.name, used.digest):
                    raise changed_since_the_tuning(f"`{definitions.shown(used.name)}` in {used.file}")
            if not call_names.is_as_tuned(call.node, site):
                raise changed_since_the_tuning(f"The call at {site.place}")
            if survey.set_up() != site.set_up:
                raise changed_since_the_tuning(f"The code that builds or changes the dataset of {site.place}")

    def require_no_unchecked_dataset(self, answer: CallAnswer) -> None:
        """Raises if an edit to a Trainer's fields would give workers to a dataset that was not checked.

        The Hugging Face Trainer uses one set of fields for all its loaders, including those for prediction.
        """
        if answer.settings.num_workers == 0:
            return
        place = Survey(answer.site, self.folder).unchecked_use_of_the_trainer(guard.sites_of(answer))
        if place:
            raise LoadertuneError(
                f"The Trainer would also use the new settings for the dataset at {place}, which was not"
                f" checked, so nothing was edited. {OR_EXEC} It leaves that dataset's loader alone."
            )


def _is_in_an_earlier_patch(call: ast.Call, file: SourceFile) -> bool:
    """Returns True if the call is inside `building_with`, a function from an earlier answer of loadertune's.

    No edit has an effect there. That function patches DataLoader and calls the original `__init__` directly,
    so a second patch would not see the call.
    """
    for statement in file.tree.body:
        if isinstance(statement, ast.FunctionDef) and statement.name == "building_with":
            return call in ast.walk(statement)
    return False


def _obstacle_to_editing(path: Path, folder: Path) -> str | None:
    """Returns the reason why `apply` must not edit this file, or None if it may."""
    real = path.resolve()
    if is_library(str(real)):
        return "belongs to an installed package"
    if not real.is_relative_to(folder):
        return f"is outside {folder}"
    if path.is_symlink():
        return "is a link"
    if real.suffix != ".py":
        return "is not a .py file"
    # The mode is tested too, since root has access even to a file that nobody may write.
    if not os.access(real, os.W_OK) or not real.stat().st_mode & _WRITE_PERMISSIONS:
        return "is read-only"
    return None
