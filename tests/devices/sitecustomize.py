"""Switches on the imitation that $IMITATED_DEVICE names, once torch is imported. See imitated_devices."""

import importlib.util
import os
import sys
from importlib.machinery import PathFinder


class TorchFinder:
    def find_spec(self, name, path=None, target=None):
        if name != "torch":
            return None
        spec = PathFinder.find_spec(name, path)
        run = spec.loader.exec_module

        def run_and_imitate(module):
            run(module)
            import imitated_devices

            imitated_devices.switch_on(os.environ["IMITATED_DEVICE"])

        spec.loader.exec_module = run_and_imitate
        return spec


def run_the_next_sitecustomize():
    """This file hides any other of its name that comes later on the path."""
    later = sys.path[sys.path.index(os.path.dirname(__file__)) + 1 :]
    spec = PathFinder.find_spec("sitecustomize", later)
    if spec and spec.loader:
        spec.loader.exec_module(importlib.util.module_from_spec(spec))


if os.environ.get("IMITATED_DEVICE"):
    sys.meta_path.insert(0, TorchFinder())
run_the_next_sitecustomize()
