import functools
import sys
from typing import Any

import numpy as np
import torch
from PIL import Image

from loadertune.remedies.caching.printed_changes import warn_library_changed
from loadertune.remedies.printed_patches import Patched

# Each output value of these torchvision transforms depends only on one input
# byte and its channel. So a sequence of them can be replaced by a lookup table
# with 256 entries for each channel, which saves several passes over the image.
PER_BYTE_STEPS = {
    "ConvertImageDtype",
    "Normalize",
    "PILToTensor",
    "ToDtype",
    "ToImage",
    "ToPureTensor",
    "ToTensor",
}
MOST_TABLES = 16
MODULE_ATTRIBUTES = set(vars(torch.nn.Module()))


def is_hooked(step: Any) -> bool:
    """Returns True if the transform has a hook, or a replaced `forward`."""
    hooks = "_forward_hooks", "_forward_pre_hooks", "forward"
    return any(map(vars(step).get, hooks))


@functools.cache
def hooks_can_be_seen() -> bool:
    """Returns True if `is_hooked`, which uses private names, still works."""
    before = torch.nn.Identity()
    before.register_forward_pre_hook(print)
    after = torch.nn.Identity()
    after.register_forward_hook(print)
    if is_hooked(before) and is_hooked(after):
        return True
    warn_library_changed("The way that torch keeps hooks")
    return False


def is_per_byte(step: Any) -> bool:
    """Returns True if a lookup table may take this transform's place."""
    kind = type(step)
    is_torchvisions = kind.__module__.startswith("torchvision.")
    if not is_torchvisions or kind.__name__ not in PER_BYTE_STEPS:
        return False
    return hooks_can_be_seen() and not is_hooked(step)


def arguments_of(step: Any) -> str:
    """Returns a text with the transform's class and all of its settings."""
    values = {}
    for name in sorted(vars(step).keys() - MODULE_ATTRIBUTES):
        value = vars(step)[name]
        if isinstance(value, list | tuple | np.ndarray | torch.Tensor):
            numbers = torch.as_tensor(value, dtype=torch.float64, device="cpu")
            value = numbers.tolist()
        values[name] = value
    return f"{type(step)} {values}"


def run_steps(steps: list[Any], image: Any) -> Any:
    for step in steps:
        image = step(image)
    return image


def form_of(image: Any) -> tuple[Any, int, bool] | None:
    """Returns an image's class, channel count, and whether it is HWC inside.

    It returns None for anything but a plain uint8 image.
    """
    kind = type(image)
    if isinstance(image, Image.Image):
        if image.mode not in ("RGB", "L") or min(image.size) < 2:
            return None
        return Image.Image, len(image.mode), True
    tv_tensors = sys.modules.get("torchvision.tv_tensors")
    is_a_tv_image = kind is getattr(tv_tensors, "Image", None)
    if kind is not torch.Tensor and not is_a_tv_image:
        return None
    if image.dtype != torch.uint8 or image.ndim != 3 or not image.is_cpu:
        return None
    channels, height, width = image.shape
    if channels not in (3, 4) or min(height, width) < 2:
        return None
    if image.stride() == (1, width * channels, channels):
        return kind, channels, True
    if image.stride() == (height * width, width, 1):
        return kind, channels, False
    return None


def empty_floats(*shape: int) -> torch.Tensor:
    return torch.empty(shape, dtype=torch.float32, device="cpu")


def image_of_all_bytes(form: Any) -> Any:
    """Returns a 2 x 128 image that has the bytes 0 to 255 in each channel."""
    kind, channels, has_channels_last = form
    ramp = np.arange(256, dtype=np.uint8).reshape(2, 128, 1)
    ramp = ramp.repeat(channels, axis=2)
    if kind is Image.Image:
        if channels == 1:
            return Image.fromarray(ramp[..., 0])
        return Image.fromarray(ramp)
    image = torch.from_numpy(ramp).permute(2, 0, 1)
    if not has_channels_last:
        image = image.contiguous()
    return image.as_subclass(kind)


class ByteTable:
    """A lookup table that gives exactly what some transforms would give."""

    def __init__(self, steps: list[Any], form: Any) -> None:
        """Fills the table by running the transforms on every byte value."""
        _, channels, _ = form
        result = run_steps(steps, image_of_all_bytes(form))
        self.kind = type(result)
        result = result.as_subclass(torch.Tensor)
        self.is_planar = result.stride() == (256, 128, 1)
        is_interleaved = result.stride() == (1, 128 * channels, channels)
        if not self.is_planar and not is_interleaved:
            raise ValueError("The steps give a layout that is not known.")
        if result.dtype != torch.float32 or len(result) != channels:
            raise ValueError("The steps do not make a float of each byte.")
        rows = result.reshape(channels, 256)
        self.rows = rows.numpy().copy()

    def __call__(self, image: Any) -> Any:
        """Returns the transformed image, with the usual class and layout."""
        if isinstance(image, Image.Image):
            width, height = image.size
        else:
            image = image.as_subclass(torch.Tensor).numpy()
            _, height, width = image.shape
        if self.is_planar:
            result = self._planar(image, height, width)
        else:
            result = self._interleaved(image, height, width)
        if self.kind is torch.Tensor:
            return result
        return result.as_subclass(self.kind)

    def _planar(self, image: Any, height: int, width: int) -> Any:
        """Looks up each byte, into a result whose memory is in CHW order."""
        result = empty_floats(len(self.rows), height, width)
        for channel, plane in enumerate(result.numpy()):
            if isinstance(image, Image.Image):
                band = image.tobytes("raw", image.mode[channel])
                values = np.frombuffer(band, np.uint8)
            else:
                values = image[channel].reshape(-1)
            self.rows[channel].take(values, out=plane.reshape(-1), mode="wrap")
        return result

    def _interleaved(self, image: Any, height: int, width: int) -> Any:
        """Looks up each byte, into a result whose memory is in HWC order."""
        channels = len(self.rows)
        if isinstance(image, Image.Image):
            values = np.frombuffer(image.tobytes(), np.uint8)
        else:
            values = image.transpose(1, 2, 0)
        row_starts = 256 * np.arange(channels, dtype=np.uint16)
        indices = values.reshape(height, -1) + np.tile(row_starts, width)
        result = empty_floats(height, width, channels)
        out = result.numpy().reshape(height, -1)
        self.rows.take(indices, out=out, mode="wrap")
        return result.permute(2, 0, 1)


class ByteTables:
    """Keeps a table for each sequence of transforms, with their settings."""

    def __init__(self) -> None:
        self.tables: dict[Any, ByteTable | None] = {}

    def run(self, steps: list[Any], image: Any) -> Any:
        """Applies the transforms to the image, through a table if possible."""
        if not steps:
            return image
        form = form_of(image)
        if form is None:
            return run_steps(steps, image)
        try:
            key = form, torch.get_default_dtype(), *map(arguments_of, steps)
        except Exception:
            warn_library_changed("A step of torchvision's")
            return run_steps(steps, image)
        if key not in self.tables and len(self.tables) < MOST_TABLES:
            try:
                self.tables[key] = ByteTable(steps, form)
            except Exception:  # The steps will run as usual, and may say why.
                self.tables[key] = None
        table = self.tables.get(key)
        if table is None:
            return run_steps(steps, image)
        return table(image)

    def replace(self, name: str, original: Any) -> Any:
        """Returns a version of Compose's call method that uses the tables."""

        @functools.wraps(original)
        def with_tables(compose: Any, *inputs: Any, **keywords: Any) -> Any:
            """Runs a Compose, with a table for adjacent per-byte steps."""
            steps = getattr(compose, "transforms", None)
            if steps is None:
                warn_library_changed("torchvision's Compose")
            if len(inputs) != 1 or keywords or not steps:
                return original(compose, *inputs, **keywords)
            image = inputs[0]
            waiting = []
            for step in steps:
                if is_per_byte(step):
                    waiting.append(step)
                else:
                    image = step(self.run(waiting, image))
                    waiting = []
            return self.run(waiting, image)

        return with_tables


def with_byte_tables(dataset: Any, tables: ByteTables) -> Any:
    """Wraps the dataset, so that ToTensor and Normalize become lookups."""
    methods = [
        "torchvision.transforms.Compose.__call__",
        "torchvision.transforms.v2.Compose.forward",
    ]
    return Patched(dataset, dict.fromkeys(methods, tables.replace))


def wrap_dataset(dataset: Any) -> Any:
    return with_byte_tables(dataset, ByteTables())
