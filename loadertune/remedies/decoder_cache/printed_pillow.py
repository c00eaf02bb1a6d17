import copy
import functools
import pickle
from typing import Any

from PIL import Image, ImageFile

from loadertune.remedies.caching.printed_store import Store
from loadertune.remedies.caching.printed_values import pack, unpack
from loadertune.remedies.decoder_cache.printed import identity_of

ORIENTATION = 274  # This is the number of that EXIF tag.


def remember_pixels(store: Store, name: str, load: Any) -> Any:
    """Wraps the method in which Pillow decodes an opened image.

    `Image.open` still reads the header, so the image's class, its EXIF data
    and `draft` work as ever.
    """

    @functools.wraps(load)
    def remembered(image: Any) -> Any:
        try:
            key = key_of_image(name, image)
        except AttributeError:  # This version of Pillow is left as it is.
            key = None
        if key is None:
            return load(image)
        payload = store.get(key)
        if payload is not None:
            return restore_image(image, payload)

        before = plain_attributes_of(image)
        access = load(image)
        if image.im.mode == image.mode and store.accepts(key):
            pixels = pickle.PickleBuffer(image.tobytes())
            changes = changes_since(before, image)
            store.put(key, pack((image.mode, image.size, pixels, changes)))
        return access

    return remembered


def remember_source(store: Store, name: str, open_image: Any) -> Any:
    """A WebP file is read as it is opened, so its identity is noted then."""

    @functools.wraps(open_image)
    def noting_the_source(image: Any) -> Any:
        image._source_when_opened = identity_of(image.fp)
        return open_image(image)

    return noting_the_source


def key_of_image(name: str, image: Any) -> Any:
    """Returns None for an image that is loaded, or cannot be remembered."""
    attributes = vars(image)
    is_loaded = attributes.get("_im", attributes.get("im")) is not None
    is_pillows = type(image).__module__.startswith("PIL.")
    if is_loaded or not is_pillows or getattr(image, "is_animated", False):
        return None
    identity = attributes.get("_source_when_opened")
    if image.format != "WEBP":
        identity = identity_of(image.fp)
    if identity is None:
        return None
    if image.format == "TIFF" and image.getexif().get(ORIENTATION, 1) != 1:
        return None  # Loading turns such an image, and edits its tags.
    shape = image.mode, image.size, image.tile
    settings = image.decoderconfig, ImageFile.LOAD_TRUNCATED_IMAGES
    return name, identity, (shape, settings, image._exclusive_fp)


def plain_attributes_of(image: Any) -> dict[str, Any]:
    plain = {}
    for name, value in vars(image).items():
        if isinstance(value, int | str | tuple | list | dict | None):
            plain[name] = copy.copy(value)
    return plain


def changes_since(before: dict[str, Any], image: Any) -> dict[str, Any]:
    """Returns what loading has set, such as the text at the end of a PNG."""
    changes = {}
    for name, value in plain_attributes_of(image).items():
        if name not in before or before[name] != value:
            changes[name] = value
    changes["info"] = {}
    for name, value in image.info.items():
        if name not in before["info"] or before["info"][name] is not value:
            changes["info"][name] = value
    return changes


def restore_image(image: Any, payload: Any) -> Any:
    """Leaves the image as loading would have left it."""
    mode, size, pixels, changes = unpack(payload)
    image.im = Image.frombytes(mode, size, pixels).im
    image.tile = []
    image.info.update(changes.pop("info"))
    if image.format == "TIFF":
        image.load_end()  # This reads the other tags while the file is open.
    if image._exclusive_fp and image.fp is not None:
        image.fp.close()
    vars(image).update(changes)
    return Image.Image.load(image)
