"""The TARGET syntax: `module:name`, `path/to/file.py:name`, and either with a call."""

import ast
import re
from dataclasses import dataclass

from loadertune.errors import LoadertuneError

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
            " shell keeps the inner quotes: 'data:Photos(\"train\", size=224)'"
        ) from error
    name = re.match(r"[^\W\d]\w*(\.\w+)*", expression)
    if not name:
        raise LoadertuneError(f"{role} must have a name after the colon, as in my_data:MyDataset.")
    return Target(match["where"], expression, name[0])
