"""Denies writes with Landlock, which needs no privilege and which Docker's default profile allows.

A ruleset names the rights that it handles, and the places that keep them. Everywhere else they are refused,
for this process and all its descendants. Reading, sockets and pipes are not handled, and so stay as they are.
"""

import os
import struct
import sys
from collections.abc import Iterable

from loadertune.script.files.fences import libc

_CREATE_RULESET, _ADD_RULE, _RESTRICT_SELF = 444, 445, 446
_ASK_FOR_THE_VERSION = 1
_PATH_BENEATH = 1

_WRITE_FILE = 1 << 1
_REMOVE_FOLDER = 1 << 4
_REMOVE_FILE = 1 << 5
_MAKE_FOLDER = 1 << 7
_MAKE_FILE = 1 << 8
_MAKE_LINK = 1 << 12
_MOVE_BETWEEN_FOLDERS = 1 << 13
_TRUNCATE = 1 << 14


def restrict_to(writable: Iterable[str]) -> None:
    if sys.platform != "linux":
        raise NotImplementedError
    rights = _rights_of_this_kernel()
    handled = struct.pack("Q", rights)
    ruleset = libc.call("syscall", _CREATE_RULESET, handled, len(handled), 0)
    for path in filter(os.path.exists, writable):
        allowed = rights if os.path.isdir(path) else rights & (_WRITE_FILE | _TRUNCATE)
        rule = struct.pack("=Qi", allowed, os.open(path, os.O_PATH))
        libc.call("syscall", _ADD_RULE, ruleset, _PATH_BENEATH, rule, 0)
    libc.forgo_privileges()
    libc.call("syscall", _RESTRICT_SELF, ruleset, 0)


def _rights_of_this_kernel() -> int:
    version = libc.call("syscall", _CREATE_RULESET, None, 0, _ASK_FOR_THE_VERSION)
    rights = _WRITE_FILE | _REMOVE_FOLDER | _REMOVE_FILE | _MAKE_FOLDER | _MAKE_FILE | _MAKE_LINK
    if version >= 2:
        rights |= _MOVE_BETWEEN_FOLDERS
    if version >= 3:
        rights |= _TRUNCATE
    return rights
