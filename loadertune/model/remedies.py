"""Remedies: a few pasteable lines that remove a cost no keyword reaches."""

from dataclasses import dataclass

from loadertune.model.settings import Remedy, Settings
from loadertune.model.workload import SMALL_TENSOR_BYTES, ThreadControl, Workload


@dataclass(frozen=True)
class Code:
    imports: tuple[str, ...] = ()
    top_level: str = ""
    in_worker: tuple[str, ...] = ()  # lines of the worker_init_fn


BY_VALUE = Code(
    imports=(
        "import ctypes",
        "import functools",
        "from multiprocessing.reduction import ForkingPickler",
        "import torch",
        "from torch.multiprocessing.reductions import reduce_storage",
    ),
    top_level=f'''\
def send_small_by_value(storage):
    """Copying a small tensor is cheaper than sharing its memory."""
    size = storage.nbytes()
    if storage.device.type != "cpu" or not 0 < size <= {SMALL_TENSOR_BYTES}:
        return reduce_storage(storage)
    load = functools.partial(type(storage).from_buffer, dtype=torch.uint8)
    return load, (ctypes.string_at(storage.data_ptr(), size),)''',
    in_worker=("ForkingPickler.register(torch.UntypedStorage, send_small_by_value)",),
)

_PRELOAD = Code(
    imports=("import multiprocessing",),
    top_level='# Import torch once, not in every worker.\nmultiprocessing.set_forkserver_preload(["torch"])',
)

PRIVATE_DESCRIPTORS = Code(
    imports=("import contextlib", "import os"),
    in_worker=(
        "# torch_shm_manager would inherit these and delay each exit by 5 s.",
        'for descriptor in map(int, os.listdir("/dev/fd")):',
        "    if descriptor > 2:",
        "        with contextlib.suppress(OSError):",
        "            os.set_inheritable(descriptor, False)",
    ),
)


def _one_thread(control: ThreadControl) -> Code:
    if control == "cv2":
        return Code(("import cv2",), in_worker=("cv2.setNumThreads(0)  # no thread pool in each worker",))
    if control == "threadpoolctl":
        line = "threadpoolctl.threadpool_limits(1)  # no thread pool in each worker"
        return Code(("import threadpoolctl",), in_worker=(line,))
    return Code(
        ("import ctypes", "import numpy"),
        in_worker=(
            "# One BLAS thread in each worker. This name belongs to your NumPy build.",
            "blas = ctypes.CDLL(numpy.linalg._umath_linalg.__file__)",
            f"blas.{control}(1)",
        ),
    )


def code_of(remedy: Remedy, workload: Workload) -> list[Code]:
    if remedy == "one-thread":
        return [_one_thread(control) for control in workload.thread_controls]
    return [{"by-value": BY_VALUE, "preload": _PRELOAD, "private-descriptors": PRIVATE_DESCRIPTORS}[remedy]]


def usable(remedy: Remedy, settings: Settings, workload: Workload, platform: str) -> bool:
    """Whether the remedy is safe and printable beside these settings."""
    context = settings.multiprocessing_context
    if workload.trainer_keywords:
        return False
    if remedy == "preload":
        return context == "forkserver" and platform != "darwin"  # it may trip Objective-C's fork check
    if workload.interactive and context != "fork":
        return False  # these workers cannot import a function from a cell
    if workload.has_worker_init and not workload.worker_init:
        return False  # ours would replace a function that it cannot call
    if remedy == "by-value":
        # A worker killed in mid-send hangs the loader unless SIGCHLD reports it, and early stops
        # leak the pinning thread.
        return context != "forkserver" and platform != "win32" and not settings.pin_memory
    if remedy == "one-thread":
        return bool(workload.thread_controls)
    return context == "spawn" and platform != "win32"
