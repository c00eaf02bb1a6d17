"""Imitates tensors on a GPU, and patches the functions of torch that put them there.

Such a tensor is a CPU tensor whose class has been changed to OnDevice. Torch then passes every operation on
it through `__torch_function__`, which applies the device's rules and marks the results in the same way.
"""

import functools
import sys

import torch
from torch.utils._pytree import tree_leaves

_FACTORIES = (
    "tensor",
    "as_tensor",
    "empty",
    "zeros",
    "ones",
    "full",
    "arange",
    "linspace",
    "eye",
    "rand",
    "randn",
    "randint",
    "randperm",
    "empty_like",
    "zeros_like",
    "ones_like",
)
# These operations give the host a value, so they wait for the device.
_READS = {
    "item",
    "tolist",
    "equal",
    "__bool__",
    "__int__",
    "__float__",
    "__index__",
    "__repr__",
    "__format__",
}
# These operations look at no value, so a late copy stays late.
_DESCRIPTIONS = {
    "__get__",
    "size",
    "dim",
    "numel",
    "element_size",
    "__len__",
    "__hash__",
    "is_floating_point",
}
# These operations take tensors from the CPU beside those on a device.
_MIXING = {"copy_", "__getitem__", "__setitem__", "_has_compatible_shallow_copy_type"}

_real_to = torch.Tensor.to
_real_data = torch._C.TensorBase.data
_without_torch_function = torch._C.DisableTorchFunctionSubclass
_device = None


class OnDevice(torch.Tensor):
    """A CPU tensor that claims to be on the imitated device in its attribute `place`."""

    is_cpu = False

    @property
    def device(self):
        if _device is None:
            # This is garbage of an earlier test, which a search of all live tensors may still find.
            return torch.device("cpu")
        return self.place

    @property
    def is_cuda(self):
        return self.place.type == "cuda"

    @property
    def is_mps(self):
        return self.place.type == "mps"

    def get_device(self):
        return self.place.index

    def cpu(self, memory_format=torch.preserve_format):
        return self.to("cpu")

    def numpy(self, *, force=False):
        """Raises torch's error for a tensor on a GPU, unless `force` asks for a copy to the host."""
        if force:
            return self.detach().cpu().numpy()
        raise TypeError(
            f"can't convert {self.place} device type tensor to numpy. Use Tensor.cpu() to copy the tensor to"
            " host memory first."
        )

    def __array__(self, *arguments, **keywords):
        return self.numpy()

    def __deepcopy__(self, memo):
        is_parameter = isinstance(self, torch.nn.Parameter)
        return _rebuild(_values_of(self).clone(), str(self.place), self.requires_grad, is_parameter)

    def __reduce_ex__(self, protocol):
        """Pickles the tensor with its device.

        Between processes its values are shared, as by a CUDA handle.
        """
        is_parameter = isinstance(self, torch.nn.Parameter)
        return _rebuild, (_values_of(self), str(self.place), self.requires_grad, is_parameter)

    @classmethod
    def __torch_function__(cls, function, types, arguments=(), keywords=None):
        """Runs an operation on the CPU under the device's rules, and marks its results as on the device."""
        keywords = keywords or {}
        name = getattr(function, "__name__", "")
        given = _tensors_in((arguments, keywords))
        place = next(tensor.place for tensor in given if isinstance(tensor, OnDevice))
        with _without_torch_function():
            if name not in _DESCRIPTIONS:
                _before_an_operation(name, place, given)
            result = function(*arguments, **keywords)
            if keywords.get("device") is not None:
                return result
            for tensor in _tensors_in(result):
                is_new = not any(tensor is argument for argument in given)
                if is_new:
                    _device.admit(tensor, 0)
                    _mark(tensor, place)
        return result


class ParameterOnDevice(OnDevice, torch.nn.Parameter):
    """A model's parameter that claims to be on the imitated device."""

    __torch_function__ = classmethod(OnDevice.__torch_function__.__func__)


def _tensors_in(things):
    """Returns every tensor in a nest of tuples, lists and dicts."""
    return [thing for thing in tree_leaves(things) if isinstance(thing, torch.Tensor)]


def _before_an_operation(name, place, given):
    """Does what a real device would do for the named operation on the tensors in `given`.

    It finishes pending copies, waits if the host reads a value, and queues the time of a backward pass. It
    raises if the tensors are on different devices.
    """
    _device.use(place)
    _device.finish_copies()
    if name in _READS:
        _device.wait(place)
    if name == "backward":
        _device.queue(place, _device.number("DEVICE_STEP_SECONDS"))
    if name in _MIXING:
        return
    for tensor in given:
        is_a_host_scalar = tensor.dim() == 0 and not isinstance(tensor, OnDevice)
        if tensor.device != place and not is_a_host_scalar:
            raise RuntimeError(
                "Expected all tensors to be on the same device, but found at least two devices,"
                f" {place} and {tensor.device}!"
            )


def _mark(tensor, place):
    """Changes a CPU tensor in place so that it claims to be on this device, and returns it."""
    if type(tensor) is torch.nn.Parameter:
        tensor.__class__ = ParameterOnDevice
    elif type(tensor) is torch.Tensor:
        tensor.__class__ = OnDevice
    tensor.place = place
    return tensor


def _values_of(tensor):
    """Waits for the device, and returns a plain CPU tensor that shares this device tensor's memory."""
    _device.use(tensor.place)
    _device.wait(tensor.place)
    with _without_torch_function():
        return tensor.detach()


def _rebuild(values, place, requires_grad, is_parameter):
    """Makes a tensor or parameter on the imitated device from CPU values, when one is unpickled or copied."""
    place = torch.device(place)
    _device.use(place)
    if is_parameter:
        values = torch.nn.Parameter(values, requires_grad)
    return _mark(values.requires_grad_(requires_grad), place)


def _is_imitated(device):
    """Returns True if a `device` argument names the imitated device. A bare index always does."""
    if device is None:
        return False
    return isinstance(device, int) or torch.device(device).type == _device.kind


def _bytes_of(tensor):
    return tensor.numel() * tensor.element_size()


def _to(tensor, *arguments, copy=False, **keywords):
    """Replaces `Tensor.to`. It imitates moves to, from and between devices, and leaves the rest to torch."""
    if arguments and isinstance(arguments[0], torch.Tensor):
        arguments = (arguments[0].device, arguments[0].dtype, *arguments[1:])
    if arguments and isinstance(arguments[0], int):
        arguments = (_device.place_of(arguments[0]), *arguments[1:])
    if isinstance(keywords.get("device"), int):
        keywords["device"] = _device.place_of(keywords["device"])
    device, dtype, non_blocking, memory_format = torch._C._nn._parse_to(*arguments, **keywords)
    is_on_device = isinstance(tensor, OnDevice)
    if not is_on_device and not _is_imitated(device):
        return _real_to(tensor, *arguments, copy=copy, **keywords)

    changes = {"dtype": dtype or tensor.dtype, "memory_format": memory_format or torch.preserve_format}
    device = device or tensor.device
    with _without_torch_function():
        if not _is_imitated(device):
            _device.use(tensor.place)
            _device.wait(tensor.place)
            return _real_to(tensor, device, copy=True, **changes)
        place = _device.place_of(device)
        _device.use(place)
        if is_on_device:
            _device.finish_copies()
            result = _real_to(tensor, copy=copy or place != tensor.place, **changes)
            _device.admit(result, 0)
            return _mark(result, place)
        return _copy_from_the_host(tensor, place, non_blocking, changes)


def _copy_from_the_host(tensor, place, non_blocking, changes):
    """Returns a copy of a CPU tensor on the imitated device. `changes` holds its dtype and memory format.

    A non-blocking copy may read the source again later, as a real device would. It then picks up whatever has
    been written to the source meanwhile.
    """
    if tensor.is_meta:
        raise NotImplementedError("Cannot copy out of meta tensor; no data!")
    result = _real_to(tensor, copy=True, **changes)
    _device.admit(result, _bytes_of(result))
    _device.log(f"copy to {place}")
    _device.queue(place, _device.number("DEVICE_COPY_SECONDS"))
    is_dense = tensor.layout == torch.strided and not tensor.is_nested and not tensor.is_quantized
    if not non_blocking:
        _device.wait(place)
    elif is_dense and tensor.is_contiguous() and tensor.numel():
        read = _device.late_reader(tensor)
        if read:
            _device.log(f"late read for {place}")
            values = _real_data.__get__(result)
            _device.late_copies.append(lambda: values.copy_(read()))
    return _mark(result, place)


def _cuda(tensor, device=None, non_blocking=False):
    """Replaces `Tensor.cuda`."""
    if device is None:
        device = "cuda"
    return _to(tensor, device, non_blocking=non_blocking)


def _pin_memory(tensor, device=None):
    """Replaces `Tensor.pin_memory`, and returns a copy that the imitated device treats as pinned."""
    if isinstance(tensor, OnDevice):
        raise RuntimeError("cannot pin 'torch.cuda.FloatTensor' only dense CPU tensors can be pinned")
    return _device.pin(tensor.clone())


def _is_pinned(tensor, device=None):
    """Replaces `Tensor.is_pinned`."""
    return getattr(tensor, "imitates_pinned", False)


def _set_data(parameter, values):
    """Replaces the setter of `Parameter.data`, so that the parameter takes on the device of its new values.

    `Module.to` moves a parameter by assigning to its `data`.
    """
    with _without_torch_function():
        _real_data.__set__(parameter, values)
    if isinstance(values, OnDevice):
        _mark(parameter, values.place)
    elif isinstance(parameter, ParameterOnDevice):
        parameter.__class__ = torch.nn.Parameter


def _with_imitated_device(real):
    """Wraps a function such as `torch.zeros`, to imitate its `device` and `pin_memory` arguments."""

    @functools.wraps(real)
    def make(*arguments, **keywords):
        if keywords.pop("pin_memory", False):
            return _device.pin(real(*arguments, **keywords))
        if not _is_imitated(keywords.get("device")):
            return real(*arguments, **keywords)
        place = _device.place_of(keywords.pop("device"))
        _device.use(place)
        with _without_torch_function():
            tensor = real(*arguments, device="cpu", **keywords)
            if any(tensor is argument for argument in arguments):
                return _to(tensor, place)
            _device.admit(tensor, _bytes_of(tensor))
        return _mark(tensor, place)

    return make


def patch_torch(device):
    """Patches the methods and functions of torch that put a tensor on a device, to use this imitation."""
    device.patch(sys.modules[__name__], "_device", device)
    device.patch(torch.Tensor, "to", _to)
    device.patch(torch.Tensor, "pin_memory", _pin_memory)
    device.patch(torch.Tensor, "is_pinned", _is_pinned)
    device.patch(torch.nn.Parameter, "data", property(_real_data.__get__, _set_data))
    if device.kind == "cuda":
        device.patch(torch.Tensor, "cuda", _cuda)
    for name in _FACTORIES:
        device.patch(torch, name, _with_imitated_device(getattr(torch, name)))
    if hasattr(torch.serialization, "add_safe_globals"):
        torch.serialization.add_safe_globals([_rebuild])
