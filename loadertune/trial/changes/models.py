"""Finds the models that samples depend on and that training changes, such as a policy or a teacher."""

import gc
from collections.abc import Iterator

import torch
from torch.optim import Optimizer

from loadertune.trial.changes.used_state import UsedState, copied_tensors
from loadertune.trial.inspecting.sample_state import is_shared

_COMPARED_OF_EACH = 64  # A step changes nearly all the numbers in a weight, so a few of them show it.


def in_an_optimizer(used: UsedState) -> str | None:
    """Returns the path of a model or a tensor that samples depend on, and that some optimizer trains."""
    weights = [thing for thing in used.objects if isinstance(thing, torch.Tensor)]
    if not weights:
        return None
    trained = set()
    for parameter in _optimized_parameters():
        if parameter.requires_grad:
            trained.add(_address(parameter))
    for weight in weights:
        if _address(weight) in trained:
            return used.paths[id(weight)]
    return None


def ready_to_train(used: UsedState) -> str | None:
    """Returns the path of a model that samples depend on and that training could change, or None.

    Such a model is in training mode, and has a parameter that needs a gradient and is not in shared memory.
    """
    for path, model in used.models.items():
        for module in model.modules():
            for parameter in module.parameters(recurse=False):
                if module.training and parameter.requires_grad and not is_shared(parameter):
                    return path
    return None


def fingerprints(used: UsedState) -> dict[str, object]:
    """Returns a few weights of each model that the dataset uses to make samples, by the model's path.

    Comparing two results shows whether training has changed a model, of which workers have stale copies.
    """
    found: dict[str, object] = {}
    for path, model in used.models.items():
        found[path] = tuple(_some_numbers(tensor) for tensor in copied_tensors(model))
    return found


def _some_numbers(tensor: torch.Tensor) -> str:
    """Returns a few evenly spaced numbers of a tensor as text, or "" if its numbers cannot be read."""
    if not _has_numbers(tensor):
        return ""
    stride = 1 + tensor.numel() // _COMPARED_OF_EACH
    numbers = tensor.detach().flatten()[::stride]
    return repr(numbers.tolist())  # NaN does not equal itself, but its text does.


def _address(tensor: torch.Tensor) -> int:
    """Returns a number that a tensor shares with its views, such as the result of `detach`."""
    if _has_numbers(tensor) and tensor.numel():
        return tensor.untyped_storage().data_ptr()
    return id(tensor)


def _has_numbers(tensor: torch.Tensor) -> bool:
    """Returns True for an ordinary dense tensor or parameter, whose memory holds its values directly."""
    is_plain = type(tensor) in (torch.Tensor, torch.nn.Parameter)
    return is_plain and tensor.layout == torch.strided and not tensor.is_meta and not tensor.is_quantized


def _optimized_parameters() -> Iterator[torch.Tensor]:
    """Yields the parameters of every optimizer in this process, which the garbage collector finds."""
    for thing in gc.get_objects():
        if issubclass(type(thing), Optimizer):
            for group in getattr(thing, "param_groups", ()):
                yield from group["params"]
