"""Imitates a Mac's limits on Linux, for a process and for all that it starts.

To switch it on, put this folder on PYTHONPATH. `on_a_mac()` in tests/support/mac.py returns that variable.
Python imports only the first sitecustomize on its path, so this one ends by running the next. Put it first
to combine it with another imitation, as `on_a_mac(with_mps=True)` does.

| on a Mac                                                       | source                             |
| -------------------------------------------------------------- | ---------------------------------- |
| the soft limit is 256 descriptors, and the hard limit is high  | xnu, bsd/sys/param.h               |
| each semaphore is a descriptor, and its value cannot be read   | xnu, bsd/kern/posix_sem.c          |
| workers are spawned by default                                 | CPython, multiprocessing/context.py |
| tensors are shared by file_system                              | torch/multiprocessing/__init__.py  |
| there is no /proc, /sys or /dev/shm, and `os` lacks some names | CPython's documentation of `os`    |
| psutil tells less, and sometimes raises a built-in error       | psutil/_psosx.py                   |

`sys.platform` is "darwin" for loadertune, for the user's code, and for the modules that choose the start
method and the sharing strategy. Other libraries must still work on Linux, so they see the truth. torch's real
libshm then runs, and so the parent really loses a descriptor for each worker that it spawns.

It imitates neither MPS nor sandbox-exec, so `run` needs --no-isolation.
"""

import collections
import errno
import importlib.machinery
import importlib.util
import itertools
import os
import resource
import struct
import sys
import types
import weakref

SOFT_LIMIT = 256
AVAILABLE_SHARE = 0.3  # A Mac fills its memory, and psutil counts only the free and the inactive pages.

_LIMIT_WAS_SET = "MAC_LIMITS_ARE_SET"
_STANDARD_LIBRARY = (os.path.dirname(os.__file__), "<frozen")
_LIBRARIES_ON_A_MAC = {"multiprocessing.context", "multiprocessing.reduction", "torch.multiprocessing"}
_LINUX_FOLDERS = ("/proc/", "/sys/", "/dev/shm/")
_LINUX_NAMES = (
    "sched_getaffinity sched_setaffinity memfd_create posix_fadvise posix_fallocate pipe2 pidfd_open eventfd"
    " fdatasync getxattr listxattr unshare setns O_PATH O_TMPFILE O_DIRECT O_NOATIME"
)


def _is_installed(frame):
    """Returns True if the frame runs the code of an installed package."""
    return "site-packages" in frame.f_code.co_filename


def _is_standard(frame):
    """Returns True if the frame runs code of the standard library."""
    return frame.f_code.co_filename.startswith(_STANDARD_LIBRARY) and not _is_installed(frame)


class _System(types.ModuleType):
    """A class for the `sys` module, whose `platform` depends on who asks."""

    @property
    def platform(self):
        """Returns "darwin", except to the libraries that must know that they really run on Linux."""
        caller = sys._getframe(1)
        is_a_library = _is_installed(caller) or _is_standard(caller)
        if is_a_library and caller.f_globals.get("__name__") not in _LIBRARIES_ON_A_MAC:
            return "linux"
        return "darwin"


def _runs_for_psutil(frame):
    """Returns True if psutil's code is in this frame or in any of its callers.

    psutil needs the real /proc, also where it reaches that through loadertune's guard on `open`.
    """
    while frame:
        if frame.f_globals.get("__name__", "").startswith("psutil"):
            return True
        frame = frame.f_back
    return False


def _hide_linux_folders(event, arguments):
    """An audit hook that makes /proc, /sys and /dev/shm seem missing, except to installed packages."""
    if event not in ("open", "os.listdir", "os.scandir") or not isinstance(arguments[0], str | os.PathLike):
        return
    path = os.fsdecode(arguments[0])
    if not f"{path}/".startswith(_LINUX_FOLDERS):
        return
    caller = sys._getframe(1)
    if _runs_for_psutil(caller):
        return
    # The standard library opens files for others, so its nearest outside caller decides.
    while caller and _is_standard(caller):
        caller = caller.f_back
    if caller and not _is_installed(caller):
        raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), path)


def _lower_the_limit():
    """Lowers the soft limit on open files to a Mac's default.

    Only the first process does this, because a child must inherit a limit that its parent has raised.
    """
    if _LIMIT_WAS_SET not in os.environ:
        os.environ[_LIMIT_WAS_SET] = "1"
        _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (SOFT_LIMIT, hard))


def _patch_semaphores(synchronize):
    """Makes each multiprocessing semaphore hold a file descriptor and hide its value, as on a Mac."""

    def with_a_descriptor(method):
        """Wraps a method that opens a semaphore, so that a descriptor stays open for its lifetime."""

        def open_semaphore(semaphore, *arguments, **keywords):
            descriptor = os.open(os.devnull, os.O_RDONLY)
            finalizer = weakref.finalize(semaphore, os.close, descriptor)
            finalizer.atexit = False
            method(semaphore, *arguments, **keywords)

        return open_semaphore

    synchronize.SemLock.__init__ = with_a_descriptor(synchronize.SemLock.__init__)
    synchronize.SemLock.__setstate__ = with_a_descriptor(synchronize.SemLock.__setstate__)
    synchronize.Semaphore.get_value = _not_implemented


def _patch_queues(queues):
    """Makes `Queue.qsize` raise NotImplementedError, as it does on a Mac."""
    queues.Queue.qsize = _not_implemented


def _not_implemented(_):
    raise NotImplementedError


def _failing_at_times(function, error_class, message):
    """Returns a wrapper of the function that raises this error on its first call, and then every third."""
    calls = itertools.count()

    def call(*arguments):
        if next(calls) % 3 == 0:
            raise error_class(message)
        return function(*arguments)

    return call


def _patch_psutil(psutil):
    """Makes psutil behave as on a Mac, where it has fewer methods and fields, and sometimes fails."""
    process_class = psutil.Process
    linux_memory = psutil.virtual_memory
    linux_full_info = process_class.memory_full_info
    linux_open_files = process_class.open_files
    system_memory = collections.namedtuple("svmem", "total available")
    full_info = collections.namedtuple("pfullmem", "rss vms uss")
    open_file = collections.namedtuple("popenfile", "path fd")

    def virtual_memory():
        real = linux_memory()
        return system_memory(real.total, int(real.available * AVAILABLE_SHARE))

    def memory_full_info(process):
        if process.pid != os.getpid():
            raise psutil.AccessDenied(process.pid)  # Only root may call task_for_pid.
        real = linux_full_info(process)
        return full_info(real.rss, real.vms, real.uss)

    def open_files(process):
        return [open_file(file.path, file.fd) for file in linux_open_files(process)]

    for name in ("cpu_affinity", "cpu_num", "io_counters", "ionice", "memory_maps", "rlimit"):
        delattr(process_class, name)
    process_class.memory_full_info = memory_full_info
    process_class.open_files = open_files
    process_class.cmdline = _failing_at_times(process_class.cmdline, SystemError, "no exception was set")
    psutil.virtual_memory = _failing_at_times(virtual_memory, RuntimeError, "host_statistics64 failed")


def _patch_ctypes(ctypes):
    """Makes ctypes able to load macOS's libSystem, with an imitation of its `proc_pid_rusage`.

    That function reports a process's private memory as its physical footprint.
    """
    load = ctypes.CDLL.__init__

    def proc_pid_rusage(pid, version, usage):
        psutil = sys.modules["psutil"]
        try:
            memory = psutil.Process(pid).memory_info()
        except psutil.Error:
            return -1
        # The struct has a UUID, six counters, the resident size, the footprint, and two times.
        footprint = memory.rss - memory.shared
        record = struct.pack("16s10Q", b"", 0, 0, 0, 0, 0, 0, memory.rss, footprint, 0, 0)
        ctypes.memmove(usage, record, len(record))
        return 0

    def load_library(library, name, *arguments, **keywords):
        if name == "/usr/lib/libSystem.B.dylib":
            library.proc_pid_rusage = proc_pid_rusage
            name = None
        load(library, name, *arguments, **keywords)

    ctypes.CDLL.__init__ = load_library


_PATCHES = {
    "ctypes": _patch_ctypes,
    "multiprocessing.queues": _patch_queues,
    "multiprocessing.synchronize": _patch_semaphores,
    "psutil": _patch_psutil,
}


class _PatchingLoader(importlib.machinery.SourceFileLoader):
    """Imports a module from its source file, and then applies that module's patch."""

    def exec_module(self, module):
        super().exec_module(module)
        _PATCHES[self.name](module)


class _PatchingFinder:
    """An import hook that patches a module when it is imported, so that nothing is imported early."""

    @staticmethod
    def find_spec(name, path=None, target=None):
        if name not in _PATCHES:
            return None
        spec = importlib.machinery.PathFinder.find_spec(name, path)
        if spec:
            spec.loader = _PatchingLoader(name, spec.origin)
        return spec


def _run_the_next_sitecustomize():
    """Runs the next sitecustomize.py on the path, if there is one. Python itself runs only the first."""
    folders = [os.path.abspath(folder) for folder in sys.path]
    own_place = folders.index(os.path.dirname(os.path.abspath(__file__)))
    spec = importlib.machinery.PathFinder.find_spec("sitecustomize", folders[own_place + 1 :])
    if spec:
        spec.loader.exec_module(importlib.util.module_from_spec(spec))


def _switch_on():
    """Makes this process look like one on a Mac, and patches the libraries that are already imported."""
    _lower_the_limit()
    for name in _LINUX_NAMES.split():
        vars(os).pop(name, None)
    sys.__class__ = _System
    sys.addaudithook(_hide_linux_folders)
    sys.meta_path.insert(0, _PatchingFinder)
    for name, patch in _PATCHES.items():
        if name in sys.modules:
            patch(sys.modules[name])


_switch_on()
_run_the_next_sitecustomize()
