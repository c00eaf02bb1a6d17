"""Finds how this environment can hold a worker's libraries to one thread."""

import ctypes
import importlib.util
import sys
from typing import Any, get_args

import numpy as np

from loadertune.model.workload import ThreadControl


def thread_controls() -> tuple[ThreadControl, ...]:
    controls: list[ThreadControl] = ["cv2"] if "cv2" in sys.modules else []
    if importlib.util.find_spec("threadpoolctl"):
        return (*controls, "threadpoolctl")
    linalg: Any = np.linalg
    try:
        library = ctypes.CDLL(linalg._umath_linalg.__file__)
    except (AttributeError, OSError):
        return tuple(controls)
    exported = [name for name in get_args(ThreadControl) if "openblas" in name and hasattr(library, name)]
    return (*controls, *exported[:1])
