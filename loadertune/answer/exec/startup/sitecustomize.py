"""Python runs this as it starts, in every process of a `loadertune exec`. Spawned workers must not pay for
importing loadertune, so that waits until a DataLoader is built.
"""

import base64
import importlib
import importlib.util
import json
import os
import sys
import zlib
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import Any

_ANSWER = "loadertune_answer"
_LOADERS = "torch.utils.data.dataloader"


class _Importer:
    """Serves the answer's code as a module, and patches torch's DataLoader once that has been imported."""

    def __init__(self, plan: dict[str, Any]) -> None:
        self._plan = plan

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name == _ANSWER:
            return ModuleSpec(name, self)  # type: ignore[arg-type]
        spec: Any = PathFinder.find_spec(name, path) if name == _LOADERS else None
        if spec:
            run = spec.loader.exec_module

            def run_and_hook(module: ModuleType) -> None:
                run(module)
                self._hook(module.DataLoader)

            spec.loader.exec_module = run_and_hook
        return spec  # type: ignore[no-any-return]

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        exec(compile(self._plan["module"], f"<{_ANSWER}>", "exec"), vars(module))

    def _hook(self, loaders: Any) -> None:
        original = loaders.__setattr__

        def __setattr__(loader: Any, name: str, value: object) -> None:
            from loadertune.answer.exec import training

            training.about_to_set(loader, name, self._plan, _ANSWER)
            original(loader, name, value)

        loaders.__setattr__ = __setattr__


def _start() -> None:
    packed = os.environ.get("LOADERTUNE_EXEC")
    if packed:
        plan = json.loads(zlib.decompress(base64.b64decode(packed)))
        if plan["prefix"] == sys.prefix:
            sys.meta_path.insert(0, _Importer(plan))
    sys.path[:] = [path for path in sys.path if path != os.path.dirname(__file__)]
    # This file has hidden any sitecustomize of the user's own, which must still run.
    theirs = PathFinder.find_spec("sitecustomize")
    if theirs and theirs.loader:
        sys.modules["sitecustomize"] = importlib.util.module_from_spec(theirs)
        theirs.loader.exec_module(sys.modules["sitecustomize"])


_start()
