"""Decides how an edited file imports the module that has the answer's code, and what that module is called.

The module is saved beside the edited file. A tuning has seen that file loaded in one way, but it may also be
run as a script, run with `python -m`, imported with or without its package, or loaded by its path. A plain
import is written only if the file's own imports prove that it works. Otherwise the import suits each way.
"""

import ast
import os
import re
import sys
from collections.abc import Collection
from pathlib import Path

from loadertune.analysis.program import Program
from loadertune.answer.apply.source_file import SourceFile
from loadertune.answer.heading import without_heading
from loadertune.answer.names import SETTINGS_MODULE

# A file that is loaded by its path may have any `__package__`, so only trying the import can tell. Even a
# program outside the project may load it in that way. The ImportWarning is raised under `-W error`.
_HOWEVER_IT_IS_LOADED = """\
try:
    from . {statement}
except (ImportError, ImportWarning):
    import os
    import sys

    sys.path.append(os.path.dirname(os.path.abspath(__file__)))
    {statement}"""


class Importer:
    """Chooses the module's name and its imports for one project."""

    def __init__(self, folder: Path) -> None:
        self._folder = str(folder)
        self._program = Program([])

    def name_for_the_module(self, source: str, importing: dict[Path, SourceFile]) -> str:
        """Returns a name for a module with this source, which is to be saved beside each of these files."""
        name = SETTINGS_MODULE
        number = 1
        while not self._is_free(name, source, importing):
            number += 1
            name = f"{SETTINGS_MODULE}_{number}"
        return name

    def _is_free(self, name: str, source: str, importing: dict[Path, SourceFile]) -> bool:
        """Returns True if a generated module of this name would replace or hide none of the user's code.

        A file of that name is no obstacle if it has the same `source` already, from an earlier `apply`.
        `importing` has the edited files, beside each of which the module is to be saved.
        """
        if any(name in file.variables for file in importing.values()):
            return False
        is_saved_already = False
        for path in importing:
            module = path.with_name(f"{name}.py")
            if module.is_file():
                if without_heading(self._program.text_of(str(module))) != without_heading(source):
                    return False
                is_saved_already = True
            elif os.path.lexists(module) or module.with_suffix("").exists():
                return False
        return is_saved_already or not self._is_used_anywhere(name, importing)

    def _is_used_anywhere(self, name: str, edited: Collection[Path]) -> bool:
        """Returns True if any of the project's Python files has this name, in its text or as its own.

        Even a name in another file may clash: through `import *`, as an attribute of the package, or as a
        module in another folder on `sys.path`.
        """
        word = re.compile(rf"\b{name}\b")
        for file in [*map(str, edited), *self._python_files()]:
            if Path(file).stem == name or word.search(self._program.text_of(file)):
                return True
        return False

    def statement_for(
        self, statement: str, path: Path, file: SourceFile, call: ast.Call, in_package: bool
    ) -> str:
        """Returns the form of an `import module` statement that will work in this file, before this call.

        The module is saved beside the file. The import is relative or plain if the file's own imports show
        that this works, and otherwise it tries both. `in_package` is True if the tuning saw the file as a
        part of a package.
        """
        imports = file.imports_before(call)
        if any(isinstance(node, ast.ImportFrom) and node.level for node in imports):
            return f"from . {statement}"
        if not in_package and _imports_from_its_own_folder(imports, path.parent):
            return statement
        return _HOWEVER_IT_IS_LOADED.format(statement=statement)

    def _python_files(self) -> list[str]:
        # Every file has the empty word.
        return list(self._program.files_that_mention("", self._folder))


def _imports_from_its_own_folder(imports: list[ast.Import | ast.ImportFrom], folder: Path) -> bool:
    """Returns True if one of these absolute imports shows that the folder is on `sys.path`."""
    for statement in imports:
        if isinstance(statement, ast.ImportFrom):
            modules = [statement.module or ""]
        else:
            modules = [alias.name for alias in statement.names]
        for module in modules:
            top_level = module.split(".")[0]
            if top_level in sys.stdlib_module_names:
                continue
            if (folder / f"{top_level}.py").is_file() or (folder / top_level / "__init__.py").is_file():
                return True
    return False
