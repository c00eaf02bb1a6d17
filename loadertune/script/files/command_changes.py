"""Tells which files a command would delete or overwrite. It knows only the common programs."""

import os
import re
from collections.abc import Iterator

from loadertune.script.files.commands import UNKNOWN, Command, Program, paths_named

# These programs change every file that they are given.
_CHANGE_ALL = {"rm", "unlink", "shred", "truncate", "tee", "gzip", "gunzip", "bzip2", "xz", "zip", "rename"}
_CHANGE_ALL |= {"del", "erase", "rd", "rmdir", "ren", "remove-item"}
_COPY = {"cp", "ln", "install", "rsync", "scp", "copy", "xcopy", "robocopy", "copy-item"}
_MOVE = {"mv", "move", "move-item"}
# When their arguments match, these programs may change any file in their folder, even one that is not named.
_CHANGE_ANY = {
    "git": r"\b(clean|checkout|reset|restore|stash|pull|switch|rm|mv|commit|add)\b",
    "find": r" -(delete|exec)",
    "tar": r"^ -?[a-zA-Z]*x| -[a-zA-Z]*x|--extract",
    "unzip": r" -[a-z]*o",
    "sed": r" -[a-z]*i|--in-place",
    "dd": r" of=",
    "xargs": r"\b(rm|mv|cp|sed)\b",
}


def changed_by(command: Command) -> Iterator[str]:
    """Yield the files and whole folders that a command would change, and UNKNOWN where we cannot tell."""
    if not command.is_understood:
        yield UNKNOWN
    yield from command.redirections
    for program in command.programs:
        if _changes_unnamed_files(program):
            yield program.folder
        for name in _changed_names(program):
            yield from paths_named(name, program.folder)


def _changes_unnamed_files(program: Program) -> bool:
    """Return True if a program may change any file in its folder, as `git clean` or `tar -x` may."""
    pattern = _CHANGE_ANY.get(program.name)
    if pattern is None:
        return False
    arguments = " " + " ".join(program.arguments)
    return re.search(pattern, arguments) is not None


def _changed_names(program: Program) -> list[str]:
    """Return those of a program's arguments that name files which it would delete or overwrite."""
    names = program.operands()
    if _changes_unnamed_files(program):
        return [name.removeprefix("of=") for name in names]
    if program.name in _COPY | _MOVE and len(names) > 1:
        return _changed_by_a_copy(program, names)
    if program.name == "tar" and re.match(r"-?[a-z]*[cru]", " ".join(program.arguments)):
        # The archive is the first name after the letters of the mode, which need no dash.
        file_names = [name for name in names if not name.isalpha()]
        return file_names[:1]
    if program.name in _CHANGE_ALL:
        return names
    return []


def _changed_by_a_copy(program: Program, names: list[str]) -> list[str]:
    """Return the paths that a program like `cp` or `mv` would overwrite or remove, given its operands."""
    has_a_target_option = any(word.lower().startswith(("-t", "--target")) for word in program.arguments)
    if program.name == "rsync" or has_a_target_option:
        return names  # The last name may not be the only one that changes.

    *sources, destination = names
    changed = []
    if os.path.isdir(os.path.join(program.folder, destination)):
        for source in sources:
            for path in paths_named(source, program.folder):
                changed.append(os.path.join(destination, os.path.basename(path)))
    else:
        changed.append(destination)
    if program.name in _MOVE:
        changed += sources
    return changed
