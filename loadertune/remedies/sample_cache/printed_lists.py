import copy
import inspect
from typing import Any

from loadertune.remedies.caching.printed_state import vars_but

# These attributes of an albumentations step affect its result only if it draws
# random numbers, and that is checked separately.
IGNORED = {"_key2func", "params", "py_random", "random_generator", "seed"}


class AnyTransform:
    """Splits a transform into a head, whose result is cached, and the rest.

    `names` are the classes of the first steps, which were found to be
    deterministic. Each subclass knows one library's Compose. This base class
    is for any other transform, whose head is empty.
    """

    def __init__(self, transform: Any, names: list[str]) -> None:
        self.transform = transform
        self.head: list[Any] = []
        for step, name in zip(self.steps(), names, strict=False):
            if type(step).__name__ != name:
                break
            self.head.append(step)

    def steps(self) -> list[Any]:
        """Returns the steps that may be run apart from the others."""
        return []

    def takes(self, arguments: Any, keywords: Any) -> bool:
        """Returns True if a call with these arguments can be split."""
        return len(arguments) == 1 and not keywords

    def state(self) -> Any:
        """Returns all that decides the result of the cached first steps."""
        return self.head

    def generator_states(self) -> Any:
        """Returns the states of the head's own random generators, if any."""
        return None

    def check(self) -> None:
        """Raises an error if the library lacks what this class uses."""
        self.state()
        self.generator_states()

    def run_head(self, arguments: Any, keywords: Any) -> Any:
        """Runs the cached steps. Returns the arguments for the other steps."""
        return arguments, keywords

    def run_rest(self, arguments: Any, keywords: Any) -> Any:
        """Runs the steps after the head, on what `run_head` returned."""
        return self.transform(*arguments, **keywords)


class TorchvisionList(AnyTransform):
    """Splits a Compose of torchvision's into a head and the rest."""

    def steps(self) -> list[Any]:
        return list(self.transform.transforms)

    def takes(self, arguments: Any, keywords: Any) -> bool:
        return bool(arguments) and not keywords

    def run_head(self, arguments: Any, keywords: Any) -> Any:
        """Runs the cached steps. Returns the arguments for the other steps."""
        result = self._run(self.head, arguments)
        if len(arguments) == 1:
            result = (result,)
        return result, {}

    def run_rest(self, arguments: Any, keywords: Any) -> Any:
        """Runs the steps after the head, on what `run_head` returned."""
        rest = self.steps()[len(self.head) :]
        return self._run(rest, arguments)

    def _run(self, steps: list[Any], arguments: Any) -> Any:
        """Runs only these steps, in a copy of the Compose."""
        if not steps:
            return arguments[0] if len(arguments) == 1 else arguments
        part = copy.copy(self.transform)
        part.transforms = steps
        return part(*arguments)


class AlbumentationsList(AnyTransform):
    """Splits a Compose of albumentations' into a head and the rest."""

    def steps(self) -> list[Any]:
        """Returns the first steps, as far as they apply with probability 1."""
        compose = self.transform
        # Processors convert boxes and keypoints before the first step.
        is_plain = not compose.processors and compose.p >= 1
        if not is_plain or getattr(compose, "save_applied_params", False):
            return []
        steps = []
        for step in compose.transforms:
            if getattr(step, "p", 0) < 1:
                break
            steps.append(step)
        return steps

    def takes(self, arguments: Any, keywords: Any) -> bool:
        """Returns True for a call by keywords that the head can handle."""
        if arguments:
            return False
        has_a_list = any(type(value) is list for value in keywords.values())
        return not self.head or not has_a_list

    def state(self) -> Any:
        """Returns the class and the settings of each step of the head."""
        return [(type(step), vars_but(step, *IGNORED)) for step in self.head]

    def generator_states(self) -> Any:
        """Returns the states of the generators that the head's steps own."""
        states = []
        for step in self.head:
            if hasattr(step, "py_random"):
                states.append(step.py_random.getstate())
                states.append(repr(step.random_generator.bit_generator.state))
        return states

    def run_head(self, arguments: Any, keywords: Any) -> Any:
        for step in self.head:
            keywords = step(**keywords)
        return (), keywords

    def run_rest(self, arguments: Any, keywords: Any) -> Any:
        """Runs the steps after the head, in a copy of the Compose.

        Another loader may be using the Compose itself, so its steps must stay.
        Any attribute that the call sets is copied back to it.
        """
        before = dict(vars(self.transform))
        before["transforms"] = self.transform.transforms[len(self.head) :]
        # `copy.copy` would reseed the steps.
        clone: Any = object.__new__(type(self.transform))
        vars(clone).update(before)
        try:
            return clone(**keywords)
        finally:
            for name, value in vars(clone).items():
                if name not in before or before[name] is not value:
                    vars(self.transform)[name] = value


class MonaiList(AnyTransform):
    """Splits a Compose of MONAI's into a head and the rest."""

    def steps(self) -> list[Any]:
        """Returns the steps, or none if the Compose resamples lazily."""
        if self.transform.lazy is not False:
            return []  # It would merge the resampling of several steps.
        return list(self.transform.transforms)

    def state(self) -> Any:
        return self.head, self.transform.map_items, self.transform.unpack_items

    def check(self) -> None:
        """Raises an error if this MONAI lacks what `run_rest` uses."""
        from monai.transforms.utils import reset_ops_id

        super().check()
        inspect.signature(reset_ops_id).bind(None)
        inspect.signature(self.transform).bind(None, start=0)

    def run_head(self, arguments: Any, keywords: Any) -> Any:
        """Runs the cached steps. Passes on their result and their ids."""
        part = copy.copy(self.transform)
        part.transforms = self.head
        data = part(arguments[0])
        return (data, [id(step) for step in self.head]), {}

    def run_rest(self, arguments: Any, keywords: Any) -> Any:
        """Runs the steps after the head, on what `run_head` returned."""
        data, ids = arguments
        if ids != [id(step) for step in self.head]:
            # Inverting a step checks its id, unless that has been reset.
            from monai.transforms.utils import reset_ops_id

            data = reset_ops_id(data)
        return self.transform(data, start=len(self.head))


LISTS = {
    "albumentations": AlbumentationsList,
    "monai": MonaiList,
    "torchvision": TorchvisionList,
}


def split_transform(transform: Any, names: list[str]) -> AnyTransform:
    """Splits a transform after the steps whose classes have these names."""
    kind = type(transform)
    package = kind.__module__.partition(".")[0]
    if kind.__name__ == "Compose" and package in LISTS:
        return LISTS[package](transform, names)
    return AnyTransform(transform, names)
