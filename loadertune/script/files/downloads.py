"""Tells a download, which is worth keeping for good, from anything that a script has computed.

What a script computes may depend on a pass that we cut short, and would then spoil every real run. A download
cannot be spoiled that way. We count a new file in a cache folder as a download if it has exactly the size
that a server announced, or if it belongs to a library's own store of downloads. Only files that were finished
before training began are considered.
"""

import contextlib
import os
from collections.abc import Collection
from pathlib import Path

from loadertune.script.files.plan import innermost

_UNFINISHED = (".incomplete", ".partial", ".part", ".tmp", ".lock")
_ARCHIVES = (".zip", ".tar", ".tgz", ".gz", ".bz2", ".xz", ".zst", ".7z", ".rar")


def _folder(variable: str, default: str) -> str:
    """Return the real path of the folder that an environment variable names, or else of the default."""
    given = os.environ.get(variable) or default
    return os.path.realpath(os.path.expanduser(given))


def _user_cache_folder() -> str:
    return _folder("XDG_CACHE_HOME", "~/.cache")


def _hugging_face_hub() -> str:
    """Return the folder in which Hugging Face keeps the models and datasets that it downloads."""
    home = _folder("HF_HOME", os.path.join(_user_cache_folder(), "huggingface"))
    return _folder("HF_HUB_CACHE", os.path.join(home, "hub"))


def cache_folders() -> list[str]:
    """Return the folders in which libraries usually keep what they download."""
    torch_home = _folder("TORCH_HOME", os.path.join(_user_cache_folder(), "torch"))
    usual = os.path.realpath(os.path.expanduser("~/.cache"))
    return [_user_cache_folder(), usual, _hugging_face_hub(), os.path.join(torch_home, "hub")]


def worth_keeping(caches: dict[str, str], announced_sizes: Collection[int]) -> list[str]:
    """Return the downloads among a script's cached files, which are safe to keep after the tuning.

    What it computed itself may be incomplete, since we end its loops early. `caches` maps each path to the
    place where its file is stored now. `announced_sizes` are the sizes of the HTTP responses that the script
    got.
    """
    downloads = []
    discarded = []
    for path, place in caches.items():
        with contextlib.suppress(OSError):
            if _is_a_download(path, place, announced_sizes):
                downloads.append(path)
            elif not path.endswith((".pyc", *_UNFINISHED)):
                discarded.append(path)
    return [path for path in downloads if not _may_hide_a_discarded_file(path, discarded)]


def _may_hide_a_discarded_file(download: str, discarded: list[str]) -> bool:
    """Return True if keeping this download could make the script skip remaking a file that we discard.

    A script that finds its download may skip the unpacking too, and would then miss the unpacked files.
    """
    if innermost(download, [_hugging_face_hub()]):
        return False
    if download.endswith(_ARCHIVES):
        return bool(discarded)
    return any(innermost(path, [os.path.dirname(download)]) for path in discarded)


def _is_a_download(path: str, place: str, announced_sizes: Collection[int]) -> bool:
    """Return True if a new file is a finished download in a cache folder. It is now stored at `place`.

    It counts as one if it has exactly the size of some HTTP response, which `announced_sizes` lists, or if it
    is in Hugging Face's store.
    """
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
