"""The table of decoders that the cache can remember.

To add one whose first argument is a path, an open file or a file's bytes, add a row with `_functions`. The
function must have no other input than its arguments, and no effect but its result.
"""

from dataclasses import dataclass


@dataclass(frozen=True)
class Patch:
    """One function of a library that the printed code replaces with a caching version."""

    target: str  # The dotted name of the function that is replaced.
    module: str  # The printed file in this folder that has the replacer.
    replacer: str  # The name of the printed function that adds the cache to the target.


@dataclass(frozen=True)
class Decoder:
    """One way of decoding files, with the patches that it takes to cache its results."""

    name: str  # Results and messages know it by this name.
    library: str  # A dataset that has not imported this module cannot be using it.
    patches: tuple[Patch, ...]


def _functions(name: str, library: str, *targets: str) -> Decoder:
    """Describes a decoder that consists of plain functions, whose first argument is a file or its bytes.

    `targets` are the dotted names of those functions.
    """
    patches = [Patch(target, "printed_functions", "remember_result") for target in targets]
    return Decoder(name, library, tuple(patches))


def _pillow(name: str, plugin: str, *other_patches: Patch) -> Decoder:
    """Describes the decoder for one of Pillow's formats, which is its plugin's `load` method."""
    library = f"PIL.{plugin}ImagePlugin"
    load = Patch(f"{library}.{plugin}ImageFile.load", "printed_pillow", "remember_pixels")
    return Decoder(f"Pillow's {name}", library, (load, *other_patches))


# The functions of torchvision.io all call these operators, however they were imported.
_OPERATORS = "torchvision.io.image.torch.ops.image"
_OPEN_WEBP = Patch("PIL.WebPImagePlugin.WebPImageFile._open", "printed_pillow", "remember_source")
_READ_MEMBER = Patch("numpy.lib.npyio.NpzFile.__getitem__", "printed_numpy", "remember_member")

_ALL = (
    _pillow("JPEG", "Jpeg"),
    _pillow("PNG", "Png"),
    _pillow("WebP", "WebP", _OPEN_WEBP),
    _pillow("TIFF", "Tiff"),
    _functions("cv2.imread", "cv2", "cv2.imread"),
    _functions("cv2.imdecode", "cv2", "cv2.imdecode"),
    _functions("torchvision.io.decode_image", "torchvision", f"{_OPERATORS}.decode_image"),
    _functions("torchvision.io.decode_jpeg", "torchvision", f"{_OPERATORS}.decode_jpeg"),
    _functions("torchvision.io.decode_png", "torchvision", f"{_OPERATORS}.decode_png"),
    _functions("soundfile.read", "soundfile", "soundfile.read"),
    Decoder("NumPy's .npz", "numpy", (_READ_MEMBER,)),
)
DECODERS = {decoder.name: decoder for decoder in _ALL}
