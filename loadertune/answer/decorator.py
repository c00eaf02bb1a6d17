"""Writes the module that defines `@cached`, for repeated work that no dataset wrapper can reach."""

from loadertune.answer import set_up
from loadertune.remedies import caching
from loadertune.remedies.caching.base import store_call
from loadertune.remedies.code import printed_code

_HEADING = """\
# Save this as loader_cache.py, and import `cached` from it. Put `@cached` on
# a function that gives the same result for the same arguments.
"""
_EXAMPLE_STORE = "open_store(megabytes=1024)"


def decorator_module(cache_bytes: int, folder: str) -> str:
    """Returns the source of loader_cache.py, with a store of this size.

    The store is in a folder, so that a spawned worker finds it again when it imports the module.
    """
    decorator = printed_code(caching.__name__, "printed_decorator")
    codes = set_up.with_their_needs([decorator])
    text = set_up.join_blocks(set_up.shared_blocks(codes))
    return _HEADING + text.replace(_EXAMPLE_STORE, store_call(cache_bytes, folder))
