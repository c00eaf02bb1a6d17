"""`decorator`."""

import sys
from typing import Any

from loadertune.answer.decorator import decorator_module
from loadertune.cli import flags
from loadertune.errors import LoadertuneError
from loadertune.options import OPTIONS, flag_of

_NAMES = "cache", "cache_dir"


@flags.taking_options(_NAMES, cache="The most room to take.", cache_dir="A folder on a local disk.")
def decorator(*, given: dict[str, Any]) -> None:
    """Print `@cached`, which remembers the results of a function of yours."""
    values = []
    for name in _NAMES:
        if name not in given:
            raise LoadertuneError(
                f"Add {flag_of(name)}, as in `loadertune decorator --cache 8GB --cache-dir /scratch/cache`."
            )
        values.append(OPTIONS[name].metadata["parse"](given[name], flag_of(name)))
    size, folder = values
    sys.stdout.write(decorator_module(size, folder))
