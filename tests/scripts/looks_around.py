"""Sends a test a report of its surroundings, and then trains.

The report must be the same under `loadertune run` as under plain Python.
"""

# ruff: noqa: E402
import sys

BEFORE_ANY_IMPORT = sorted({"torch", "numpy", "sqlite3", "safetensors"} & set(sys.modules))
OWN_VARIABLES = {name: repr(type(value)) for name, value in globals().items() if name.startswith("__")}

import json
import logging
import multiprocessing
import os
import signal
import socket
import subprocess
import tempfile
import warnings

seen = {"imported before the script": BEFORE_ANY_IMPORT, "variables of __main__": OWN_VARIABLES}


def note(name, function):
    """Adds the function's result to the report under this name, or the error if it raises one."""
    try:
        seen[name] = function()
    except Exception as error:
        seen[name] = repr(error)


def temporary_files():
    """Uses each kind of temporary file and folder, and returns what it saw of them."""
    with tempfile.NamedTemporaryFile("w+") as named, tempfile.TemporaryFile("w+") as unnamed:
        written = [named.write("abc"), unnamed.write("de")]
    with tempfile.TemporaryDirectory() as folder:
        descriptor, path = tempfile.mkstemp(dir=folder)
        os.close(descriptor)
        os.replace(path, os.path.join(folder, "moved"))
        return tempfile.gettempdir(), written, os.listdir(folder)


def printed_by(*command):
    """Runs a command, and returns what it printed."""
    return subprocess.run(command, stdout=subprocess.PIPE, text=True).stdout


def handlers():
    """Returns a description of this process's handler for each of three signals."""
    return {name: str(signal.getsignal(getattr(signal, name))) for name in ("SIGINT", "SIGTERM", "SIGPIPE")}


def status_of_a_fork():
    """Forks a child that calls `sys.exit(7)`, and returns the exit status that the parent sees."""
    pid = os.fork()
    if pid == 0:
        sys.exit(7)
    _, status = os.waitpid(pid, 0)
    return os.waitstatus_to_exitcode(status)


def whose(name):
    """Imports the named module, and returns "the project" if it is the project's own, or else "a library"."""
    return getattr(__import__(name), "OWNER", "a library")


if __name__ == "__main__":
    note("sys.path", lambda: list(sys.path))
    note("sys.argv", lambda: sys.argv)
    note("sys.orig_argv", lambda: sys.orig_argv)
    note("sys.flags", lambda: str(sys.flags))
    note("__file__", lambda: __file__)
    note("__spec__ and __package__", lambda: [__spec__ and __spec__.name, __package__])
    note("__main__", lambda: vars(sys.modules["__main__"]) is globals())
    note("__mp_main__", lambda: sys.modules["__mp_main__"] is sys.modules["__main__"])
    note("text", lambda: "é")
    note("environment", lambda: dict(os.environ))
    note("folder", os.getcwd)
    note("signal handlers", handlers)
    note("logging", lambda: [len(logging.root.handlers), logging.root.level])
    note("warnings", lambda: str(warnings.filters))
    note("start method", lambda: multiprocessing.get_start_method(allow_none=True))
    note("temporary files", temporary_files)
    note("a child's path", lambda: printed_by(sys.executable, "-c", "import sys; print(sys.path)"))
    note("a fork's exit", status_of_a_fork)
    note("terminals", lambda: [stream.isatty() for stream in (sys.stdin, sys.stdout, sys.stderr)])
    note("terminal sizes", lambda: [tuple(os.get_terminal_size(descriptor)) for descriptor in (0, 1, 2)])
    note("stty", lambda: printed_by("stty", "size"))
    note("streams", lambda: [sys.stdin.name, sys.stdin.fileno(), sys.stdout.encoding, sys.stdout.errors])
    note("line buffering", lambda: sys.stdout.line_buffering)
    note("input", lambda: [input("Go on? "), sys.stdin.readline()])
    note("modules before torch", lambda: [whose("psutil"), whose("statistics"), whose("utils")])
    os.environ["OMP_NUM_THREADS"] = "1"
    multiprocessing.set_start_method("fork")
    os.chdir(os.pardir)
    sys.stdout = None

import torch

if __name__ == "__main__":
    note("threads", torch.get_num_threads)
    note("torch's loader", lambda: [type(torch.__loader__).__name__, type(torch.__spec__.loader).__name__])
    note("modules after torch", lambda: [whose(name) for name in ("psutil", "cloudpickle", "rich", "optuna")])
    note("temporary files after torch", temporary_files)
    with socket.create_connection(("127.0.0.1", int(os.environ["TEST_PORT"]))) as test:
        test.sendall(json.dumps(seen).encode())

    warnings.simplefilter("error")
    weight = torch.ones(1, requires_grad=True)
    for _ in range(2):
        for batch in torch.utils.data.DataLoader(range(64), 4):
            (weight * batch).sum().backward()
