"""Parses a command that a script is about to start.

We need to know which files it would change, whether it would upload something, and whether it would train.
The program that matters is often not the first word. It may follow `sudo` or `env`, or be one of several in a
shell line. So the command is parsed once, into the programs that it runs.
"""

import glob
import os
import re
import shlex
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

UNKNOWN = ""  # This stands for a path that cannot be told without running the command.

_SHELLS = {"sh", "bash", "zsh", "dash", "cmd", "powershell", "pwsh"}
_SHELL_KEYWORDS = {"if", "then", "elif", "else", "while", "until", "do", "{", "!"}
# These programs run the rest of their arguments as a command. Each has its options that take a value.
_WRAPPERS = {
    "sudo": {"-u", "-g", "-p", "--user", "--group"},
    "env": {"-u", "--unset", "-C", "--chdir"},
    "nice": {"-n"},
    "timeout": {"-k", "-s", "--kill-after", "--signal"},
    "time": {"-f", "-o"},
    "stdbuf": {"-i", "-o", "-e"},
    "exec": {"-a"},
    "command": set(),
    "nohup": set(),
    "setsid": set(),
}
# The name of another program among the arguments of these is only text.
_RUN_NO_OTHER = {"echo", "printf", "which", "where", "type", "cat", "grep", "ls", "mkdir", "cp", "mv", "rm"}
_RUN_NO_OTHER |= {"pip", "git", "rsync", "scp", "curl", "wget"}
_ASSIGNMENT = re.compile(r"\w+=")
_QUOTED_OR_COMMENT = re.compile(r"""('[^']*'|"[^"]*")|(?<!\S)#.*""")
_TOKEN = re.compile(r"[^\s'\"`;()&|]+")


@dataclass(frozen=True)
class Program:
    """One program with its arguments, and the folder that it starts in."""

    words: tuple[str, ...]
    folder: str

    @property
    def name(self) -> str:
        """The program's name in lower case, without its folder or a Windows extension."""
        return _program_name(self.words[0])

    @property
    def arguments(self) -> tuple[str, ...]:
        return self.words[1:]

    @property
    def tokens(self) -> list[str]:
        """The words, split further at spaces and quotes, since one of them may hold a whole command."""
        return _TOKEN.findall(" ".join(self.words))

    def operands(self, options_with_values: Collection[str] = ()) -> list[str]:
        """Return the arguments that are neither options nor the values of the given options."""
        operands = []
        arguments = iter(self.arguments)
        for argument in arguments:
            if not argument.startswith("-"):
                operands.append(argument)
            elif _takes_the_next_word(argument, options_with_values):
                next(arguments, None)
        return operands


@dataclass
class Command:
    """A parsed command: the programs that it runs, and the files that its shell redirects output to."""

    words: tuple[str, ...]  # These are as the script gave them.
    environment: Mapping[Any, Any]  # This is empty if the command inherits the script's.
    programs: list[Program] = field(default_factory=list)
    redirections: list[str] = field(default_factory=list)  # The shell writes to these paths.
    is_understood: bool = True  # This is False if a shell line could not be split into words.

    def may_run(self, names: Collection[str]) -> Iterator[Program]:
        """Yield each program with one of these names that the command runs, or hands to another to run.

        We cannot know every program that starts others, as `xargs` and `conda run` do. So a name among the
        arguments counts too, unless we know that it is only text there.
        """
        for program in self.programs:
            if program.name in names:
                yield program
            elif program.name not in _RUN_NO_OTHER:
                tokens = program.tokens
                for position, token in enumerate(tokens):
                    if _program_name(token) in names and _may_be_a_program(token):
                        yield Program(tuple(tokens[position:]), program.folder)


def parse(words: Sequence[str], folder: str, environment: Mapping[Any, Any] | None = None) -> Command:
    """Parse a command, given as its words, that starts in `folder`."""
    command = Command(tuple(words), environment or {})
    _add_program(command, list(words), folder)
    return command


def paths_named(name: str, folder: str) -> list[str]:
    """Return the path that an argument names literally, followed by those that it matches as a pattern.

    The result is `[UNKNOWN]` if the path depends on something that only the shell can expand.
    """
    name = os.path.expanduser(os.path.expandvars(name))
    if re.search(r"[$`%{]", name):
        return [UNKNOWN]
    if folder == UNKNOWN and not os.path.isabs(name):
        return [UNKNOWN]
    pattern = os.path.join(glob.escape(folder), name)
    matches = glob.glob(pattern)
    return [os.path.join(folder, name), *matches]


def _program_name(word: str) -> str:
    """Return the bare name of a program, such as "git" for "/usr/bin/git" or "Git.exe"."""
    name = os.path.basename(word).lower()
    return re.sub(r"\.(exe|cmd|bat)$", "", name)


def _may_be_a_program(token: str) -> bool:
    """Return False for a path such as `cache/az`, which only happens to end in a program's name."""
    parent_name = os.path.basename(os.path.dirname(token))
    return parent_name in ("", ".", "bin", "Scripts")


def _takes_the_next_word(option: str, options_with_values: Collection[str]) -> bool:
    """Return True if the word after this option is the option's value, and not an operand."""
    if option.startswith("--"):
        return option in options_with_values
    # Short options may be joined, as in `-avze ssh`. The first that takes a value takes the rest of the word.
    for position, letter in enumerate(option[1:], start=1):
        if f"-{letter}" in options_with_values:
            return position == len(option) - 1
    return False


def _add_program(command: Command, words: list[str], folder: str) -> None:
    """Add the program that these words run to `command.programs`.

    Leading shell keywords and assignments are skipped. A wrapper such as `sudo`, or a shell with `-c`, is
    replaced by the programs that it runs.
    """
    while words and (words[0] in _SHELL_KEYWORDS or _ASSIGNMENT.match(words[0])):
        words = words[1:]
    if not words:
        return
    program = Program(tuple(words), folder)
    if program.name in _WRAPPERS:
        _add_wrapped_program(command, program)
        return
    if program.name in _SHELLS:
        for position, word in enumerate(words):
            if re.fullmatch(r"-\w*c|/c|-command", word.lower()):
                line = " ".join(words[position + 1 :])
                _add_shell_line(command, line, folder)
                return
    command.programs.append(program)


def _add_wrapped_program(command: Command, wrapper: Program) -> None:
    """Add the program that a wrapper such as `sudo` or `env` runs, skipping the wrapper's own options."""
    words = list(wrapper.arguments)
    folder = wrapper.folder
    while words and words[0].startswith("-"):
        option = words.pop(0)
        if wrapper.name == "command" and option in ("-v", "-V"):
            return  # This only looks the program up.
        name, _, value = option.partition("=")
        if words and _takes_the_next_word(option, _WRAPPERS[wrapper.name]):
            value = words.pop(0)
        if wrapper.name == "env" and name in ("-C", "--chdir"):
            folder = paths_named(value, folder)[0]
    if wrapper.name == "timeout":
        words = words[1:]  # The duration comes before the program.
    _add_program(command, words, folder)


def _add_shell_line(command: Command, line: str, folder: str) -> None:
    """Add each program and each output redirection of a shell line to the command, following any `cd`."""
    tokens = _shell_tokens(line)
    if tokens is None or "`" in line or "$(" in line:
        # Splitting does not find every program in such a line, so `may_run` gets the whole text too.
        command.programs.append(Program(("sh", line), folder))
    if tokens is None:
        command.is_understood = False
        return

    words: list[str] = []
    remaining = iter([*tokens, ";"])  # The final ";" ends the last program like any other.
    for token in remaining:
        is_punctuation = token and not token.strip("();<>|&")
        if not is_punctuation:
            words.append(token)
        elif ">" in token or "<" in token:
            if words and words[-1].isdecimal():
                words.pop()  # It is the descriptor in `2>`.
            target = next(remaining)
            if ">" in token and not token.endswith("&"):
                command.redirections += paths_named(target, folder)
        elif words and words[0] in ("cd", "pushd"):
            target = words[-1] if len(words) > 1 else "~"
            folder = paths_named(target, folder)[0]
            words = []
        else:
            _add_program(command, words, folder)
            words = []


def _shell_tokens(line: str) -> list[str] | None:
    """Split a shell line into words and punctuation, or return None if a quote is left open."""
    line = _QUOTED_OR_COMMENT.sub(r"\1", line)
    line = line.replace("\\\n", " ").replace("\n", ";")
    lexer = shlex.shlex(line, posix=True, punctuation_chars=True)
    lexer.whitespace_split = True
    lexer.commenters = ""  # shlex would take any `#`, even one in a URL, to hide all the lines after it.
    if os.sep == "\\":
        lexer.escape = ""
    try:
        return list(lexer)
    except ValueError:
        return None
