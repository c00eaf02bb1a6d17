"""Starts a fresh Python on one of our functions."""

import sys
from pathlib import Path

_SCRIPT = """\
import sys
if __name__ == "__main__":
    sys.path[:] = {path!r}
    from {module} import main
    main(*{arguments!r})
else:
    {when_imported}
"""


def script_for(module: str, *arguments: str | bool, when_imported: str = "pass") -> str:
    """Source that calls the module's `main`. The current folder is left off its path, since the files there
    may shadow the standard library.
    """
    entries = (Path(entry).absolute() for entry in sys.path)
    path = [*(str(entry) for entry in entries if entry != Path.cwd()), str(Path(__file__).parents[3])]
    return _SCRIPT.format(path=path, module=module, arguments=arguments, when_imported=when_imported)
