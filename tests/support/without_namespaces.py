"""`python without_namespaces.py COMMAND...` runs a command whose `unshare` is refused, as it is in Docker."""

import ctypes
import errno
import os
import platform
import struct
import sys

UNSHARE = {"x86_64": 272, "aarch64": 97}  # This is the system call's number on each architecture.
# These are BPF opcodes.
LOAD_THE_NUMBER = 0x20
IF_EQUAL = 0x15
RETURN = 0x06
# A seccomp filter returns one of these.
FAIL = 0x50000
ALLOW = 0x7FFF0000
# These are arguments of prctl.
NO_NEW_PRIVILEGES = 38
SET_SECCOMP = 22
FILTER = 2


def refuse_namespaces():
    """Installs a seccomp filter that makes `unshare` fail with EPERM, in this process and its children."""
    # Each instruction has an opcode, how far to jump if true and if false, and an operand.
    instructions = [
        (LOAD_THE_NUMBER, 0, 0, 0),
        (IF_EQUAL, 0, 1, UNSHARE[platform.machine()]),
        (RETURN, 0, 0, FAIL | errno.EPERM),
        (RETURN, 0, 0, ALLOW),
    ]
    packed = b"".join(struct.pack("HBBI", *instruction) for instruction in instructions)
    code = ctypes.create_string_buffer(packed)
    program = struct.pack("HP", len(instructions), ctypes.addressof(code))
    libc = ctypes.CDLL(None)
    assert libc.prctl(NO_NEW_PRIVILEGES, 1, 0, 0, 0) == 0
    assert libc.prctl(SET_SECCOMP, FILTER, program, 0, 0) == 0


if __name__ == "__main__":
    refuse_namespaces()
    os.execvp(sys.argv[1], sys.argv[1:])
