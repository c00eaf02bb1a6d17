import functools
import inspect
from typing import Any

from torch.utils.data import Subset, default_collate, default_convert

from loadertune.remedies.printed_fallback import warn_of_fallback
from loadertune.remedies.printed_wrapper import Wrapper


class WholeBatch:
    """Holds a finished batch, which default_collate returns uncollated."""

    def __init__(self, content: Any) -> None:
        self.content = content


def unpack_batch(batches: list[WholeBatch], **options: Any) -> Any:
    """Collates a WholeBatch, which needs only its arrays made tensors."""
    return default_convert(batches[0].content)


@functools.cache
def teach_default_collate() -> bool:
    """Makes default_collate accept a WholeBatch. Returns True on success."""
    try:
        from torch.utils.data._utils.collate import default_collate_fn_map

        default_collate_fn_map[WholeBatch] = unpack_batch
    except (ImportError, TypeError):
        return False
    try:
        is_understood = bool(default_collate([WholeBatch("test")]) == "test")
    except (AttributeError, TypeError):
        is_understood = False
    if not is_understood:
        del default_collate_fn_map[WholeBatch]
    return is_understood


def goes_to_default_collate(frame: Any) -> bool:
    """Returns True if the calling DataLoader uses default_collate.

    A dataset is not told its loader's collate_fn. So this goes up the call
    stack, past any Subset, to the loader's fetcher.
    """
    while frame.f_back is not None:
        frame = frame.f_back
        caller = frame.f_locals.get("self")
        if type(caller) is not Subset:
            return getattr(caller, "collate_fn", None) is default_collate
    return False


class IndexedInBatches(Wrapper):
    """Reads a batch as `dataset[indices]`, instead of one index at a time.

    Any collate_fn but the default one gets single samples, as it expects.
    """

    def __getitems__(self, indices: list[int]) -> list[Any]:
        dataset = self.__wrapped__
        if not goes_to_default_collate(inspect.currentframe()):
            warn_of_fallback("Batched indexing needs the default collate_fn")
        elif not teach_default_collate():
            warn_of_fallback("This torch collates in a new way")
        else:
            return [WholeBatch(dataset[list(indices)])]
        return [dataset[index] for index in indices]


def wrap_dataset(dataset: Any) -> Any:
    return IndexedInBatches(dataset)
