"""Turns a result into the new content of the project's files, and into the diff that shows it."""

import difflib
import io
import logging
import sys
from dataclasses import dataclass, replace
from pathlib import Path

from loadertune.answer.apply.edits import Edit, edit_beside_the_flags, whole_edit
from loadertune.answer.apply.importing import Importer
from loadertune.answer.apply.project import OR_EXEC, Project
from loadertune.answer.calls import CallAnswer, answers_for_the_script, module_of
from loadertune.answer.heading import heading_of
from loadertune.answer.reach import guard
from loadertune.errors import LoadertuneError
from loadertune.remedies import tested_on
from loadertune.results import Result
from loadertune.results.result import is_safe_as_it_is

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Change:
    """All that `apply` would do to a project, and what the user must be told about it."""

    folder: Path
    files: dict[
        Path, bytes
    ]  # These are the new contents. A new module comes before the files that import it.
    arguments: tuple[str, ...]  # The script must be given these as well.
    was_made: bool  # True if an earlier `apply` has made this change already.
    remarks: tuple[str, ...]  # Each says of one call why it gets more than keywords, or what is overridden.
    left_out: tuple[str, ...]  # These remedies of the answer have never run on this platform.

    def name_of(self, path: Path) -> str:
        """Returns a file's path within the project, as the diff and the messages show it."""
        return path.relative_to(self.folder).as_posix()

    def diff(self) -> bytes:
        """Returns the change as a unified diff, which `git apply` and `patch -p1` accept."""
        return b"".join(self._diff_of(path) for path in self.files)

    def _diff_of(self, path: Path) -> bytes:
        """Returns one file's part of the diff. It is made of bytes, so that any encoding is kept."""
        name = self.name_of(path).encode(errors="surrogateescape")
        if b" " in name:
            name += b"\t"  # This tells `patch` where the name ends.
        old_name = b"/dev/null"
        old_lines = []
        if path.exists():
            old_name = b"a/" + name
            old_lines = io.BytesIO(path.read_bytes()).readlines()
        new_lines = io.BytesIO(self.files[path]).readlines()
        diff = b""
        for line in difflib.diff_bytes(difflib.unified_diff, old_lines, new_lines, old_name, b"b/" + name):
            diff += line
            if not line.endswith(b"\n"):
                diff += b"\n\\ No newline at end of file\n"
        return diff


def change_for(result: Result, folder: Path) -> Change:
    """Returns the new file contents that put a script's tuned settings into the project. It writes nothing.

    Extra code that has not been tested on this platform is left out. It raises if there is something to edit,
    but the code has changed since the tuning or the edit would reach a dataset that was not checked.
    """
    project = Project(folder)
    answers = []
    left_out: set[str] = set()
    for answer in answers_for_the_script(result):
        settings = tested_on(sys.platform, answer.settings)
        left_out |= set(answer.settings.remedies) - set(settings.remedies)
        for_this_platform = replace(answer, settings=settings)
        answers.append(project.with_todays_source(for_this_platform))
    edits, arguments = _choose_edits(result, answers, project)
    for edit in edits:
        _log_edit(edit)
    files = _files_after(edits, project, heading_of(result, sorted(left_out)))
    if files:
        for edit in edits:
            project.require_the_checked_code(edit.answer, edit.call)
            project.require_no_unchecked_dataset(edit.answer)
    remarks = tuple(f"{edit.answer.site.place}: {' '.join(edit.remarks)}" for edit in edits if edit.remarks)
    was_made = bool(edits) and not files
    return Change(project.folder, files, arguments, was_made, remarks, tuple(sorted(left_out)))


def _choose_edits(
    result: Result, answers: list[CallAnswer], project: Project
) -> tuple[list[Edit], tuple[str, ...]]:
    """Returns an edit for each DataLoader call that needs one, and the flags to give the script as well.

    `result.shortcut` holds the script's own flags that set the worker count, such as `-j 4`, if it has any.
    The count is left to them where possible, unless the present settings are unsafe, since flags can be
    forgotten.
    """
    if result.shortcut is None:
        logger.debug("The result has no flags of the script's own, so the answer is written out.")
    elif not is_safe_as_it_is(result):
        logger.debug("The answer is written out, since the data would be wrong if its flags were forgotten.")
    else:
        edits = _edits_beside_the_flags(answers, project)
        if edits is not None:
            logger.debug("The worker count is left to the flags %s.", " ".join(result.shortcut.arguments))
            return edits, result.shortcut.arguments
        logger.debug("The answer is written out, since its other keywords cannot follow the script's flag.")
    edits = []
    for answer in answers:
        if answer.is_a_change:
            edits.append(whole_edit(answer, project.call_of(answer), project))
        else:
            logger.debug("The call at %s needs no edit, since it keeps its settings.", answer.site.place)
    return edits, ()


def _edits_beside_the_flags(answers: list[CallAnswer], project: Project) -> list[Edit] | None:
    """Returns the edits that add what the script's own flags, such as `--workers 4`, cannot set.

    It returns None if the training loader's worker count cannot be left to its flag.
    """
    edits = []
    for answer in answers:
        if answer.flags_are_enough:
            logger.debug("The call at %s needs no edit once the script has its flags.", answer.site.place)
            continue
        call = project.call_of(answer)
        edit = edit_beside_the_flags(answer, call)
        if edit is None and answer is answers[0]:
            return None
        edits.append(edit or whole_edit(answer, call, project))
    return edits


def _log_edit(edit: Edit) -> None:
    """Says, for `--debug`, which kind of edit a call gets and why."""
    site = edit.answer.site
    if edit.class_test:
        logger.debug("The call at %s gets its keywords if %s.", site.place, edit.class_test.condition)
    elif edit.is_direct:
        given = [f"{name}={text}" for name, text in edit.keywords.items()]
        given += [f"the code of {name}" for name in edit.answer.settings.remedies]
        logger.debug("The call at %s is given %s.", site.place, ", ".join(given))
    elif guard.may_build_others(edit.answer):
        logger.debug(
            "The call at %s is wrapped, since it may build loaders that were not checked.", site.place
        )
    else:
        logger.debug(
            "The call at %s is wrapped, since its arguments cannot carry the answer. It passes on %s.",
            site.place,
            ", ".join(site.takes) or "none of DataLoader's",
        )


def _files_after(edits: list[Edit], project: Project, heading: str) -> dict[Path, bytes]:
    """Makes the edits in memory, and returns the content of each file that is new or has changed.

    An edit that is more than keywords needs a generated module, which is added beside the edited file.
    `heading` is the comment at the top of that module.
    """
    importing = {}
    for edit in edits:
        if edit.needs_the_module:
            importing[project.path_of(edit.answer)] = edit.call.file
    source = heading + _source_of_the_module(edits)
    importer = Importer(project.folder)
    module = importer.name_for_the_module(source, importing)

    files = {}
    for path, file in importing.items():
        edits_of_this_file = [edit for edit in edits if edit.call.file is file]
        _add_import(module, path, edits_of_this_file, importer)
        module_path = path.with_name(f"{module}.py")
        logger.debug("%s imports the answer's code from %s.", path.name, module_path)
        if not module_path.exists():
            files[module_path] = source.encode()
    for edit in edits:
        edit.make(module)
    for path, file in project.files.items():
        try:
            edited = file.edited()
        except SyntaxError:
            message = f"The layout of {path.name} leaves no place for the edit. {OR_EXEC}"
            raise LoadertuneError(message) from None
        if edited != path.read_bytes():
            files[path] = edited
    return files


def _source_of_the_module(edits: list[Edit]) -> str:
    """Returns the source of the one module that has the code for all these edits."""
    helpers = []
    blocks = []
    for edit in edits:
        helpers += edit.helpers
        blocks += edit.blocks
    return module_of([edit.answer for edit in edits], helpers, blocks)


def _add_import(module: str, path: Path, edits: list[Edit], importer: Importer) -> None:
    """Imports the answer's code into the one file that all these edits are in, unless it has that import."""
    first_call = min((edit.call for edit in edits), key=lambda call: call.node.lineno)
    file = first_call.file
    if file.imports_module(module):
        return
    statement = f"import {module}"
    if not any(edit.names_the_module for edit in edits):
        statement += "  # noqa: F401"  # This keeps a linter from deleting an import that looks unused.
    in_package = any(edit.answer.site.in_package for edit in edits)
    code = importer.statement_for(statement, path, file, first_call.node, in_package)
    file.add_import(code, first_call.node)
