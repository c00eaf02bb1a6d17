import functools
from typing import Any


def call_both(first: Any, second: Any, worker_id: int) -> None:
    first(worker_id)
    second(worker_id)


def chained(first: Any, second: Any) -> Any:
    """Makes one worker_init_fn of two. The second may be None."""
    if not second:
        return first
    return functools.partial(call_both, first, second)
