"""Reads a command line for the files that it would change."""

import glob
import os
import re
import shlex
from collections.abc import Iterator
from typing import Any

UNKNOWN = ""  # in place of a path that cannot be told without running the command
STARTS = {"subprocess.Popen": 1, "os.exec": 1, "os.posix_spawn": 1, "os.system": 0}
_SHELLS = {"sh", "bash", "zsh", "dash", "cmd", "powershell", "pwsh"}
_WRAPPERS = {"sudo", "env", "nohup", "time", "command", "exec", "then", "do", "else", "{", "!"}
_CHANGE_ALL = {"rm", "unlink", "shred", "truncate", "tee", "gzip", "gunzip", "bzip2", "xz", "zip", "rename"}
_CHANGE_ALL |= {"del", "erase", "rd", "rmdir", "ren", "remove-item"}
_COPY = {"cp", "ln", "install", "rsync", "scp", "copy", "xcopy", "robocopy", "copy-item"}
_MOVE = {"mv", "move", "move-item"}
# With these among their arguments, they change files that they do not name.
_CHANGE_ANY = {
    "git": r"\b(clean|checkout|reset|restore|stash|pull|switch|rm|mv|commit|add)\b",
    "find": r" -(delete|exec)",
    "tar": r"^ -?[a-zA-Z]*x| -[a-zA-Z]*x|--extract",
    "unzip": r" -[a-z]*o",
    "sed": r" -[a-z]*i|--in-place",
    "dd": r" of=",
    "xargs": r"\b(rm|mv|cp|sed)\b",
}
_UPLOADS = re.compile(r"\b(aws|gsutil|gcloud|az|azcopy|rclone|scp|curl|hf|huggingface-cli|kaggle|git push)\s")


def command_of(event: str, arguments: tuple[Any, ...]) -> list[str]:
    """The words of the program that an audit event starts, if it starts one."""
    if event not in STARTS:
        return []
    command = arguments[STARTS[event]]
    if isinstance(command, list | tuple):
        return [os.fsdecode(word) for word in command]
    return ["sh", "-c", os.fsdecode(command)]  # on Windows, Popen has joined the words by now


def could_upload(words: list[str]) -> bool:
    return bool(_UPLOADS.search(" ".join(words)))


def changed_by(words: list[str], folder: str) -> Iterator[str]:
    """The files and whole folders that a program started in `folder` would delete or overwrite."""
    while words and (words[0] in _WRAPPERS or re.match(r"\w+=", words[0])):
        words = words[1:]
    program = os.path.basename(words[0]).lower().removesuffix(".exe") if words else ""
    rest = words[1:]
    if program in _SHELLS:
        flags = (n for n, word in enumerate(rest) if re.fullmatch(r"-\w*c|/c|-command", word.lower()))
        if (flag := next(flags, None)) is not None:
            yield from _changed_by_line(" ".join(rest[flag + 1 :]), folder)
        return
    names = [word for word in rest if not word.startswith("-")]
    if program in _CHANGE_ANY and re.search(_CHANGE_ANY[program], " " + " ".join(rest)):
        yield folder
        names = [name.removeprefix("of=") for name in names]
    elif program in _COPY | _MOVE and len(names) > 1:
        *sources, into = names
        is_unusual = program == "rsync" or any(word.lower().startswith(("-t", "--target")) for word in rest)
        if not is_unusual and os.path.isdir(os.path.join(folder, into)):
            found = (path for source in sources for path in _paths(source, folder))
            names = [os.path.join(into, os.path.basename(path)) for path in found]
        elif not is_unusual:
            names = [into]
        names += sources * (program in _MOVE)
    elif program == "tar" and re.match(r"-?[a-z]*[cru]", " ".join(rest)):
        names = [name for name in names if not name.isalpha()][:1]
    elif program not in _CHANGE_ALL:
        return
    for name in names:
        yield from _paths(name, folder)


def _changed_by_line(line: str, folder: str) -> Iterator[str]:
    lexer = shlex.shlex(line.replace("\n", ";"), posix=True, punctuation_chars=True)
    lexer.whitespace_split, lexer.escape = True, "" if os.sep == "\\" else lexer.escape
    try:
        tokens = iter([*lexer, ";"])
    except ValueError:
        yield UNKNOWN
        return
    words: list[str] = []
    for token in tokens:
        if token.strip("();<>|&") or not token:
            words.append(token)
        elif ">" in token or "<" in token:
            words = words[:-1] if words and words[-1].isdecimal() else words
            name = next(tokens)
            yield from _paths(name, folder) if ">" in token and not token.endswith("&") else ()
        elif words[:1] in (["cd"], ["pushd"]):
            folder, words = _paths(words[-1] if words[1:] else "~", folder)[0], []
        else:
            yield from changed_by(words, folder)
            words = []


def _paths(name: str, folder: str) -> list[str]:
    """As it is written, and as a pattern."""
    name = os.path.expanduser(os.path.expandvars(name))
    if re.search(r"[$`%{]", name) or (folder == UNKNOWN and not os.path.isabs(name)):
        return [UNKNOWN]
    return [os.path.join(folder, name), *glob.glob(os.path.join(glob.escape(folder), name))]
