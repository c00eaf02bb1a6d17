"""Starts a fresh Python on one of our functions."""

import sys
from pathlib import Path

from loadertune.libraries import libraries_first

_ROOT = str(Path(__file__).parents[3])
_SCRIPT = """\
import sys
if __name__ == "__main__":
    sys.path[:] = {path!r}
    from {module} import main
    main(*{arguments!r})
else:
    {when_imported}
"""
_HOST_SCRIPT = """\
import sys
as_python_started = list(sys.path), list(sys.modules)
sys.path[:] = [{root!r}, *{path!r}]
import loadertune  # This is the supervisor's copy, even if another is installed.
del sys.path[0]
from {module} import main
main(*as_python_started, *{arguments!r})
"""


def script_for(
    module: str, *arguments: str | bool, when_imported: str = "pass", runs_users_code: bool = True
) -> str:
    """Source that calls the module's `main`. The current folder is left off its path, since the files there
    may shadow the standard library.
    """
    path = _path() if runs_users_code else libraries_first(_path())
    return _SCRIPT.format(path=path, module=module, arguments=arguments, when_imported=when_imported)


def host_script_for(module: str, *arguments: str | int | None) -> str:
    """Source that calls the module's `main`, which also gets Python's own path and the modules' names.

    It is for a process that goes on to run the user's script, and must then give it those.
    """
    path = libraries_first(_path())
    return _HOST_SCRIPT.format(root=_ROOT, path=path, module=module, arguments=arguments)


def _path() -> list[str]:
    entries = (Path(entry).absolute() for entry in sys.path)
    return [*(str(entry) for entry in entries if entry != Path.cwd()), _ROOT]
