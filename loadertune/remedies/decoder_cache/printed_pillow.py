import contextlib
import copy
import functools
import pickle
from collections.abc import Iterator
from typing import Any

import numpy as np
from PIL import Image, ImageFile

from loadertune.remedies.caching.printed_changes import warn_of_a_change_to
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
    def remembered(image: Any, *arguments: Any, **keywords: Any) -> Any:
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
        access = load(image)
        with undone_if_pillow_has_changed(image):
            if image.im.mode == image.mode and store.accepts(key):
                pixels = pickle.PickleBuffer(image.tobytes())
                changes = changes_since(before, image)
                closes = getattr(file, "closed", False)
                content = image.mode, image.size, pixels, changes, closes
                store.put(key, pack(content))
        return access

    return remembered


@contextlib.contextmanager
def undone_if_pillow_has_changed(image: Any) -> Iterator[None]:
    """Turns an error into a warning, and leaves the image as it was."""
    attributes = dict(vars(image))
    try:
        yield
    except Exception:
        vars(image).clear()
        vars(image).update(attributes)
        warn_of_a_change_to("Pillow's ImageFile")


def remember_source(store: Store, name: str, open_image: Any) -> Any:
    """A WebP file is read as it is opened, so its identity is noted then."""

    @functools.wraps(open_image)
    def noting_the_source(image: Any, *arguments: Any, **keywords: Any) -> Any:
        with undone_if_pillow_has_changed(image):
            image._source_when_opened = identity_of(image.fp)
        return open_image(image, *arguments, **keywords)

    return noting_the_source


def is_loaded(image: Any) -> bool:
    try:
        return image.im is not None
    except AssertionError:  # This is how Pillow 11 says that it is not.
        return False
    except ValueError:  # The image has been closed.
        return True


def key_of_image(name: str, image: Any) -> Any:
    """Returns None for an image that is loaded, or cannot be remembered."""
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
        return None  # Loading turns such an image, and edits its tags.
    shape = image.mode, image.size, image.tile
    settings = image.decoderconfig, ImageFile.LOAD_TRUNCATED_IMAGES
    # These decide whether loading closes the file, among other things.
    flags = [flag for flag, value in vars(image).items() if value is True]
    has_a_name = bool(image.filename)
    return name, identity, (shape, settings, sorted(flags), has_a_name)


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
    mode, size, pixels, changes, closes = unpack(payload)
    file = image.fp
    values: Any = np.frombuffer(pixels, np.uint8)  # Pillow 9 takes no view.
    image.im = Image.frombytes(mode, size, values).im
    image.tile = []
    image.info.update(changes.pop("info"))
    if image.format == "TIFF":
        image.load_end()  # This reads the other tags while the file is open.
    vars(image).update(changes)
    access = Image.Image.load(image)
    if closes:
        file.close()
    return access
