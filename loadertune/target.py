"""Where the data comes from: a TARGET such as `module:name`, a training script, or a live object."""

import ast
import math
import re
from dataclasses import dataclass, field

from loadertune.errors import LoadertuneError
from loadertune.protocol.found import FoundLoaders

_FORM = re.compile(r"(?P<where>(?:[A-Za-z]:[\\/])?[^:]+\.py|[\w.-]+):(?P<expression>.+)", re.DOTALL)


@dataclass(frozen=True)
class Target:
    where: str
    expression: str
    name: str  # the dotted name that the expression starts with

    @property
    def is_file(self) -> bool:
        return self.where.endswith(".py")

    def __str__(self) -> str:
        return f"{self.where}:{self.expression}"


@dataclass(frozen=True)
class Script:
    name: str
    is_module: bool = False
    arguments: tuple[str, ...] = ()
    loader: str | None = None  # --loader
    deadline_seconds: float = 300.0
    measures_step: bool = True
    reads_epochs: bool = True  # --epochs was not given
    isolates: bool = True
    is_checked: bool = False  # True under `check`, which also wants the loaders that cost next to no time.
    patience_seconds: float = math.inf  # The first run is stopped if one batch takes this long.
    needs_whole_passes: bool = False  # True once it has trained or failed after a pass that we cut short.
    found: FoundLoaders | None = None
    tuned: int = 0  # the place of the loader at hand in `found.tuned`

    def __str__(self) -> str:
        return " ".join((self.name, *self.arguments))


@dataclass(frozen=True)
class PickledObject:
    """A pickled copy of a live object."""

    name: str
    content: bytes = field(repr=False)
    from_main: tuple[str, ...] = ()  # classes and functions that no other process can import
    open_files: tuple[str, ...] = ()  # attributes that hold one, though the copy may not
    interactive: bool = False

    def __str__(self) -> str:
        return self.name


Source = Target | Script | PickledObject


def parse_target(text: str, role: str = "TARGET") -> Target:
    match = _FORM.fullmatch(text.strip())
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
    name = re.match(r"[^\W\d]\w*(\.\w+)*", expression)
    if not name:
        raise LoadertuneError(f"{role} must have a name after the colon, as in my_data:MyDataset.")
    return Target(match["where"], expression, name[0])
