"""Records the command of a tuning, so that it can be recognised later, shown, and typed again."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal

from loadertune import privacy
from loadertune.history import project
from loadertune.options import Options
from loadertune.report.next_steps import as_typed
from loadertune.target import Script, Source, Target

# These options say what is loaded and for how long. The others only steer the search.
_WORKLOAD_FLAGS = (
    "--batch-size",
    "--collate-fn",
    "--no-shuffle",
    "--epochs",
    "--batches",
    "--step-time",
    "--loader",
)
# These options hold for one platform only: a study, a device or a start method may not suit the other.
_PLATFORM_FLAGS = ("--like", "--study", "--device", "--contexts")


@dataclass(frozen=True)
class Command:
    """What the user asked loadertune to tune. Any text that may be a secret is hidden.

    Commands are compared by three keys, each of which holds more than the one before:

    - `program_key` says what runs: the script or TARGET, its arguments and the number of ranks.
    - `workload_key` adds the options that say what is loaded. If it is equal, two tunings' times compare.
    - `full_key` adds all options. If it is equal, one tuning repeats the other.
    """

    kind: Literal["script", "target", "object"]  # An object is a live one that was given to `tune()`.
    name: str  # This is the script, its module, the TARGET or the object's name, as the user wrote it.
    subject: str  # This is the same for every spelling of the name. For a script, it is the file's real path.
    is_module: bool
    arguments: tuple[str, ...]  # These are a script's own.
    arguments_hash: str  # This also tells apart the arguments that are hidden.
    options: dict[str, str | None]  # These are loadertune's, keyed by flag. A switch has None as its value.
    ranks: int

    @property
    def like(self) -> str | None:
        """The platform whose rules were imitated with `--like`, or None for this machine's own rules."""
        return self.options.get("--like")

    @property
    def hides_text(self) -> bool:
        """True if the user has to fill in some hidden text before typing this command again."""
        words = [self.name, *self.arguments, self.options.get("--collate-fn") or ""]
        return any(privacy.HIDDEN in word for word in words)

    @property
    def program_key(self) -> object:
        """A value that is equal for two commands that run the same code, arguments and number of ranks.

        The spelling of the script's path does not matter.
        """
        return self.subject, self.arguments_hash, self.ranks

    @property
    def workload_key(self) -> object:
        """A value that is equal for two commands whose times can be compared.

        It covers the code that runs, its arguments and ranks, and the options that say what is loaded and for
        how long.
        """
        workload_options = {flag: value for flag, value in self.options.items() if flag in _WORKLOAD_FLAGS}
        return self.program_key, workload_options

    @property
    def full_key(self) -> object:
        """A value that is equal only if one command repeats the other, with all the same options."""
        return self.program_key, self.options

    def twin(self) -> "Command":
        """Return the command to compare this one with: it gains `--like macos`, or loses its `--like`."""
        options = {flag: value for flag, value in self.options.items() if flag not in _PLATFORM_FLAGS}
        if self.like is None:
            options["--like"] = "macos"
        return replace(self, options=options)

    def __str__(self) -> str:
        """Return the command as the user would type it."""
        options = []
        for flag, value in self.options.items():
            options.append(flag)
            if value is not None:
                options.append(value)

        program = ["loadertune"]
        was_started_by_a_launcher = self.ranks > 1 and "--ranks" not in self.options
        if was_started_by_a_launcher:
            program = ["torchrun", "--nproc-per-node", str(self.ranks), "-m", "loadertune"]

        if self.kind == "object":
            return " ".join([f"loadertune.tune({self.name})", *options])
        if self.kind == "target":
            return as_typed([*program, self.name, *options])
        if self.is_module:
            options.append("-m")
        return as_typed([*program, "run", *options, self.name, *self.arguments])


def command_of(options: Options) -> Command:
    """Return a record of the command that has these options, with any secrets hidden.

    It is saved beside the result, so that later commands can find that tuning and show it.
    """
    source = options.target
    secrets = privacy.secrets_of([source], os.environ)
    command = Command(
        kind="object",
        name=source.name,
        subject=source.name,
        is_module=False,
        arguments=(),
        arguments_hash="",
        options=_options_by_flag(options),
        ranks=options.ranks,
    )
    if isinstance(source, Target):
        return replace(
            command,
            kind="target",
            name=f"{source.where}:{privacy.scrubbed_expression(source.expression, secrets)}",
            subject=privacy.public_name(source),
            arguments_hash=privacy.arguments_hash(source),
        )
    if isinstance(source, Script):
        return replace(
            command,
            kind="script",
            subject=subject_of_script(source.name, source.is_module),
            is_module=source.is_module,
            arguments=tuple(privacy.scrubbed_arguments(source, os.environ)),
            arguments_hash=hash_of_arguments(source.arguments),
        )
    return command


def subject_of_script(name: str, is_module: bool) -> str:
    """Return a name for a script that is the same for `train.py`, `./train.py` and `-m train`."""
    if not is_module:
        return project.real_path(name)
    return project.file_of_module(name, "__main__.py") or name


def hash_of_arguments(arguments: Sequence[str]) -> str:
    """Return a hash that tells a script's argument lists apart, and cannot confirm a guessed password."""
    return privacy.arguments_hash(Script("", arguments=tuple(arguments)))


def source_file_of(source: Source) -> str | None:
    """Return the file of a script, or of a dataset's module:name, or None if no such file is found."""
    if isinstance(source, Script):
        return subject_of_script(source.name, source.is_module)
    if not isinstance(source, Target):
        return None
    if source.is_file:
        return source.where
    return project.file_of_module(source.where, "__init__.py")


def _options_by_flag(options: Options) -> dict[str, str | None]:
    """Return the value of each option that the user gave, keyed by its flag. `-m` is left out."""
    values: dict[str, str | None] = {}
    flag = ""
    for word in privacy.public_options(options):
        if word.startswith("--"):
            flag = word
            values[flag] = None
        elif word != "-m":
            values[flag] = word

    # A result does not record these two, but a script may not run without them.
    script = options.target
    if isinstance(script, Script):
        default_deadline_seconds = Script(script.name).deadline_seconds
        if script.deadline_seconds != default_deadline_seconds:
            values["--deadline"] = f"{script.deadline_seconds:g}s"
        if not script.isolates:
            values["--no-isolation"] = None
    return values
