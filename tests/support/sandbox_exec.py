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
    """As in the real one, the last rule that matches decides, and a rule without a filter matches all."""
    version, default, *rules = profile.splitlines()
    assert version == "(version 1)"
    assert default == "(allow default)"
    is_allowed = True
    for rule in rules:
        verdict, filters = RULE.fullmatch(rule).group(1, 2)
        if not filters or any(matches(kind, text, Path(path)) for kind, text in re.findall(FILTER, filters)):
            is_allowed = verdict == "allow"
    return is_allowed


def matches(kind, text, path):
    named = Path(re.sub(r"\\(.)", r"\1", text))
    return path == named if kind == "literal" else path.is_relative_to(named)


if __name__ == "__main__":
    flag, profile_file, *command = sys.argv[1:]
    assert flag == "-f"
    assert allows_writing(Path(profile_file).read_text(), "/dev/null")
    os.execv(command[0], command)
