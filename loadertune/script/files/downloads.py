"""Tells a download, which is worth keeping for good, from anything that a script has computed.

What a script computes may rest on a pass that we cut short, and would then spoil every real run. A download
cannot. It is a new file in a cache folder that either has the very size which a server announced, or belongs
to a library's own store of downloads. Only files that were finished before training began are asked about.
"""

import os
from collections.abc import Collection
from pathlib import Path

from loadertune.script.files.plan import innermost

_UNFINISHED = (".incomplete", ".partial", ".part", ".tmp", ".lock")


def _folder(variable: str, default: str) -> str:
    return os.path.realpath(os.path.expanduser(os.environ.get(variable) or default))


def _stores() -> list[str]:
    cache = _folder("XDG_CACHE_HOME", "~/.cache")
    hugging_face = _folder("HF_HOME", os.path.join(cache, "huggingface"))
    torch = _folder("TORCH_HOME", os.path.join(cache, "torch"))
    return [_folder("HF_HUB_CACHE", os.path.join(hugging_face, "hub")), os.path.join(torch, "hub")]


def cache_folders() -> list[str]:
    stores = _stores()
    usual = [_folder("XDG_CACHE_HOME", "~/.cache"), os.path.realpath(os.path.expanduser("~/.cache"))]
    return [*usual, *stores]


def is_a_download(path: str, place: str, announced_sizes: Collection[int]) -> bool:
    """`place` is where the file of that path lies now."""
    cache = innermost(path, cache_folders())
    if cache is None or innermost(os.getcwd(), [cache]) or path.endswith(_UNFINISHED):
        return False
    if not os.path.islink(place) and os.path.getsize(place) in announced_sizes:
        return True
    # Hugging Face downloads in native code, and its links and references belong with the files.
    hugging_face = _stores()[0]
    parts = Path(path.removeprefix(hugging_face)).parts
    return cache == hugging_face and len(parts) > 3 and parts[2] in ("blobs", "snapshots", "refs")
