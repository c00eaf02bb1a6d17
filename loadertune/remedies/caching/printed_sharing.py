import multiprocessing
import operator
from typing import Any

from loadertune.remedies.caching.printed_changes import warn_library_changed
from loadertune.remedies.printed_wrapper import Wrapper


def is_spawning_a_process() -> bool:
    """Returns True while multiprocessing is pickling for a new process."""
    try:
        return multiprocessing.context.get_spawning_popen() is not None
    except Exception:
        warn_library_changed("multiprocessing's get_spawning_popen")
        return False


class WrapperWithAStore(Wrapper):
    """The base class of the dataset wrappers that use the shared cache."""

    def __new__(
        cls,
        dataset: Any = None,
        store: Any = None,
        *options: Any,
        **keywords: Any,
    ) -> Any:
        """Returns the bare dataset if the cache could not be opened."""
        # Pickle gives no arguments, and sets the attributes afterwards.
        if dataset is not None and store is None:
            return dataset
        return super().__new__(cls)

    def __reduce_ex__(self, protocol: Any) -> Any:
        """Pickles the cache for a new worker, and otherwise leaves it out."""
        if not is_spawning_a_process():
            # This unpickles as the bare dataset.
            return operator.getitem, ([self.__wrapped__], 0)
        return super().__reduce_ex__(protocol)
