"""Denies writes with Landlock, which needs no privilege and which Docker's default profile allows.

A ruleset names the rights that it handles, and the places that keep them. Everywhere else they are refused,
for this process and all its descendants. Reading, sockets and pipes are not handled, and so stay as they are.
"""

import os
import struct
import sys
from collections.abc import Iterable

from loadertune.script.files.fences import libc

# These are the numbers of Landlock's three system calls.
_CREATE_RULESET = 444
_ADD_RULE = 445
_RESTRICT_SELF = 446

_ASK_FOR_THE_VERSION = 1  # With this flag, creating a ruleset only returns Landlock's version.
_PATH_BENEATH = 1  # A rule of this type applies to a path and to everything below it.

# These are the rights that we take away.
_WRITE_FILE = 1 << 1
_REMOVE_FOLDER = 1 << 4
_REMOVE_FILE = 1 << 5
_MAKE_FOLDER = 1 << 7
_MAKE_FILE = 1 << 8
_MAKE_LINK = 1 << 12
_MOVE_BETWEEN_FOLDERS = 1 << 13
_TRUNCATE = 1 << 14


def restrict_to(writable: Iterable[str]) -> None:
    """Forbid this process and its descendants, for good, to change any file outside these paths."""
    if sys.platform != "linux":
        raise NotImplementedError
    rights = _rights_of_this_kernel()
    handled = struct.pack("Q", rights)
    ruleset = libc.call("syscall", _CREATE_RULESET, handled, len(handled), 0)
    for path in writable:
        if not os.path.exists(path):
            continue
        allowed = rights
        if not os.path.isdir(path):
            allowed &= _WRITE_FILE | _TRUNCATE  # Linux accepts the other rights only for folders.
        descriptor = os.open(path, os.O_PATH)
        rule = struct.pack("=Qi", allowed, descriptor)
        libc.call("syscall", _ADD_RULE, ruleset, _PATH_BENEATH, rule, 0)
    libc.forgo_privileges()
    libc.call("syscall", _RESTRICT_SELF, ruleset, 0)


def _rights_of_this_kernel() -> int:
    """Return the bits of all the rights to change files that this kernel's Landlock can restrict."""
    version = libc.call("syscall", _CREATE_RULESET, None, 0, _ASK_FOR_THE_VERSION)
    rights = _WRITE_FILE | _REMOVE_FOLDER | _REMOVE_FILE | _MAKE_FOLDER | _MAKE_FILE | _MAKE_LINK
    if version >= 2:
        rights |= _MOVE_BETWEEN_FOLDERS
    if version >= 3:
        rights |= _TRUNCATE
    return rights
