"""Lets a script tell its test what happened, past the file guard."""

import os
import sys


def tell(word):
    """Appends a word to the file that $SEEN names, if it is set.

    It writes through C or a shell, because loadertune's guard would divert a write through Python's `open`.
    """
    path = os.environ.get("SEEN")
    if not path:
        return
    if sys.platform == "win32":
        os.spawnl(os.P_WAIT, os.environ["COMSPEC"], "cmd", "/c", f'echo {word}>>"{path}"')
        return
    import ctypes

    libc = ctypes.CDLL(None)
    libc.fopen.restype = ctypes.c_void_p
    file = ctypes.c_void_p(libc.fopen(path.encode(), b"a"))
    libc.fputs(f"{word}\n".encode(), file)
    libc.fclose(file)
