"""Builds the command and the environment that start a user's script under `exec` or `watch`.

Our code must reach every Python process of the training, including the ranks that a launcher or the script
starts. So it travels in the environment: PYTHONPATH gains a folder whose sitecustomize.py Python runs as it
starts, and two variables tell that file what to do.
"""

import base64
import json
import logging
import os
import shutil
import sys
import sysconfig
import zlib
from pathlib import Path

from loadertune.errors import LoadertuneError
from loadertune.results.codec import encode

logger = logging.getLogger(__name__)

# startup/sitecustomize.py reads these variables. It cannot import their names from here.
EXEC_VARIABLE = "LOADERTUNE_EXEC"
WATCH_VARIABLE = "LOADERTUNE_WATCH"
_PREFIX_VARIABLE = "LOADERTUNE_PREFIX"

_STARTUP_FOLDER = str(Path(__file__).with_name("startup"))


def command_for(words: list[str], our_command: str) -> list[str]:
    """Returns the command line that runs what the user wrote after `loadertune exec` or `loadertune watch`.

    The words are what they would give to `python`. They may also begin with `python` itself, or with a
    program that is installed beside it, such as `torchrun`.
    """
    if not words:
        raise LoadertuneError(f"Name the script, as in: loadertune {our_command} train.py --lr 0.1")
    first, *rest = words
    if first in ("python", "python3"):
        return command_for(rest, our_command)
    if first == "torchrun":
        return [sys.executable, "-m", "torch.distributed.run", *rest]
    if first.startswith("-") or os.path.exists(first):
        return [sys.executable, *words]

    program = shutil.which(first, path=sysconfig.get_path("scripts"))
    if program is None:
        raise LoadertuneError(
            f"There is no file {first} (looking from {Path.cwd()}). Write it as you would after `python`:\n"
            f"  loadertune {our_command} train.py --lr 0.1\n"
            f"  loadertune {our_command} -m my_package.train --lr 0.1"
        )
    return [program, *rest]


def environment_with(variable: str, plan: object) -> dict[str, str]:
    """Returns this process's environment, with what makes every Python process run our sitecustomize.py.

    `plan` is a dataclass with the instructions for those processes, such as which loaders to change. It is
    stored in the environment variable that `variable` names.
    """
    paths = [_STARTUP_FOLDER]
    own_path = os.environ.get("PYTHONPATH")
    if own_path:
        paths.append(own_path)

    environment = dict(os.environ)
    environment["PYTHONPATH"] = os.pathsep.join(paths)
    environment[_PREFIX_VARIABLE] = sys.prefix
    environment[variable] = _pack(plan)
    logger.debug("The script gets %s, and %s on PYTHONPATH.", variable, _STARTUP_FOLDER)
    return environment


def _pack(plan: object) -> str:
    """Returns a dataclass as compressed JSON, since an environment variable's length is limited."""
    text = json.dumps(encode(plan))
    compressed = zlib.compress(text.encode())
    return base64.b64encode(compressed).decode()
