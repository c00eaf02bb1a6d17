import functools
import hashlib
import io
import os
from typing import Any

import numpy as np
import torch

from loadertune.remedies.caching.printed_sharing import WrapperWithAStore
from loadertune.remedies.caching.printed_store import Store
from loadertune.remedies.caching.printed_versions import settled_version_of
from loadertune.remedies.printed_patches import Patched


def identity_of(source: Any) -> Any:
    """Returns a cache key for a decoder's input, or None if there is none.

    A file is known by its metadata, and bytes in memory by their hash.
    """
    kind = type(source)
    if kind is io.BufferedReader and type(source.raw) is io.FileIO:
        return identity_of_file(source.fileno())
    if isinstance(source, str | os.PathLike):
        return identity_of_file(source)
    if kind is io.BytesIO:
        return hashlib.sha256(source.getvalue()).digest()
    if kind is torch.Tensor and source.is_cpu and source.dtype == torch.uint8:
        return identity_of(source.numpy())
    if kind is np.ndarray and source.flags.c_contiguous:
        digest = hashlib.sha256(source).digest()
        return digest, source.dtype.str, source.shape
    return None


def identity_of_file(file: Any) -> Any:
    """Returns a file's times, inode and size, or None if they mean little."""
    version = settled_version_of(file, waits=False)
    if not isinstance(version, tuple):
        return None
    *_, inode, size = version
    if inode == 0 or size == 0:
        return None  # Some file systems make their files up as they are read.
    return version


class CachedDecoders(WrapperWithAStore, Patched):
    """Caches what decoders return, so that each file is decoded only once.

    A result is kept under its file and the decoder's arguments. The dataset's
    own code, with any random augmentation, still runs for every sample.
    """

    def __init__(self, dataset: Any, store: Store, decoders: Any) -> None:
        replacers: dict[str, Any] = {}
        for name, remember in decoders.items():
            replacers[name] = functools.partial(remember, store)
        Patched.__init__(self, dataset, replacers)
