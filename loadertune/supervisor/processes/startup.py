"""Writes the small scripts with which a fresh Python runs the `main` function of one of our modules."""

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
    """Returns the source of a script that calls the module's `main` with these arguments.

    The script has this process's `sys.path`, without the current folder, whose files may shadow the standard
    library. Unless it `runs_users_code`, installed libraries come first on that path. If a spawned worker
    imports the script, it runs the statement `when_imported` instead.
    """
    path = _path()
    if not runs_users_code:
        path = libraries_first(path)
    return _SCRIPT.format(path=path, module=module, arguments=arguments, when_imported=when_imported)


def host_script_for(module: str, *arguments: str | int | None) -> str:
    """Returns the source of a script that calls the module's `main`, in a process that will run user code.

    Before `arguments`, `main` is given `sys.path` and the names in `sys.modules` as Python started with them,
    so that it can restore those for the user's script.
    """
    path = libraries_first(_path())
    return _HOST_SCRIPT.format(root=_ROOT, path=path, module=module, arguments=arguments)


def _path() -> list[str]:
    """Returns this process's `sys.path` without the current folder, and with loadertune's own at the end."""
    path = []
    for entry in sys.path:
        folder = Path(entry).absolute()
        if folder != Path.cwd():
            path.append(str(folder))
    path.append(_ROOT)
    return path
