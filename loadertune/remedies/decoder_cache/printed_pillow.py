import contextlib
import copy
import functools
import pickle
from collections.abc import Iterator
from typing import Any

import numpy as np
from PIL import Image, ImageFile

from loadertune.remedies.caching.printed_changes import warn_library_changed
from loadertune.remedies.caching.printed_store import Store
from loadertune.remedies.caching.printed_values import pack, unpack
from loadertune.remedies.decoder_cache.printed import identity_of

ORIENTATION = 274  # This is the number of that EXIF tag.


def remember_pixels(store: Store, name: str, load: Any) -> Any:
    """Adds the cache to `load`, in which Pillow decodes an opened image.

    `Image.open` still reads the header, so the image's class, its EXIF data
    and `draft` work as usual.
    """

    @functools.wraps(load)
    def remembered(image: Any, *arguments: Any, **keywords: Any) -> Any:
        """Fills the image from the cache, or else decodes and caches it."""
        key = None
        if not arguments and not keywords:
            with undone_if_pillow_has_changed(image):
                key = key_of_image(name, image)
        if key is None:
            return load(image, *arguments, **keywords)
        payload = store.get(key)
        if payload is not None:
            with undone_if_pillow_has_changed(image):
                return restore_image(image, payload)
            return load(image)

        before = plain_attributes_of(image)
        file = image.fp
        pixel_access = load(image)
        with undone_if_pillow_has_changed(image):
            if image.im.mode == image.mode and store.accepts(key):
                pixels = pickle.PickleBuffer(image.tobytes())
                changes = changes_since(before, image)
                closes_file = getattr(file, "closed", False)
                content = image.mode, image.size, pixels, changes, closes_file
                store.put(key, pack(content))
        return pixel_access

    return remembered


@contextlib.contextmanager
def undone_if_pillow_has_changed(image: Any) -> Iterator[None]:
    """Turns an error in the block into a warning, and restores the image.

    Such an error means that this Pillow differs from the ones that we know.
    """
    attributes = dict(vars(image))
    try:
        yield
    except Exception:
        vars(image).clear()
        vars(image).update(attributes)
        warn_library_changed("Pillow's ImageFile")


def remember_source(store: Store, name: str, open_image: Any) -> Any:
    """Makes opening a WebP image record which file the image came from.

    Pillow reads a WebP file as it opens it, so `load` would be too late.
    """

    @functools.wraps(open_image)
    def noting_the_source(image: Any, *arguments: Any, **keywords: Any) -> Any:
        with undone_if_pillow_has_changed(image):
            image._source_when_opened = identity_of(image.fp)
        return open_image(image, *arguments, **keywords)

    return noting_the_source


def is_loaded(image: Any) -> bool:
    """Returns True if Pillow has decoded the image already, or closed it."""
    try:
        return image.im is not None
    except AssertionError:  # Pillow 11 raises this for an unloaded image.
        return False
    except ValueError:  # The image has been closed.
        return True


def key_of_image(name: str, image: Any) -> Any:
    """Returns the image's cache key, or None if it should not be cached."""
    is_pillows = type(image).__module__.startswith("PIL.")
    if not is_pillows or is_loaded(image):
        return None
    if getattr(image, "is_animated", False):
        return None
    identity = vars(image).get("_source_when_opened")
    if image.format != "WEBP":
        identity = identity_of(image.fp)
    if identity is None or image.fp is None:
        return None
    if image.format == "TIFF" and image.getexif().get(ORIENTATION, 1) != 1:
        return None  # Loading rotates such an image, and edits its tags.
    shape = image.mode, image.size, image.tile
    settings = image.decoderconfig, ImageFile.LOAD_TRUNCATED_IMAGES
    # These decide whether loading closes the file, among other things.
    flags = [flag for flag, value in vars(image).items() if value is True]
    has_a_name = bool(image.filename)
    return name, identity, (shape, settings, sorted(flags), has_a_name)


def plain_attributes_of(image: Any) -> dict[str, Any]:
    """Returns copies of the image's numbers, strings and containers."""
    plain = {}
    for name, value in vars(image).items():
        if isinstance(value, int | str | tuple | list | dict | None):
            plain[name] = copy.copy(value)
    return plain


def changes_since(before: dict[str, Any], image: Any) -> dict[str, Any]:
    """Returns the attributes that loading set, such as a PNG's text."""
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
    """Fills the image from a cache entry, just as `load` would have."""
    mode, size, pixels, changes, closes_file = unpack(payload)
    file = image.fp
    values: Any = np.frombuffer(pixels, np.uint8)  # Pillow 9 takes no view.
    image.im = Image.frombytes(mode, size, values).im
    image.tile = []
    image.info.update(changes.pop("info"))
    if image.format == "TIFF":
        image.load_end()  # This reads the other tags while the file is open.
    vars(image).update(changes)
    pixel_access = Image.Image.load(image)
    if closes_file:
        file.close()
    return pixel_access
