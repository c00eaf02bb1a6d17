"""Where the data comes from: a TARGET such as `module:name`, a training script, or a live object."""

import ast
import math
import re
from dataclasses import dataclass, field

from loadertune.errors import LoadertuneError
from loadertune.protocol.found import FoundLoaders

# A TARGET is a file or a module, a colon, and a Python expression. A Windows path may begin with a drive.
_TARGET_FORM = re.compile(r"(?P<where>(?:[A-Za-z]:[\\/])?[^:]+\.py|[\w.-]+):(?P<expression>.+)", re.DOTALL)
_DOTTED_NAME = re.compile(r"[^\W\d]\w*(\.\w+)*")


@dataclass(frozen=True)
class Target:
    """A dataset, a loader or a function that the user has named, as in `data:Photos('train')`."""

    where: str  # This is the module or the file before the colon.
    expression: str  # This is the Python after the colon.
    name: str  # This is the dotted name that the expression starts with.

    @property
    def is_file(self) -> bool:
        """True if the part before the colon is a file's path, and False if it is a module's name."""
        return self.where.endswith(".py")

    def __str__(self) -> str:
        return f"{self.where}:{self.expression}"


@dataclass(frozen=True)
class Script:
    """A training script with its arguments, and how loadertune is to run it."""

    name: str  # This is a file's path, or a module's name if `is_module` is True.
    is_module: bool = False
    arguments: tuple[str, ...] = ()
    loader: str | None = None  # This is the loader that the user has chosen with --loader.
    deadline_seconds: float = 300.0  # The script has this long to reach its first steps.
    measures_step: bool = True  # This is False if --step-time has given the length of a training step.
    reads_epochs: bool = True  # This is False if --epochs has given the length of the run.
    isolates: bool = True  # This is False with --no-isolation.
    is_checked: bool = False  # This is True under `check`, which also looks at loaders that take no time.
    patience_seconds: float = math.inf  # The first run is stopped if one batch takes this long.
    # This is True once the script has trained or failed after a pass over a loader that we cut short.
    needs_whole_passes: bool = False
    found: FoundLoaders | None = None  # These are the loaders that the script's first run has found.
    tuned: int = 0  # This is the index in `found.tuned` of the loader that is being tuned now.

    def __str__(self) -> str:
        return " ".join((self.name, *self.arguments))


@dataclass(frozen=True)
class PickledObject:
    """A pickled copy of a live object that was given to `tune()`, such as a dataset in a notebook."""

    name: str
    content: bytes = field(repr=False)
    from_main: tuple[str, ...] = ()  # No other process can import these classes and functions of its.
    open_files: tuple[str, ...] = ()  # These attributes hold an open file, which the copy may have lost.
    interactive: bool = False  # This is True if it comes from a notebook or a prompt.

    def __str__(self) -> str:
        return self.name


Source = Target | Script | PickledObject


def parse_target(text: str, role: str = "TARGET") -> Target:
    """Parse `module:expression` or `file.py:expression`, without importing or running anything.

    `role` is what an error calls the text, such as "TARGET" or "--collate-fn".
    """
    match = _TARGET_FORM.fullmatch(text.strip())
    if not match:
        raise LoadertuneError(
            f"{role} must be module:name or path/to/file.py:name, as in my_data:MyDataset. Got {text!r}."
        )
    expression = match["expression"].strip()
    try:
        ast.parse(expression, mode="eval")
    except (SyntaxError, ValueError) as error:
        raise LoadertuneError(
            f"{role} is not valid Python after the colon: {expression}\nQuote the whole of it so that the"
            " shell keeps the inner quotes: \"data:Photos('train', size=224)\""
        ) from error
    name = _DOTTED_NAME.match(expression)
    if not name:
        raise LoadertuneError(f"{role} must have a name after the colon, as in my_data:MyDataset.")
    return Target(match["where"], expression, name[0])
