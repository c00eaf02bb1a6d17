"""Uses Linux's seccomp to pause a process's system calls that change files, and to read and answer them.

The process installs a filter that names those calls, and sends the filter's descriptor to the broker. Linux
then blocks each such call until the broker has answered it through that descriptor.
"""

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
CURRENT_FOLDER = -100  # This is Linux's AT_FDCWD.


class Signature(NamedTuple):
    """One system call: the broker's action for it, its arguments in order, and its number on each processor.

    The names in `arguments` are fields of `Call`.
    """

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

# A filter is a BPF program, and these are the operations that ours uses.
_LOAD = 0x20
_IF_EQUAL = 0x15
_IF_ANY_BIT = 0x45
_RETURN = 0x06
# These are offsets in the structure `seccomp_data`, which describes a call to the filter.
_NUMBER_AT = 0
_PROCESSOR_AT = 4
_ARGUMENTS_AT = 16
_BYTES_IN_AN_ARGUMENT = 8
# The filter returns one of these, to let a call run or to pause it for the broker.
_ALLOW = 0x7FFF0000
_NOTIFY = 0x7FC00000

# These are the operation and the flags with which the `seccomp` call installs a filter.
_SET_FILTER = 1
_KEEP_SPECULATION = 4
_NEW_LISTENER = 8
_IGNORE_SIGNALS = 32

# These are the `ioctl` requests on a filter's descriptor, which Linux names SECCOMP_IOCTL_NOTIF_*.
_RECEIVE = 0xC0502100
_SEND = 0xC0182101
_ADD_DESCRIPTOR = 0x40182103
_SET_FLAGS = 0x40082104
_NOTIFICATION = struct.Struct("=QIIiIQ6Q")  # This is the structure `seccomp_notif`.
_CONTINUE = 1  # With this flag in an answer, Linux runs the call itself.
_WAKE_ON_THE_SAME_CORE = 1

_LONGEST_PATH = 4096
_STREAMS = {"/dev/stdout": "/dev/fd/1", "/dev/stderr": "/dev/fd/2"}


def _signatures_by_number() -> dict[int, Signature]:
    """Return the system calls that exist on this processor, by their numbers on it."""
    by_number = {}
    for signature in _SIGNATURES:
        number = getattr(signature, platform.machine(), None)
        if number is not None:
            by_number[number] = signature
    return by_number


def hand_to_the_broker(folder: str) -> None:
    """Make this process's file-changing system calls wait for loadertune to handle them, from now on.

    This installs a seccomp filter. Its descriptor is sent through a socket in `folder` to the broker, a
    thread of loadertune's main process that makes new files on this process's behalf.
    """
    if sys.platform != "linux":
        raise NotImplementedError
    with socket.socket(socket.AF_UNIX) as connection:
        # The folder's own path may be too long for a socket.
        folder_descriptor = os.open(folder, os.O_PATH)
        connection.connect(f"/proc/self/fd/{folder_descriptor}/{SOCKET_NAME}")
        listener = _install_the_filter()
        socket.send_fds(connection, [b"."], [listener])
    os.close(listener)


def _install_the_filter() -> int:
    """Install the seccomp filter in this process, and return the descriptor that reports paused calls."""
    is_32_bit = sys.maxsize < 1 << 32
    if platform.machine() not in _PROCESSORS or is_32_bit:
        raise OSError(0, "this processor's system calls are not known")
    processor, seccomp = _PROCESSORS[platform.machine()]
    instructions = _filter_for(processor)
    packed = [struct.pack("HBBI", *instruction) for instruction in instructions]
    code = ctypes.create_string_buffer(b"".join(packed))
    program = struct.pack("HP", len(instructions), ctypes.addressof(code))
    libc.forgo_privileges()
    flags = _NEW_LISTENER | _KEEP_SPECULATION
    try:
        return libc.call("syscall", seccomp, _SET_FILTER, flags | _IGNORE_SIGNALS, program)
    except OSError:  # That flag came with Linux 5.19.
        return libc.call("syscall", seccomp, _SET_FILTER, flags, program)


def _filter_for(processor: int) -> list[tuple[int, int, int, int]]:
    """Return the BPF program that pauses every system call which may change a file, and allows the rest.

    Each instruction has an operation, how many instructions to skip if its test holds, how many to skip if it
    does not, and an operand.
    """
    allow = (_RETURN, 0, 0, _ALLOW)
    notify = (_RETURN, 0, 0, _NOTIFY)
    # A call that is made for another processor has other numbers, and is left to the fence.
    instructions = [(_LOAD, 0, 0, _PROCESSOR_AT), (_IF_EQUAL, 1, 0, processor), allow]
    instructions.append((_LOAD, 0, 0, _NUMBER_AT))
    for number, signature in _signatures_by_number().items():
        body = [notify]
        if signature.action == "open":  # A dataset's reads must not wait for the broker.
            flags_position = signature.arguments.split().index("flags")
            flags_at = _ARGUMENTS_AT + _BYTES_IN_AN_ARGUMENT * flags_position
            body = [(_LOAD, 0, 0, flags_at), (_IF_ANY_BIT, 0, 1, WRITING_FLAGS), notify, allow]
        instructions += [(_IF_EQUAL, 0, len(body), number), *body]
    return [*instructions, allow]


@dataclass
class Call:
    """A paused system call. Its paths and its times are addresses in the caller's memory."""

    identity: int
    thread: int
    action: str
    path: int = 0  # Without a path, the call is about the open file whose descriptor is `folder`.
    folder: int = CURRENT_FOLDER
    new_path: int = 0
    new_folder: int = CURRENT_FOLDER
    flags: int = 0
    mode: int = 0
    length: int = 0
    times: int = 0

    def read(self, address: int, size: int) -> bytes:
        """Return `size` bytes from this address in the calling process's memory."""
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
        """Return the C string at this address in the calling process's memory."""
        text, _, _ = self.read(address, _LONGEST_PATH).partition(b"\0")
        return os.fsdecode(text)

    def absolute_path(self, folder: int, address: int) -> str:
        """Return the path at `address` as an absolute one. It may start at the descriptor `folder`.

        This raises FileNotFoundError if the path names no file, as when the descriptor is a pipe.
        """
        name = self.text_at(address) if address else ""
        name = _STREAMS.get(name, name)
        open_file = re.fullmatch(r"/(?:proc/self|dev)/fd/(\d+)", name)
        if open_file:  # This names a file that the caller has open, as in `> /dev/stderr`.
            folder = int(open_file[1])
            name = ""
        if name.startswith("/"):
            return name
        descriptor = ctypes.c_int(folder).value  # The register was read as unsigned, but this is a C int.
        link = "cwd" if descriptor == CURRENT_FOLDER else f"fd/{descriptor}"
        start = os.readlink(f"/proc/{self.thread}/{link}")
        if not start.startswith("/") or not os.path.exists(start):
            raise FileNotFoundError(start)  # It is a pipe, or has been deleted.
        if not name and descriptor == CURRENT_FOLDER:
            raise FileNotFoundError(name)
        if not name:
            return start
        return os.path.join(start, name)


def umask_of(thread: int) -> int:
    """Return the umask of a thread or a process, as /proc shows it."""
    with open(f"/proc/{thread}/status", "rb") as status:
        umask_line = next(line for line in status if line.startswith(b"Umask:"))
    octal_digits = umask_line.split()[1]
    return int(octal_digits, 8)


class PausedCalls:
    """The broker's end of one seccomp filter, through which it receives paused calls and answers them."""

    def __init__(self, descriptor: int) -> None:
        self.descriptor = descriptor
        self._signatures = _signatures_by_number()
        try:
            libc.call("ioctl", descriptor, _SET_FLAGS, _WAKE_ON_THE_SAME_CORE)
        except OSError:  # Before Linux 6.6, an answer just takes a little longer.
            return

    def receive(self) -> Call:
        """Return the next paused system call, with its arguments named."""
        buffer = ctypes.create_string_buffer(_NOTIFICATION.size)
        libc.call("ioctl", self.descriptor, _RECEIVE, buffer)
        identity, thread, _, number, _, _, *values = _NOTIFICATION.unpack(buffer.raw)
        signature = self._signatures[number]
        arguments = dict(zip(signature.arguments.split(), values, strict=False))
        return Call(identity, thread, signature.action, **arguments)

    def pass_to_the_fence(self, call: Call) -> None:
        """Let Linux run the call itself, under the read-only mounts or Landlock rules of its caller."""
        self._send(call, flags=_CONTINUE)

    def succeed(self, call: Call) -> None:
        """Resume the caller as if its call had returned 0."""
        self._send(call)

    def fail(self, call: Call, error_number: int) -> None:
        """Resume the caller as if its call had failed with this `errno`."""
        self._send(call, error=-error_number)

    def give_descriptor(self, call: Call, descriptor: int) -> None:
        """Copy one of our descriptors into the calling process, and make its call return that copy."""
        if sys.platform != "linux":
            raise NotImplementedError
        request = struct.pack("=QIIII", call.identity, 0, descriptor, 0, call.flags & os.O_CLOEXEC)
        callers_descriptor = libc.call("ioctl", self.descriptor, _ADD_DESCRIPTOR, request)
        self._send(call, value=callers_descriptor)

    def _send(self, call: Call, value: int = 0, error: int = 0, flags: int = 0) -> None:
        """Answer a paused call with its return value or its negative `errno`, which resumes the caller."""
        response = struct.pack("=QqiI", call.identity, value, error, flags)
        libc.call("ioctl", self.descriptor, _SEND, response)
