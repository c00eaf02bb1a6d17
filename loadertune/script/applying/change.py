"""From a result to the new content of the project's files, and the diff that shows it."""

import difflib
import io
from dataclasses import dataclass
from pathlib import Path

from loadertune.errors import LoadertuneError
from loadertune.results import Result
from loadertune.results.result import is_safe_as_it_is
from loadertune.script import calls
from loadertune.script.answers import Answer, answers_of, module_of
from loadertune.script.applying import edits
from loadertune.script.applying.edits import Edit
from loadertune.script.applying.project import OR_EXEC, Project, changed_since_the_tuning


@dataclass(frozen=True)
class Change:
    folder: Path
    files: dict[Path, bytes]  # a new module comes before the files that import it
    arguments: tuple[str, ...]  # that the script must be given as well
    was_made: bool  # by an earlier `apply`
    overridden: tuple[str, ...]  # where the code chose a worker count, and no longer will

    def name_of(self, path: Path) -> str:
        return path.relative_to(self.folder).as_posix()

    def diff(self) -> bytes:
        lines: list[bytes] = []
        for path, new in self.files.items():
            name, is_new = self.name_of(path).encode(errors="surrogateescape"), not path.exists()
            both = (
                io.BytesIO(content).readlines() for content in (b"" if is_new else path.read_bytes(), new)
            )
            tab = b"\t" * (b" " in name)  # tells `patch` where the name ends
            names = b"/dev/null" if is_new else b"a/" + name + tab, b"b/" + name + tab
            lines += difflib.diff_bytes(difflib.unified_diff, next(both), next(both), *names)
        ending = b"\n\\ No newline at end of file\n"
        return b"".join(line if line.endswith(b"\n") else line + ending for line in lines)


def change_for(result: Result, folder: Path) -> Change:
    answers, project = answers_of(result), Project(folder)
    planned = _beside_the_flags(answers, project) if result.shortcut and is_safe_as_it_is(result) else None
    arguments = result.shortcut.arguments if result.shortcut and planned is not None else ()
    if planned is None:
        planned = [_whole_edit(answer, project) for answer in answers if answer.is_a_change]
    files = _files_after(planned, project)
    if files and (stale := calls.changed_files((answer.site for answer in answers), project.folder)):
        raise changed_since_the_tuning(stale[0])
    overridden = tuple(filter(None, (edit.overridden for edit in planned)))
    return Change(project.folder, files, arguments, bool(planned) and not files, overridden)


def _whole_edit(answer: Answer, project: Project) -> Edit:
    starts = [loader.baseline.settings for loader in answer.loaders] + edits.with_flags(answer)
    return edits.whole_edit(answer, project.call_of(answer), starts)


def _beside_the_flags(answers: list[Answer], project: Project) -> list[Edit] | None:
    """None if the training loader cannot keep its flag."""
    planned = []
    for answer in (answer for answer in answers if not edits.flags_are_enough(answer)):
        edit = edits.edit_beside_the_flags(answer, project.call_of(answer))
        if edit is None and answer is answers[0]:
            return None
        planned.append(edit or _whole_edit(answer, project))
    return planned


def _files_after(planned: list[Edit], project: Project) -> dict[Path, bytes]:
    importing = {project.path_of(edit.answer): edit for edit in planned if edit.needs_the_module}
    text = module_of([edit.answer for edit in planned], [code for edit in planned for code in edit.helpers])
    module = project.name_for_the_module(text, {path.parent for path in importing})
    files = {}
    for path, edit in importing.items():
        own = [other for other in planned if other.call.file is edit.call.file]
        is_used = any(e.answer.init_worker or e.answer.wrap_dataset or not e.is_direct for e in own)
        statement = f"import {module}" + "  # noqa: F401" * (not is_used)
        if edit.answer.site.in_package and edit.call.file.runs_by_its_path:
            statement = f"if __package__:\n    from . {statement}\nelse:\n    {statement}"
        elif edit.answer.site.in_package:
            statement = f"from . {statement}"
        edit.call.file.add_import(statement, min((e.call.node for e in own), key=lambda node: node.lineno))
        if not (beside := path.with_name(f"{module}.py")).exists():
            files[beside] = text.encode()
    for edit in planned:
        edit.make(module)
    for path, file in project.files.items():
        try:
            edited = file.edited()
        except SyntaxError:
            raise LoadertuneError(
                f"The layout of {path.name} leaves no place for the edit. {OR_EXEC}"
            ) from None
        if edited != path.read_bytes():
            files[path] = edited
    return files
