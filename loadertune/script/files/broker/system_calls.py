"""Pauses a process's system calls that change files, reads them and answers them, through seccomp."""

import ctypes
import os
import platform
import re
import socket
import struct
import sys
from dataclasses import dataclass
from typing import NamedTuple

from loadertune.script.files.fences import libc

SOCKET_NAME = "broker"
WRITING_FLAGS = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC
CURRENT_FOLDER = -100


class Signature(NamedTuple):
    """Each action has several system calls, whose arguments differ. The names here are those of `Call`."""

    action: str
    arguments: str
    x86_64: int
    aarch64: int | None = None


_SIGNATURES = (
    Signature("open", "path flags mode", 2),
    Signature("open", "folder path flags mode", 257, 56),
    Signature("create", "path mode", 85),
    Signature("make_folder", "path mode", 83),
    Signature("make_folder", "folder path mode", 258, 34),
    Signature("remove", "path", 87),
    Signature("remove", "folder path flags", 263, 35),
    Signature("remove_folder", "path", 84),
    Signature("rename", "path new_path", 82),
    Signature("rename", "folder path new_folder new_path", 264, 38),
    Signature("rename", "folder path new_folder new_path flags", 316, 276),
    Signature("link", "path new_path", 86),
    Signature("link", "folder path new_folder new_path flags", 265, 37),
    Signature("symlink", "path new_path", 88),
    Signature("symlink", "path new_folder new_path", 266, 36),
    Signature("truncate", "path length", 76, 45),
    Signature("set_mode", "path mode", 90),
    Signature("set_mode", "folder path mode", 268, 53),
    Signature("set_mode", "folder path mode", 452, 452),
    Signature("set_mode", "folder mode", 91, 52),
    Signature("set_owner", "path", 92),
    Signature("set_owner", "path", 94),
    Signature("set_owner", "folder path", 260, 54),
    Signature("set_owner", "folder", 93, 55),
    Signature("set_attribute", "path", 188, 5),
    Signature("set_attribute", "path", 189, 6),
    Signature("set_attribute", "folder", 190, 7),
    Signature("set_times", "folder path times flags", 280, 88),
)
# Each processor has its code in a filter, and its number for the `seccomp` call.
_PROCESSORS = {"x86_64": (0xC000003E, 317), "aarch64": (0xC00000B7, 277)}

_LOAD, _IF_EQUAL, _IF_ANY_BIT, _RETURN = 0x20, 0x15, 0x45, 0x06
_NUMBER_AT, _PROCESSOR_AT, _ARGUMENTS_AT = 0, 4, 16
_ALLOW, _NOTIFY = 0x7FFF0000, 0x7FC00000
_SET_FILTER = 1
_KEEP_SPECULATION, _NEW_LISTENER, _IGNORE_SIGNALS = 4, 8, 32

_RECEIVE, _SEND, _ADD_DESCRIPTOR, _SET_FLAGS = 0xC0502100, 0xC0182101, 0x40182103, 0x40082104
_NOTIFICATION = struct.Struct("=QIIiIQ6Q")
_CONTINUE = 1
_WAKE_ON_THE_SAME_CORE = 1
_LONGEST_PATH = 4096
_STREAMS = {"/dev/stdout": "/dev/fd/1", "/dev/stderr": "/dev/fd/2"}


def _signatures_by_number() -> dict[int, Signature]:
    numbered = {getattr(signature, platform.machine(), None): signature for signature in _SIGNATURES}
    return {number: signature for number, signature in numbered.items() if number is not None}


def hand_to_the_broker(folder: str) -> None:
    """Runs in the process that is to be watched. Its broker listens on a socket in the folder."""
    if sys.platform != "linux":
        raise NotImplementedError
    with socket.socket(socket.AF_UNIX) as connection:
        # The folder's own path may be too long for a socket.
        connection.connect(f"/proc/self/fd/{os.open(folder, os.O_PATH)}/{SOCKET_NAME}")
        listener = _install_the_filter()
        socket.send_fds(connection, [b"."], [listener])
    os.close(listener)


def _install_the_filter() -> int:
    if platform.machine() not in _PROCESSORS or sys.maxsize < 1 << 32:
        raise OSError(0, "this processor's system calls are not known")
    processor, seccomp = _PROCESSORS[platform.machine()]
    instructions = _filter_for(processor)
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *step) for step in instructions))
    program = struct.pack("HP", len(instructions), ctypes.addressof(code))
    libc.forgo_privileges()
    flags = _NEW_LISTENER | _KEEP_SPECULATION
    try:
        return libc.call("syscall", seccomp, _SET_FILTER, flags | _IGNORE_SIGNALS, program)
    except OSError:  # That flag came with Linux 5.19.
        return libc.call("syscall", seccomp, _SET_FILTER, flags, program)


def _filter_for(processor: int) -> list[tuple[int, int, int, int]]:
    """An instruction is an operation, how many to skip if it holds and if it does not, and its operand."""
    allow = (_RETURN, 0, 0, _ALLOW)
    notify = (_RETURN, 0, 0, _NOTIFY)
    instructions = [(_LOAD, 0, 0, _PROCESSOR_AT), (_IF_EQUAL, 1, 0, processor), allow]
    instructions.append((_LOAD, 0, 0, _NUMBER_AT))
    for number, signature in _signatures_by_number().items():
        body = [notify]
        if signature.action == "open":  # A dataset's reads must not wait for the broker.
            flags_at = _ARGUMENTS_AT + 8 * signature.arguments.split().index("flags")
            body = [(_LOAD, 0, 0, flags_at), (_IF_ANY_BIT, 0, 1, WRITING_FLAGS), notify, allow]
        instructions += [(_IF_EQUAL, 0, len(body), number), *body]
    return [*instructions, allow]


@dataclass
class Call:
    """A paused system call. Its paths and its times are addresses in the caller's memory."""

    identity: int
    thread: int
    action: str
    path: int = 0  # Without one, the call is about the open file that `folder` names.
    folder: int = CURRENT_FOLDER
    new_path: int = 0
    new_folder: int = CURRENT_FOLDER
    flags: int = 0
    mode: int = 0
    length: int = 0
    times: int = 0

    def read(self, address: int, size: int) -> bytes:
        if sys.platform != "linux":
            raise NotImplementedError
        memory = os.open(f"/proc/{self.thread}/mem", os.O_RDONLY)
        try:
            return os.pread(memory, size, address)
        finally:
            os.close(memory)

    def umask(self) -> int:
        return umask_of(self.thread)

    def text_at(self, address: int) -> str:
        text, _, _ = self.read(address, _LONGEST_PATH).partition(b"\0")
        return os.fsdecode(text)

    def absolute_path(self, folder: int, address: int) -> str:
        name = self.text_at(address) if address else ""
        name = _STREAMS.get(name, name)
        open_file = re.fullmatch(r"/(?:proc/self|dev)/fd/(\d+)", name)
        if open_file:  # This names a file that the caller has open, as in `> /dev/stderr`.
            folder, name = int(open_file[1]), ""
        if name.startswith("/"):
            return name
        descriptor = ctypes.c_int(folder).value
        link = "cwd" if descriptor == CURRENT_FOLDER else f"fd/{descriptor}"
        start = os.readlink(f"/proc/{self.thread}/{link}")
        if not start.startswith("/") or not os.path.exists(start):
            raise FileNotFoundError(start)  # It is a pipe, or has been deleted.
        if not name and descriptor == CURRENT_FOLDER:
            raise FileNotFoundError(name)
        return os.path.join(start, name) if name else start


def umask_of(thread: int) -> int:
    with open(f"/proc/{thread}/status", "rb") as status:
        line = next(line for line in status if line.startswith(b"Umask:"))
    return int(line.split()[1], 8)


class PausedCalls:
    """The broker's end of one filter."""

    def __init__(self, descriptor: int) -> None:
        self.descriptor = descriptor
        self._signatures = _signatures_by_number()
        try:
            libc.call("ioctl", descriptor, _SET_FLAGS, _WAKE_ON_THE_SAME_CORE)
        except OSError:  # Before Linux 6.6, an answer just takes a little longer.
            return

    def receive(self) -> Call:
        buffer = ctypes.create_string_buffer(_NOTIFICATION.size)
        libc.call("ioctl", self.descriptor, _RECEIVE, buffer)
        identity, thread, _, number, _, _, *values = _NOTIFICATION.unpack(buffer.raw)
        signature = self._signatures[number]
        arguments = dict(zip(signature.arguments.split(), values, strict=False))
        return Call(identity, thread, signature.action, **arguments)

    def pass_to_the_fence(self, call: Call) -> None:
        self._send(call, 0, 0, _CONTINUE)

    def succeed(self, call: Call) -> None:
        self._send(call, 0, 0, 0)

    def fail(self, call: Call, error_number: int) -> None:
        self._send(call, 0, -error_number, 0)

    def give_descriptor(self, call: Call, descriptor: int) -> None:
        if sys.platform != "linux":
            raise NotImplementedError
        request = struct.pack("=QIIII", call.identity, 0, descriptor, 0, call.flags & os.O_CLOEXEC)
        theirs = libc.call("ioctl", self.descriptor, _ADD_DESCRIPTOR, request)
        self._send(call, theirs, 0, 0)

    def _send(self, call: Call, value: int, error: int, flags: int) -> None:
        libc.call("ioctl", self.descriptor, _SEND, struct.pack("=QqiI", call.identity, value, error, flags))
