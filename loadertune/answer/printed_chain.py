import functools
from typing import Any


def call_both(first: Any, second: Any, worker_id: int) -> None:
    first(worker_id)
    second(worker_id)


def chained(first: Any, second: Any) -> Any:
    """One worker_init_fn from two, of which the second may be None."""
    return functools.partial(call_both, first, second) if second else first
