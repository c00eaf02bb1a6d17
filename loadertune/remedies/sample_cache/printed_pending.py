import functools
from typing import Any

from loadertune.remedies.caching.printed_values import Placeholder, pack
from loadertune.remedies.sample_cache.printed_lists import AnyTransform

# A dataset calls its transform inside `__getitem__`, but only the transform's
# head may be cached. So `__getitem__` is given a Recorder as its transform,
# which returns a Pending placeholder. The real result is filled in later.

# These methods of arrays and tensors have no side effect, so they can wait.
DEFERRED_METHODS = {
    "astype",
    "contiguous",
    "float",
    "long",
    "permute",
    "squeeze",
    "to",
    "transpose",
    "unsqueeze",
}


class CannotDefer(BaseException):
    """The dataset looked at its transform's result, or called it twice.

    It is no `Exception`, so that it gets past the dataset's usual handlers.
    """


class Recorder:
    """Stands in for the transform. It runs the head, and defers the rest."""

    def __init__(self, split: AnyTransform) -> None:
        self._split = split
        self._payload: Any = None  # This has what the rest will be given.
        self._inputs = 0
        self._has_failed = False

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        """Runs the head, and returns a placeholder for the final result."""
        is_the_first_call = self._payload is None
        if not is_the_first_call or not self._split.takes(arguments, keywords):
            self._fail()
        self._inputs = len(arguments)
        try:
            head_result = self._split.run_head(arguments, keywords)
            self._payload = pack(head_result, may_load_images=True)
        except Exception:
            self._fail()
        return Pending(self, ())

    def _fail(self, *_: Any) -> Any:
        """Gives up on caching this sample, and interrupts `__getitem__`."""
        self._has_failed = True  # The dataset may catch any exception.
        raise CannotDefer

    __getattr__ = _fail
    __class__: Any = property(_fail)  # `isinstance` asks for this.


class Pending(Placeholder):
    """Stands for the transform's result, and records the calls made on it.

    That list of calls is its recipe. Any use that needs the real value, such
    as `len`, raises CannotDefer.
    """

    def __init__(self, recorder: Recorder, recipe: Any) -> None:
        vars(self).update(_recorder=recorder, _recipe=recipe)

    def _then(self, method: str, *arguments: Any, **keywords: Any) -> Any:
        """Returns a placeholder for the result of calling this method."""
        for value in (*arguments, *keywords.values()):
            if type(value) is Pending:
                self._fail()
        step = method, arguments, keywords
        return Pending(self._recorder, (*self._recipe, step))

    def __getitem__(self, key: Any) -> Any:
        return self._then("__getitem__", key)

    def __truediv__(self, divisor: Any) -> Any:
        if type(divisor) not in (int, float):
            self._fail()
        return self._then("__truediv__", divisor)

    def __iter__(self) -> Any:
        """Allows `image, mask = transform(image, mask)` and the like."""
        if self._recipe or self._recorder._inputs < 2:
            self._fail()
        return map(self.__getitem__, range(self._recorder._inputs))

    def __getattr__(self, name: str) -> Any:
        if name not in DEFERRED_METHODS:
            self._fail()
        return functools.partial(self._then, name)

    def _fail(self, *_: Any) -> Any:
        self._recorder._fail()

    __bool__ = __contains__ = __eq__ = __itruediv__ = __len__ = _fail
    __repr__ = __setattr__ = __setitem__ = _fail
    __class__: Any = property(_fail)  # `isinstance` asks for this.


def follow_recipe(result: Any, recipe: Any) -> Any:
    """Repeats on the real result the calls that were made on its stand-in."""
    for method, arguments, keywords in recipe:
        result = getattr(result, method)(*arguments, **keywords)
    return result
