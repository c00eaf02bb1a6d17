"""Python runs this file as it starts, in every process of a `loadertune exec` or a `loadertune watch`.

It arranges for loadertune to be called once the process builds or reads a DataLoader. Until then it imports
next to nothing. Spawned workers must not pay for importing loadertune, and a module that was imported here
would take the place of a project's own file of that name.

Under `watch` it also takes our variables out of `os.environ`, and hands them on to child processes itself.
"""

import os
import sys
from importlib.machinery import ModuleSpec, PathFinder

TYPE_CHECKING = False  # This avoids importing `typing`. Type checkers take the name to be True.
if TYPE_CHECKING:
    from collections.abc import Callable, Mapping
    from typing import Any

_FOLDER = os.path.dirname(__file__)
_ANSWER_MODULE = "loadertune_answer"
# launch.py sets these variables. The first holds the plan of `exec`, and the second the plan of `watch`.
_EXEC = "LOADERTUNE_EXEC"
_WATCH = "LOADERTUNE_WATCH"
_PREFIX = "LOADERTUNE_PREFIX"
_variables = {name: os.environ[name] for name in (_EXEC, _WATCH, _PREFIX) if name in os.environ}


class _ImportHook:
    """Calls a function on each of some modules, right after that module has been imported."""

    def __init__(self, patchers: "dict[str, Callable[[Any], None]]") -> None:
        self._patchers = patchers

    def find_spec(self, name: str, path: "Any" = None, target: "Any" = None) -> "Any":
        """Returns the usual spec of a module that is to be patched, set up to patch it once it has run."""
        if name not in self._patchers:
            return None
        spec: Any = PathFinder.find_spec(name, path)
        if spec is None:
            return None
        run_module = spec.loader.exec_module

        def run_and_patch(module: "Any") -> None:
            run_module(module)
            self._patchers[name](module)

        spec.loader.exec_module = run_and_patch
        return spec


class _AnswerImporter:
    """Serves the code of the answer as a module, so that spawned workers can unpickle its functions."""

    def find_spec(self, name: str, path: "Any" = None, target: "Any" = None) -> ModuleSpec | None:
        if name != _ANSWER_MODULE:
            return None
        return ModuleSpec(name, self)  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: "Any") -> None:
        """Runs the code that the tuned loaders need, whose source `exec` put in an environment variable."""
        source = _unpack(_variables[_EXEC])["module"]
        code = compile(source, f"<{_ANSWER_MODULE}>", "exec")
        exec(code, vars(module))


def _unpack(packed: str) -> "Any":
    """Decodes the environment variable in which `exec` or `watch` passes its instructions, as JSON.

    This undoes `_pack` in launch.py.
    """
    import base64
    import json
    import zlib

    compressed = base64.b64decode(packed)
    return json.loads(zlib.decompress(compressed))


class _Listeners:
    """The objects of `exec` and `watch` that are told about each new loader. They are made on first use.

    Each has a method `built`, which takes the loader.
    """

    def __init__(self) -> None:
        self.are_started = False
        self.all: list[Any] = []

    def start(self) -> None:
        """Imports loadertune and starts `exec` or `watch` in this process, which patches torch's loaders."""
        from loadertune.answer.exec import entry

        self.are_started = True
        entry.keep_project_modules_apart()
        if _EXEC in _variables:
            from loadertune.answer.exec import training

            self.all.append(training.start(_unpack(_variables[_EXEC]), _ANSWER_MODULE))
        if _WATCH in _variables:
            try:
                from loadertune.answer.watch import recorder

                self.all.append(recorder.start(_unpack(_variables[_WATCH])))
            except Exception as error:  # A torch that we do not know must not cost the user a training run.
                print(f"loadertune: warning: this process cannot be watched: {error!r}", file=sys.__stderr__)

    def about_to_set(self, loader: "Any", attribute: str) -> None:
        """Tells `exec` or `watch` of a new loader, if setting this attribute ends its constructor.

        The patched `DataLoader.__setattr__` calls this. The first call also imports loadertune.
        """
        if not self.are_started:
            self.start()
        if not self.all:
            return
        from loadertune.trial import internals

        if internals.is_end_of_construction(loader, attribute):
            for listener in self.all:
                listener.built(loader)


def _patch_dataloader(module: "Any") -> None:
    """Patches DataLoader, so that `exec` or `watch` starts on its first use, and hears of each new loader."""
    import functools

    loader_class = module.DataLoader
    original_setattr = loader_class.__setattr__
    original_iter = loader_class.__iter__
    listeners = _Listeners()

    def is_in_a_worker() -> bool:
        return module.get_worker_info() is not None

    def __setattr__(loader: "Any", name: str, value: object) -> None:
        if not is_in_a_worker():
            listeners.about_to_set(loader, name)
        original_setattr(loader, name, value)

    @functools.wraps(original_iter)
    def __iter__(loader: "Any") -> "Any":
        if listeners.are_started or is_in_a_worker():
            return original_iter(loader)
        # This process did not build the loader. It got it by unpickling, as a rank of mp.spawn may.
        listeners.start()
        return loader_class.__iter__(loader)  # The listeners have wrapped this method just now.

    loader_class.__setattr__ = __setattr__
    loader_class.__iter__ = __iter__


def _hide_our_variables() -> None:
    """Takes the `LOADERTUNE_*` variables and our PYTHONPATH entry out of `os.environ`.

    A watched script then sees what it would under plain Python. Its child processes still inherit them.
    """
    for name in _variables:
        del os.environ[name]
    paths = os.environ.pop("PYTHONPATH", "").split(os.pathsep)
    own_paths = [path for path in paths if path != _FOLDER]
    if own_paths:
        os.environ["PYTHONPATH"] = os.pathsep.join(own_paths)
    _export_our_variables()


def _variables_for_a_child(environment: "Mapping[str, str]") -> dict[str, str]:
    """Returns the variables to set in a child's environment, so that the child runs this file too."""
    paths = [_FOLDER]
    if environment.get("PYTHONPATH"):
        paths.append(os.fsdecode(environment["PYTHONPATH"]))
    return {**_variables, "PYTHONPATH": os.pathsep.join(paths)}


def _export_our_variables() -> None:
    """Sets the variables that make child processes run this file too, without changing `os.environ`."""
    for name, value in _variables_for_a_child(os.environ).items():
        os.putenv(name, value)


def _patch_subprocess(module: "Any") -> None:
    """Patches Popen so that each child runs this file too, even if it is given an `env` of its own.

    The ranks of torchrun get a copy of `os.environ`, from which loadertune's variables have been removed.
    """
    import functools

    original = module.Popen.__init__

    @functools.wraps(original)
    def __init__(process: "Any", *arguments: "Any", **keywords: "Any") -> None:
        environment = keywords.get("env")
        if environment is None:
            _export_our_variables()  # The script may have assigned to PYTHONPATH.
        else:
            keywords["env"] = {**environment, **_variables_for_a_child(environment)}
        original(process, *arguments, **keywords)

    module.Popen.__init__ = __init__


def _patch_multiprocessing(module: "Any") -> None:
    """Patches `Process.start` so that the child runs this file too, even if the script set PYTHONPATH."""
    original = module.BaseProcess.start

    def start(process: "Any") -> None:
        _export_our_variables()
        original(process)

    module.BaseProcess.start = start


def _patch_os(module: "Any") -> None:
    """Patches `os.execve`, so that a script which replaces itself with a new `env` still runs this file."""
    original = module.execve

    def execve(path: "Any", argv: "Any", env: "Any") -> None:
        original(path, argv, {**env, **_variables_for_a_child(env)})

    module.execve = execve


def _install_hooks() -> None:
    """Arranges for DataLoader to be patched as soon as it is imported, without importing torch here.

    Under `exec`, it also makes the code that the tuned loaders need importable. Under `watch`, it hides
    loadertune's environment variables from the script, and passes them on to child processes.
    """
    patchers: dict[str, Callable[[Any], None]] = {"torch.utils.data.dataloader": _patch_dataloader}
    if _EXEC in _variables:
        sys.meta_path.insert(0, _AnswerImporter())
    if _WATCH in _variables:
        _hide_our_variables()
        patchers["subprocess"] = _patch_subprocess
        patchers["multiprocessing.process"] = _patch_multiprocessing
        patchers["os"] = _patch_os
    sys.meta_path.insert(0, _ImportHook(patchers))

    for name, patch in patchers.items():
        if name in sys.modules:  # Python itself or a .pth file has imported it already.
            patch(sys.modules[name])


def _run_the_next_sitecustomize() -> None:
    """Runs any sitecustomize of the user's own, which this file has hidden."""
    spec = PathFinder.find_spec("sitecustomize")
    if spec is None or spec.loader is None:
        return
    import importlib.util

    module = importlib.util.module_from_spec(spec)
    sys.modules["sitecustomize"] = module
    spec.loader.exec_module(module)


sys.path[:] = [path for path in sys.path if path != _FOLDER]
# Another Python installation is left alone, since it may lack our packages.
if _variables.get(_PREFIX) == sys.prefix:
    _install_hooks()
_run_the_next_sitecustomize()
