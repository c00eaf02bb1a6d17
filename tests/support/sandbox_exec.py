"""Stands in for macOS's `sandbox-exec -f PROFILE COMMAND...`, and reads its profiles.

It knows only the rules that we write, and enforces none: it refuses a profile that it cannot read, and
otherwise runs the command.
"""

import os
import re
import sys
from pathlib import Path

FILTER = r'\((literal|subpath) "((?:[^"\\]|\\.)*)"\)'
RULE = re.compile(rf"\((allow|deny) file-write\*((?: {FILTER})*)\)")


def allows_writing(profile, path):
    """Returns True if the sandbox profile with this text would allow a write to the path.

    As on macOS, the last rule that matches decides, and a rule without a filter matches every path.
    """
    version, default, *rules = profile.splitlines()
    assert version == "(version 1)"
    assert default == "(allow default)"
    is_allowed = True
    for rule in rules:
        verdict, filter_text = RULE.fullmatch(rule).group(1, 2)
        filters = re.findall(FILTER, filter_text)
        if not filters or any(matches(kind, text, Path(path)) for kind, text in filters):
            is_allowed = verdict == "allow"
    return is_allowed


def matches(kind, text, path):
    """Returns True if a filter covers the path: "literal" covers one path, and "subpath" all under it too."""
    unescaped = re.sub(r"\\(.)", r"\1", text)
    if kind == "literal":
        return path == Path(unescaped)
    return path.is_relative_to(unescaped)


if __name__ == "__main__":
    flag, profile_file, *command = sys.argv[1:]
    assert flag == "-f"
    assert allows_writing(Path(profile_file).read_text(), "/dev/null")
    os.execv(command[0], command)
