import functools
from typing import Any


def call_both(first: Any, second: Any, worker_id: int) -> None:
    first(worker_id)
    second(worker_id)


def chained(first: Any, second: Any) -> Any:
    """Returns a worker_init_fn that calls both. `second` may be None."""
    if not callable(second):
        return first
    # Unlike a lambda, a partial can be pickled for a spawned worker.
    return functools.partial(call_both, first, second)
