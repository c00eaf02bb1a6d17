import multiprocessing
import operator
from typing import Any

from loadertune.remedies.printed_wrapper import Wrapper


class WrapperWithAStore(Wrapper):
    def __reduce_ex__(self, protocol: Any) -> Any:
        """Only a new process shares the cache. Other copies are plain."""
        if multiprocessing.context.get_spawning_popen() is None:
            # This unpickles as the bare dataset.
            return operator.getitem, ([self.__wrapped__], 0)
        return super().__reduce_ex__(protocol)
