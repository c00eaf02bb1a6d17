"""Which files `apply` may touch. A result may be a stranger's, so no path in it is trusted."""

import ast
import os
import re
from dataclasses import replace
from pathlib import Path

from loadertune.analysis import definitions
from loadertune.analysis.program import Program
from loadertune.analysis.source import is_library
from loadertune.answer import call_names
from loadertune.answer.apply.call import Call
from loadertune.answer.apply.source_file import SourceFile
from loadertune.answer.calls import CallAnswer
from loadertune.answer.names import SETTINGS_MODULE
from loadertune.answer.reach import guard
from loadertune.answer.reach.survey import Survey
from loadertune.errors import LoadertuneError

OR_EXEC = "`loadertune exec` trains with the answer and edits nothing."
_LOADS_BY_PATH = re.compile(r"spec_from_file_location|SourceFileLoader|run_path|load_source")
TUNE_AGAIN = "Tune again with `loadertune run`."


def changed_since_the_tuning(name: str) -> LoadertuneError:
    return LoadertuneError(f"{name} has changed since the tuning, so nothing was edited. {TUNE_AGAIN}")


class Project:
    def __init__(self, folder: Path) -> None:
        self.folder = folder.resolve()
        self.files: dict[Path, SourceFile] = {}

    def path_of(self, answer: CallAnswer) -> Path:
        name = answer.site.file
        path = self.folder / name.replace("\\", "/")
        if not os.path.isfile(path):
            raise LoadertuneError(
                f"There is no {name} in {self.folder}. Run this in the folder where you ran `loadertune run`."
            )
        real = path.resolve()
        obstacles = {
            "belongs to an installed package": is_library(str(real)),
            f"is outside {self.folder}": not real.is_relative_to(self.folder),
            "is a link": path.is_symlink(),
            "is not a .py file": real.suffix != ".py",
            "is read-only": not (os.access(real, os.W_OK) and real.stat().st_mode & 0o222),
        }
        for why, applies in obstacles.items():
            if applies:
                raise LoadertuneError(f"The loader is built in {name}, which {why}. {OR_EXEC}")
        return real

    def call_of(self, answer: CallAnswer) -> Call:
        site = answer.site
        path = self.path_of(answer)
        if not (site.fingerprint and site.sources):
            raise LoadertuneError(
                f"This result does not say which call at {site.place} builds the loader. If an earlier"
                f" release saved it, tune again. Otherwise, {OR_EXEC}"
            )
        if not dict(site.sources).get(site.file):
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
        prefix = answer.framework.keyword_prefix if site.prefix else ""
        return Call(file, node, site.positional, prefix)

    def with_todays_source(self, answer: CallAnswer) -> CallAnswer:
        """Returns the answer with what the source shows now. A helper may have gained a caller, for one."""
        workloads = []
        for workload in answer.workloads:
            saved = workload.site or answer.site
            now = Survey(saved, self.folder).completed()
            site = replace(now, set_up=saved.set_up, builds_others=saved.builds_others or now.builds_others)
            workloads.append(workload.but(site=site))
        return replace(answer, workloads=tuple(workloads))

    def require_the_checked_code(self, answer: CallAnswer, call: Call) -> None:
        """Raises unless the call, and the code that makes its samples, are as they were in the tuning."""
        for site in guard.sites_of(answer):
            changed_files = call_names.changed_files([site], self.folder)
            if site.checked is None or not site.set_up:
                if changed_files:  # Such a result does not say which parts of those files matter.
                    raise changed_since_the_tuning(changed_files[0])
                continue
            survey = Survey(site, self.folder)
            for used in site.checked.definitions:
                if not definitions.is_unchanged(
                    survey.program, survey.path_of(used.file), used.name, used.digest
                ):
                    raise changed_since_the_tuning(f"`{definitions.shown(used.name)}` in {used.file}")
            if not call_names.is_as_tuned(call.node, site):
                raise changed_since_the_tuning(f"The call at {site.place}")
            if survey.set_up() != site.set_up:
                raise changed_since_the_tuning(f"The code that builds or changes the dataset of {site.place}")

    def may_load_by_path(self, path: Path) -> bool:
        """Returns True if another of the project's files names this one, and loads some file by its path."""
        return any(_LOADS_BY_PATH.search(text) for text in self._texts_that_name(path))

    def may_import_by_its_bare_name(self, path: Path) -> bool:
        statement = re.compile(rf"^\s*(from|import)\s+(\w+,\s*)*{re.escape(path.stem)}\b", re.MULTILINE)
        return any(statement.search(text) for text in self._texts_that_name(path))

    def _texts_that_name(self, path: Path) -> list[str]:
        program = Program([])
        files = program.files_that_mention(path.stem, str(self.folder))
        return [program.text_of(file) for file in files if Path(file) != path]

    def name_for_the_module(self, text: str, folders: set[Path]) -> str:
        """Returns a name that is no variable's, and is free in these folders or has this very text."""
        variables = set()
        for file in self.files.values():
            variables |= file.variables

        def is_free(path: Path) -> bool:
            if path.stem in variables:
                return False
            if path.is_file():
                return path.read_bytes().splitlines() == text.encode().splitlines()
            return not (os.path.lexists(path) or path.with_suffix("").exists())

        name = SETTINGS_MODULE
        number = 1
        while not all(is_free(folder / f"{name}.py") for folder in folders):
            number += 1
            name = f"{SETTINGS_MODULE}_{number}"
        return name
