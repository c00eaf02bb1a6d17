"""Which files `apply` may touch. A result may be a stranger's, so no path in it is trusted."""

import ast
import os
from pathlib import Path

from loadertune.analysis.source import is_library
from loadertune.answer import call_names
from loadertune.answer.apply.call import Call
from loadertune.answer.apply.source_file import SourceFile
from loadertune.answer.calls import CallAnswer
from loadertune.answer.names import SETTINGS_MODULE
from loadertune.errors import LoadertuneError

OR_EXEC = "`loadertune exec` trains with the answer and edits nothing."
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
        named = call_names.named(call_names.calls_among(ast.walk(file.tree)), site.call)
        if not 0 <= site.nth < len(named):
            raise changed_since_the_tuning(site.file)
        prefix = answer.framework.keyword_prefix if site.prefix else ""
        return Call(file, named[site.nth], site.positional, prefix)

    def name_for_the_module(self, text: str, folders: set[Path]) -> str:
        """Returns a name that is free in each of these folders, or whose file has this very text."""

        def is_free(path: Path) -> bool:
            if path.is_file():
                return path.read_bytes().splitlines() == text.encode().splitlines()
            return not (os.path.lexists(path) or path.with_suffix("").exists())

        name = SETTINGS_MODULE
        number = 1
        while not all(is_free(folder / f"{name}.py") for folder in folders):
            number += 1
            name = f"{SETTINGS_MODULE}_{number}"
        return name
