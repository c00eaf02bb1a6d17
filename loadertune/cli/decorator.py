"""The command `decorator`, which prints the source of the `@cached` decorator."""

import sys
from typing import Any

from loadertune.answer.decorator import decorator_module
from loadertune.cli import flags
from loadertune.errors import LoadertuneError
from loadertune.options import OPTIONS, flag_of


@flags.taking_options(
    ["cache", "cache_dir"],
    cache="The most disk space for the cache, such as 8GB.",
    cache_dir="The cache's folder, on a local disk.",
)
def decorator(*, given: dict[str, Any]) -> None:
    """Print `@cached`, which remembers the results of a function of yours."""
    size = _required_option("cache", given)
    folder = _required_option("cache_dir", given)
    sys.stdout.write(decorator_module(size, folder))


def _required_option(name: str, given: dict[str, Any]) -> Any:
    """Return the parsed value of an option, and raise if the user did not give it."""
    flag = flag_of(name)
    if name not in given:
        raise LoadertuneError(
            f"Add {flag}, as in `loadertune decorator --cache 8GB --cache-dir /scratch/cache`."
        )
    parse = OPTIONS[name].metadata["parse"]
    return parse(given[name], flag)
