import multiprocessing
import operator
from typing import Any

from loadertune.remedies.caching.printed_changes import warn_of_a_change_to
from loadertune.remedies.printed_wrapper import Wrapper


def is_spawning_a_process() -> bool:
    try:
        return multiprocessing.context.get_spawning_popen() is not None
    except Exception:
        warn_of_a_change_to("multiprocessing's get_spawning_popen")
        return False


class WrapperWithAStore(Wrapper):
    def __new__(
        cls,
        dataset: Any = None,
        store: Any = None,
        *options: Any,
        **keywords: Any,
    ) -> Any:
        """Returns the dataset itself where there is no store."""
        # Pickle gives no arguments, and sets the attributes afterwards.
        if dataset is not None and store is None:
            return dataset
        return super().__new__(cls)

    def __reduce_ex__(self, protocol: Any) -> Any:
        """Only a new process shares the cache. Other copies are plain."""
        if not is_spawning_a_process():
            # This unpickles as the bare dataset.
            return operator.getitem, ([self.__wrapped__], 0)
        return super().__reduce_ex__(protocol)
