"""Starts Python processes in milliseconds, by forking them from one that has already imported torch.

A case needs several fresh processes, and importing torch in each would take most of its time. The server
imports some modules once, and never does anything else, so each child is as good as a new interpreter that
has imported them. A client sends it a command and three pipes over a socket in a private folder, and gets an
object that can stand in for `subprocess.Popen`.
"""

import contextlib
import importlib
import json
import os
import runpy
import select
import signal
import socket
import subprocess
import sys
import tempfile
import time
import traceback
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import psutil

# A DataLoader imports these only when it first needs them, which would be once in every child.
_LATE_IMPORTS = (
    "torch",
    "numpy.random",
    "multiprocessing.popen_fork",
    "multiprocessing.queues",
    "multiprocessing.sharedctypes",
    "multiprocessing.synchronize",
)


@contextlib.contextmanager
def running(*modules: str) -> Iterator[str]:
    """Starts a server that imports torch and these modules, and yields its address without waiting for it."""
    with tempfile.TemporaryDirectory() as folder, socket.socket(socket.AF_UNIX) as listener:
        address = str(Path(folder, "socket"))
        listener.bind(address)
        listener.listen()
        command = [sys.executable, "-m", __name__, str(listener.fileno()), *modules]
        environment = os.environ | {"PYTHONPATH": str(Path(__file__).parents[1])}
        server = subprocess.Popen(
            command, stdin=subprocess.PIPE, pass_fds=[listener.fileno()], env=environment, cwd=folder
        )
        listener.close()  # If the server dies, clients must get an error, and not wait for ever.
        try:
            yield address
        finally:
            server.kill()
            server.communicate()


class ForkedProcess:
    """Stands in for `subprocess.Popen`, with a child of the fork server at `address`.

    The child runs `python SCRIPT` or `python -c CODE` in a session of its own, with pipes for its three
    standard streams. Other arguments of Popen are ignored.
    """

    def __init__(
        self, address: str, command: Sequence[str], env: dict[str, str] | None = None, **_: Any
    ) -> None:
        input_read, input_write = os.pipe()
        output_read, output_write = os.pipe()
        errors_read, errors_write = os.pipe()
        childs_ends = [input_read, output_write, errors_write]
        request = {"command": list(command), "environment": env or dict(os.environ), "folder": os.getcwd()}
        with socket.socket(socket.AF_UNIX) as connection:
            connection.connect(address)
            socket.send_fds(connection, [b"\n"], childs_ends)
            connection.sendall(json.dumps(request).encode() + b"\n")
            with connection.makefile() as reply:
                self.pid = int(reply.readline())
        for descriptor in childs_ends:
            os.close(descriptor)
        self.stdin = os.fdopen(input_write, "wb")
        self.stdout = os.fdopen(output_read, "rb")
        self.stderr = os.fdopen(errors_read, "rb")
        self.returncode: int | None = None
        self._process = psutil.Process(self.pid)

    def poll(self) -> int | None:
        """Returns None while the process runs, and 1 once it has ended.

        The real exit status is unknown, because the fork server is the parent and discards it.
        """
        if not self._process.is_running():
            self.returncode = 1
        return self.returncode

    def wait(self) -> None:
        while self.poll() is None:
            time.sleep(0.001)

    def kill(self) -> None:
        with contextlib.suppress(psutil.NoSuchProcess):
            self._process.kill()

    def communicate(self, data: bytes = b"") -> tuple[bytes, bytes]:
        """Sends `data` to the child's input, and returns all its output and errors once it closes them.

        The child must read its input before it writes much, or both sides would block.
        """
        with self.stdin:
            self.stdin.write(data)
        received = {self.stdout: b"", self.stderr: b""}
        still_open = list(received)
        while still_open:
            ready, _, _ = select.select(still_open, [], [])
            for pipe in ready:
                chunk = os.read(pipe.fileno(), 1 << 16)
                received[pipe] += chunk
                if not chunk:
                    pipe.close()
                    still_open.remove(pipe)
        return received[self.stdout], received[self.stderr]


def _serve(listener: socket.socket) -> None:
    """Forks a child for each connection, until the process that started the server closes its input."""
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # The system then reaps the children.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    while True:
        ready, _, _ = select.select([listener, sys.stdin], [], [])
        if sys.stdin in ready:
            return
        connection, _ = listener.accept()
        if os.fork() == 0:
            listener.close()
            _run_requested_command(connection)
        connection.close()


def _run_requested_command(connection: socket.socket) -> None:
    """Runs a client's Python command in this newly forked child, and then exits.

    The child first takes on the client's pipes, folder and environment, and sends back its process id.
    """
    try:
        os.setsid()
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        signal.signal(signal.SIGINT, signal.default_int_handler)
        with connection, connection.makefile() as lines:
            _, descriptors, _, _ = socket.recv_fds(connection, bufsize=1, maxfds=3)
            request = json.loads(lines.readline())
            connection.sendall(f"{os.getpid()}\n".encode())
        for standard_stream, descriptor in enumerate(descriptors):
            os.dup2(descriptor, standard_stream)
            os.close(descriptor)
        os.chdir(request["folder"])
        os.environ.clear()
        os.environ.update(request["environment"])

        *options, program = request["command"]
        if "-c" in options:
            exec(program, {"__name__": "__main__"})
        else:
            runpy.run_path(program, run_name="__main__")
        sys.stdout.flush()
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(0)


if __name__ == "__main__":
    for name in (*_LATE_IMPORTS, *sys.argv[2:]):
        importlib.import_module(name)
    _serve(socket.socket(fileno=int(sys.argv[1])))
