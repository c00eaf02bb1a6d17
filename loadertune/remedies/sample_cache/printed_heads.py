import contextlib
import copy
import functools
from typing import Any

from torch.utils.data import Subset

from loadertune.remedies.caching.printed_changes import warn_of_a_change_to
from loadertune.remedies.caching.printed_store import Store
from loadertune.remedies.caching.printed_values import pack, unpack
from loadertune.remedies.sample_cache.printed import Cached
from loadertune.remedies.sample_cache.printed_lists import AnyTransform, split_transform
from loadertune.remedies.sample_cache.printed_pending import CannotDefer, Recorder, follow_recipe


def innermost(dataset: Any) -> Any:
    while type(dataset) is Subset:
        dataset = dataset.dataset
    return dataset


def with_transform(dataset: Any, attribute: str, stand_in: Any) -> Any:
    """Returns a copy of the dataset that has `stand_in` as its transform."""
    other = copy.copy(dataset)
    if type(dataset) is Subset:
        other.dataset = with_transform(dataset.dataset, attribute, stand_in)
        return other
    vars(other)[attribute] = stand_in
    # The datasets of torchvision hold it a second time, in `transforms`.
    pair = vars(dataset).get("transforms")
    is_torchvisions = type(pair).__module__.startswith("torchvision.")
    is_a_pair = is_torchvisions and attribute in vars(pair)
    if is_a_pair and vars(pair)[attribute] is vars(dataset).get(attribute):
        other.transforms = with_transform(pair, attribute, stand_in)
    return other


class Replay:
    """Ends its first call as the transform has, so that nothing is redrawn."""

    def __init__(self, transform: Any) -> None:
        self.transform = transform
        self.result: Any = None
        self.error: Exception | None = None
        self.was_called = False

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        if self.was_called:
            return self.transform(*arguments, **keywords)
        self.was_called = True
        if self.error is not None:
            raise self.error
        return self.result


class CachedHead(Cached):
    """Keeps each sample as it is after the fixed head of its transform.

    The rest of the transform runs every time. `head` names the steps that
    are kept, and a change to one of them is a miss.
    """

    def __init__(
        self,
        dataset: Any,
        store: Store,
        attribute: str = "transform",
        head: str = "",
        checked: str | None = None,
    ) -> None:
        super().__init__(dataset, store, checked)
        vars(self).update(_attribute=attribute, _head=head.split())

    def _split(self) -> AnyTransform:
        transform = vars(innermost(self.__wrapped__)).get(self._attribute)
        return split_transform(transform, self._head)

    def _can_split(self) -> bool:
        try:
            split = self._split()
            split.check()
        except Exception:
            warn_of_a_change_to("Your transforms' Compose")
            return False
        return callable(split.transform)

    def _read_all(self, indices: list[Any], apply: Any) -> list[Any]:
        if not self._can_split():
            return list(apply(self.__wrapped__.__getitem__, indices))
        return super()._read_all(indices, apply)

    def _source(self) -> Any:
        split = self._split()
        dataset = with_transform(self.__wrapped__, self._attribute, None)
        return dataset, self._attribute, type(split).__name__, split.state()

    def _generator_states(self) -> Any:
        return super()._generator_states(), self._split().generator_states()

    def _read(self, index: Any) -> Any:
        """Returns the payloads of the head's result and of the sample.

        It returns None for a sample whose transform cannot be deferred.
        """
        recorder = Recorder(self._split())
        dataset = with_transform(self.__wrapped__, self._attribute, recorder)
        try:
            sample = pack(dataset[index])
        except (Exception, CannotDefer):  # The latter is no Exception.
            return None
        recipes: list[Any] = []
        unpack(sample, recipes.append)
        if recorder._has_failed or not recipes:
            return None
        return recorder._payload, sample

    def _finish(self, index: Any, read: Any) -> Any:
        if read is None:
            return self.__wrapped__[index]
        head, sample = read
        split = self._split()
        replay = Replay(split.transform)
        try:
            replay.result = split.run_rest(*unpack(head))
        except Exception as error:
            replay.error = error
        else:
            with contextlib.suppress(Exception):
                fill = functools.partial(follow_recipe, replay.result)
                return unpack(sample, fill)
        # The dataset may have its own way with the error, such as a retry.
        return with_transform(self.__wrapped__, self._attribute, replay)[index]
