"""Switches on the imitated GPU that $IMITATED_DEVICE names, as soon as torch is imported.

Python runs this file at start-up if its folder is on PYTHONPATH. tests/support/imitated_devices has the
imitations.
"""

import importlib.util
import os
import sys
from importlib.machinery import PathFinder


class TorchFinder:
    """An import hook that switches on the imitated device right after torch's own import has run."""

    def find_spec(self, name, path=None, target=None):
        if name != "torch":
            return None
        spec = PathFinder.find_spec(name, path)
        import_torch = spec.loader.exec_module

        def import_and_imitate(module):
            import_torch(module)
            import imitated_devices

            imitated_devices.switch_on(os.environ["IMITATED_DEVICE"])

        spec.loader.exec_module = import_and_imitate
        return spec


def run_the_next_sitecustomize():
    """Runs the next sitecustomize.py on the path, if there is one. Python itself runs only the first."""
    own_position = sys.path.index(os.path.dirname(__file__))
    spec = PathFinder.find_spec("sitecustomize", sys.path[own_position + 1 :])
    if spec and spec.loader:
        spec.loader.exec_module(importlib.util.module_from_spec(spec))


if os.environ.get("IMITATED_DEVICE"):
    sys.meta_path.insert(0, TorchFinder())
run_the_next_sitecustomize()
