"""Tells a download, which is worth keeping for good, from anything that a script has computed.

What a script computes may rest on a pass that we cut short, and would then spoil every real run. A download
cannot. It is a new file in a cache folder that either has the very size which a server announced, or belongs
to a library's own store of downloads. Only files that were finished before training began are asked about.
"""

import contextlib
import os
from collections.abc import Collection
from pathlib import Path

from loadertune.script.files.plan import innermost

_UNFINISHED = (".incomplete", ".partial", ".part", ".tmp", ".lock")
_ARCHIVES = (".zip", ".tar", ".tgz", ".gz", ".bz2", ".xz", ".zst", ".7z", ".rar")


def _folder(variable: str, default: str) -> str:
    return os.path.realpath(os.path.expanduser(os.environ.get(variable) or default))


def _cache() -> str:
    return _folder("XDG_CACHE_HOME", "~/.cache")


def _hugging_face_hub() -> str:
    home = _folder("HF_HOME", os.path.join(_cache(), "huggingface"))
    return _folder("HF_HUB_CACHE", os.path.join(home, "hub"))


def cache_folders() -> list[str]:
    torch_home = _folder("TORCH_HOME", os.path.join(_cache(), "torch"))
    usual = os.path.realpath(os.path.expanduser("~/.cache"))
    return [_cache(), usual, _hugging_face_hub(), os.path.join(torch_home, "hub")]


def worth_keeping(caches: dict[str, str], announced_sizes: Collection[int]) -> list[str]:
    """Returns the downloads that may stay. `caches` has each path with where its file lies now."""
    downloads = []
    discarded = []
    for path, place in caches.items():
        with contextlib.suppress(OSError):
            if _is_a_download(path, place, announced_sizes):
                downloads.append(path)
            elif not path.endswith((".pyc", *_UNFINISHED)):
                discarded.append(path)
    return [path for path in downloads if not _may_stand_for(path, discarded)]


def _may_stand_for(download: str, discarded: list[str]) -> bool:
    """A script that finds its download may skip the unpacking too, and then miss what we discarded."""
    if innermost(download, [_hugging_face_hub()]):
        return False
    if download.endswith(_ARCHIVES):
        return bool(discarded)
    return any(innermost(path, [os.path.dirname(download)]) for path in discarded)


def _is_a_download(path: str, place: str, announced_sizes: Collection[int]) -> bool:
    """`place` is where the file of that path lies now."""
    cache = innermost(path, cache_folders())
    if cache is None or innermost(os.getcwd(), [cache]) or path.endswith(_UNFINISHED):
        return False
    if not os.path.islink(place) and os.path.getsize(place) in announced_sizes:
        return True
    # Hugging Face downloads in native code, and its links and references belong with the files.
    if cache != _hugging_face_hub():
        return False
    match Path(path).relative_to(cache).parts:
        case [_repository, "blobs" | "snapshots" | "refs", _, *_]:
            return True
    return False
