import contextlib
import copy
import functools
from typing import Any

from torch.utils.data import Subset

from loadertune.remedies.caching.printed_changes import warn_library_changed
from loadertune.remedies.caching.printed_store import Store
from loadertune.remedies.caching.printed_values import pack, unpack
from loadertune.remedies.sample_cache.printed import Cached
from loadertune.remedies.sample_cache.printed_lists import AnyTransform, split_transform
from loadertune.remedies.sample_cache.printed_pending import CannotDefer, Recorder, follow_recipe


def innermost(dataset: Any) -> Any:
    """Returns the dataset that is inside any number of Subsets."""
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
    """A transform whose first call repeats a known result or error.

    Running the real transform again would draw its random numbers twice.
    """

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
    """Caches each sample as it is after the first steps of its transform.

    `head` names those steps, which are deterministic, such as a Resize. A
    change to one of them is a cache miss. The rest of the transform, with any
    random augmentation, runs every time.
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
        """Returns the transform, split into cached steps and the rest."""
        dataset = innermost(self.__wrapped__)
        transform = vars(dataset).get(self._attribute)
        return split_transform(transform, self._head)

    def _can_split(self) -> bool:
        """Returns True if the transform's first steps can run on their own."""
        try:
            split = self._split()
            split.check()
        except Exception:
            warn_library_changed("Your transforms' Compose")
            return False
        return callable(split.transform)

    def _read_all(self, indices: list[Any], apply: Any) -> list[Any]:
        if not self._can_split():
            return list(apply(self.__wrapped__.__getitem__, indices))
        return super()._read_all(indices, apply)

    def _source(self) -> Any:
        """Returns what a cached value depends on: dataset and first steps."""
        split = self._split()
        dataset = with_transform(self.__wrapped__, self._attribute, None)
        return dataset, self._attribute, type(split).__name__, split.state()

    def _generator_states(self) -> Any:
        return super()._generator_states(), self._split().generator_states()

    def _read(self, index: Any) -> Any:
        """Reads a sample, but runs only the cached steps of its transform.

        It returns their packed result, and the packed sample with gaps for the
        transform's result. It returns None if the dataset needs that result at
        once.
        """
        recorder = Recorder(self._split())
        dataset = with_transform(self.__wrapped__, self._attribute, recorder)
        try:
            sample = pack(dataset[index])
        except (Exception, CannotDefer):  # CannotDefer is no Exception.
            return None
        recipes: list[Any] = []
        unpack(sample, recipes.append)
        if recorder._has_failed or not recipes:
            return None
        return recorder._payload, sample

    def _finish(self, index: Any, read: Any) -> Any:
        """Runs the rest of the transform, and fills the sample's gaps."""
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
        # Let the dataset see the error, which it may handle with a retry.
        dataset = with_transform(self.__wrapped__, self._attribute, replay)
        return dataset[index]
