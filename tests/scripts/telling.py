"""Lets a script tell its test what happened, past the file guard."""

import os
import sys


def tell(word):
    if path := os.environ.get("SEEN"):
        if sys.platform == "win32":
            os.spawnl(os.P_WAIT, os.environ["COMSPEC"], "cmd", "/c", f'echo {word}>>"{path}"')
            return
        import ctypes

        libc = ctypes.CDLL(None)
        libc.fopen.restype = ctypes.c_void_p
        file = ctypes.c_void_p(libc.fopen(path.encode(), b"a"))
        libc.fputs(f"{word}\n".encode(), file)
        libc.fclose(file)
