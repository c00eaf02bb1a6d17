import copy
import inspect
from typing import Any

from loadertune.remedies.caching.printed_state import vars_but

# These attributes of an albumentations step do not bear on its result, unless
# it draws, which is watched for apart.
IGNORED = {"_key2func", "params", "py_random", "random_generator", "seed"}


class AnyTransform:
    """Splits a transform into a fixed head and the rest.

    `names` are the classes of the steps that were found to be fixed. This
    base class knows of no steps, so its head is empty.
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
        return len(arguments) == 1 and not keywords

    def state(self) -> Any:
        """Returns all that decides what the head gives."""
        return self.head

    def generator_states(self) -> Any:
        return None

    def check(self) -> None:
        """Raises an error if the library lacks what this class uses."""
        self.state()
        self.generator_states()

    def run_head(self, arguments: Any, keywords: Any) -> Any:
        """Returns the arguments and the keywords for the rest."""
        return arguments, keywords

    def run_rest(self, arguments: Any, keywords: Any) -> Any:
        return self.transform(*arguments, **keywords)


class TorchvisionList(AnyTransform):
    def steps(self) -> list[Any]:
        return list(self.transform.transforms)

    def takes(self, arguments: Any, keywords: Any) -> bool:
        return bool(arguments) and not keywords

    def run_head(self, arguments: Any, keywords: Any) -> Any:
        result = self._run(self.head, arguments)
        if len(arguments) == 1:
            result = (result,)
        return result, {}

    def run_rest(self, arguments: Any, keywords: Any) -> Any:
        return self._run(self.steps()[len(self.head) :], arguments)

    def _run(self, steps: list[Any], arguments: Any) -> Any:
        if not steps:
            return arguments[0] if len(arguments) == 1 else arguments
        part = copy.copy(self.transform)
        part.transforms = steps
        return part(*arguments)


class AlbumentationsList(AnyTransform):
    def steps(self) -> list[Any]:
        compose = self.transform
        # It converts boxes and keypoints before its first step.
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
        is_of_lists = any(type(value) is list for value in keywords.values())
        return not arguments and not (self.head and is_of_lists)

    def state(self) -> Any:
        return [(type(step), vars_but(step, *IGNORED)) for step in self.head]

    def generator_states(self) -> Any:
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
        """Runs a twin, as another loader may be using the Compose itself."""
        before = dict(vars(self.transform))
        before["transforms"] = self.transform.transforms[len(self.head) :]
        # `copy.copy` would reseed the steps.
        twin: Any = object.__new__(type(self.transform))
        vars(twin).update(before)
        try:
            return twin(**keywords)
        finally:
            for name, value in vars(twin).items():
                if name not in before or before[name] is not value:
                    vars(self.transform)[name] = value


class MonaiList(AnyTransform):
    def steps(self) -> list[Any]:
        if self.transform.lazy is not False:
            return []  # It would merge the resampling of several steps.
        return list(self.transform.transforms)

    def state(self) -> Any:
        return self.head, self.transform.map_items, self.transform.unpack_items

    def check(self) -> None:
        from monai.transforms.utils import reset_ops_id

        super().check()
        inspect.signature(reset_ops_id).bind(None)
        inspect.signature(self.transform).bind(None, start=0)

    def run_head(self, arguments: Any, keywords: Any) -> Any:
        part = copy.copy(self.transform)
        part.transforms = self.head
        data = part(arguments[0])
        return (data, [id(step) for step in self.head]), {}

    def run_rest(self, arguments: Any, keywords: Any) -> Any:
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
    kind = type(transform)
    package = kind.__module__.partition(".")[0]
    if kind.__name__ == "Compose" and package in LISTS:
        return LISTS[package](transform, names)
    return AnyTransform(transform, names)
