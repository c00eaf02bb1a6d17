from typing import Any

from torch.utils.data import default_convert
from torch.utils.data._utils.collate import default_collate_fn_map

from loadertune.remedies.printed_wrapper import Wrapper


class WholeBatch:
    """The default collate_fn passes its content on."""

    def __init__(self, content: Any) -> None:
        self.content = content


def unpack(batches: list[WholeBatch], **_: Any) -> Any:
    return default_convert(batches[0].content)


default_collate_fn_map[WholeBatch] = unpack


class IndexedInBatches(Wrapper):
    """Indexes the dataset once for a batch, with a list."""

    def __getitems__(self, indices: list[int]) -> list[WholeBatch]:
        return [WholeBatch(self.__wrapped__[list(indices)])]


def wrap_dataset(dataset: Any) -> Any:
    return IndexedInBatches(dataset)
