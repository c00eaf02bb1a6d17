# mypy: allow-untyped-calls
import copyreg
import dis
import functools
import gc
import hashlib
import importlib.util
import io
import itertools
import operator
import os
import pathlib
import pickle
import random
import sys
import threading
import types
import weakref
from typing import Any

import numpy as np
import torch

from loadertune.remedies.caching.printed_changes import warn_library_changed
from loadertune.remedies.caching.printed_files import PATH_FUNCTIONS
from loadertune.remedies.caching.printed_versions import settled_version_of
from loadertune.remedies.printed_guard import is_project_module

# A cached value goes stale when the objects or the code that made it change.
# So it is kept under a hash of all of those, which StateHasher computes.
LONG = 256  # A container with more items has its hash remembered.
MOST_ARRAY_BYTES = 4 << 30
SCALARS = {str, bytes, int, float, bool, type(None)}
CONTAINERS = {list, tuple, dict, set, frozenset}
CACHED_FUNCTION = type(functools.cache(len))
# Locks and loggers cannot affect a sample.
STATELESS = ("_thread.lock", "_thread.RLock", "logging.", "loguru.")


class UnknownState(Exception):
    """The dataset holds something in which a change could not be seen."""


def generator_states() -> bytes:
    """Returns bytes that change with any draw from a global generator."""
    torch_state = torch.get_rng_state().numpy()
    states = [random.getstate(), np.random.get_state(), torch_state]
    # A worker that is a thread has generators of its own.
    worker_rng = getattr(torch.utils.data.get_worker_info(), "rng", None)
    if worker_rng is not None:
        try:
            states.append(StateHasher({}).digest_of(worker_rng))
        except Exception:
            warn_library_changed("The `rng` of torch's workers")
            states.append(os.urandom(16))  # This counts as a draw.
    return pickle.dumps(states)


@functools.cache
def read_code(code: types.CodeType) -> tuple[bytes, list[str], set[str]]:
    """Returns a hash of the bytecode, its globals, and all names it uses.

    The globals include an entry such as "import os" for each import statement.
    """
    digest = hashlib.sha256(code.co_code + repr(code.co_names).encode())
    variables = []
    names = set(code.co_names)
    instructions = list(dis.get_instructions(code))
    for position, instruction in enumerate(instructions):
        if instruction.opname in ("LOAD_GLOBAL", "LOAD_NAME"):
            variables.append(instruction.argval)
        elif instruction.opname == "IMPORT_NAME":
            # An import first loads its level, and then its list of names.
            level = instructions[position - 2].argval
            dots = "." * level if isinstance(level, int) else ""
            variables.append(f"import {dots}{instruction.argval}")
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            constant, inner_variables, inner_names = read_code(constant)
            variables += inner_variables
            names |= inner_names
        elif isinstance(constant, frozenset):
            constant = sorted(constant, key=repr)
        digest.update(repr(constant).encode())
    return digest.digest(), sorted(set(variables)), names


def variables_of(function: Any) -> dict[str, Any]:
    """Returns the globals and imported modules that a function reads.

    Where one is a module of your project, its variables are included too.
    """
    _, variables, names = read_code(function.__code__)
    found: dict[str, Any] = {}
    for name in variables:
        if name.startswith("import "):
            package = function.__globals__.get("__package__")
            imported = name.removeprefix("import ")
            absolute = importlib.util.resolve_name(imported, package)
            found[name] = sys.modules.get(absolute)
        elif name in function.__globals__:
            found[name] = function.__globals__[name]
    queue = list(found.values())
    for module in queue:
        is_a_module = isinstance(module, types.ModuleType)
        if is_a_module and is_project_module(module.__name__):
            for name in sorted(names & vars(module).keys()):
                path = f"{module.__name__}.{name}"
                if path not in found:
                    found[path] = vars(module)[name]
                    queue.append(found[path])
    if "environ" in names or "getenv" in names:
        found["os.environ"] = dict(os.environ)
    return found


def vars_but(thing: Any, *ignored: str) -> list[tuple[str, Any]]:
    """Returns an object's attributes in order, except the ignored ones."""
    names = sorted(vars(thing).keys() - set(ignored))
    return [(name, vars(thing)[name]) for name in names]


def are_immutable(items: Any) -> bool:
    """Returns True if the items are only scalars, paths or tuples of them."""
    kinds = set(map(type, items)) - SCALARS
    if kinds == {tuple}:
        rows = [item for item in items if type(item) is tuple]
        return are_immutable(list(itertools.chain.from_iterable(rows)))
    return all(issubclass(kind, pathlib.PurePath) for kind in kinds)


def items_of(container: Any) -> Any:
    """Returns a dict's keys and values, or any other container as it is."""
    if type(container) is dict:
        return [*container, *container.values()]
    return container


def is_a_worker_process() -> bool:
    """Returns True in a DataLoader worker that has its own process.

    A worker that is only a thread shares the dataset with your script.
    """
    is_a_worker = torch.utils.data.get_worker_info() is not None
    is_main = threading.current_thread() is threading.main_thread()
    return is_a_worker and is_main


class LongDigest:
    """The remembered hash of a long container, such as a list of paths."""

    def __init__(self, container: Any, digest: bytes, is_live: bool) -> None:
        self.container = container
        self.digest = digest
        self.is_live = is_live  # Another process can change what it holds.
        self.checked_in_worker = False
        self.items = None
        items = items_of(container)
        if type(container) in CONTAINERS and are_immutable(items):
            self.items = list(items)

    def is_still_valid(self) -> bool:
        """Returns True if the container is sure to be unchanged."""
        if self.checked_in_worker and not self.is_live:
            return True  # Your script cannot reach a worker's copy.
        if self.items is None:
            return False
        items = items_of(self.container)
        is_as_long = len(items) == len(self.items)
        return is_as_long and all(map(operator.is_, items, self.items))


class StateHasher(pickle.Pickler):
    """Hashes an object, all that it holds, and your project's code for it.

    The globals that this code reads are included. Pickle only serves to walk
    through the objects, and nothing is ever unpickled.
    """

    def __init__(self, earlier: dict[int, LongDigest]) -> None:
        self.hash = hashlib.sha256()
        super().__init__(types.SimpleNamespace(write=self.hash.update), 5)
        self.fast = True  # Equal values hash alike, shared or not.
        self.earlier = earlier
        # Pass this as `earlier` to the next hasher, to spare it some work.
        self.long: dict[int, LongDigest] = {}
        self.seen: dict[int, tuple[int, Any]] = {}
        self.is_live = False  # It met a file, or shared memory.
        self.paths: list[Any] = []  # These files are held open.

    def digest_of(self, thing: Any) -> bytes:
        self.dump(thing)
        return self.hash.digest()

    def reducer_override(self, thing: Any) -> Any:
        """Tells pickle what to hash in place of an object.

        Pickle calls this for all but plain values and containers, and wants a
        constructor and its arguments. Only the arguments matter here, so
        `tuple` stands in for the constructor.
        """
        if thing is tuple:
            return NotImplemented
        if id(thing) in self.seen:
            number, _ = self.seen[id(thing)]
            return tuple, (number,)
        self.seen[id(thing)] = len(self.seen), thing
        return tuple, (self._describe(thing),)

    def _shorten(self, value: Any) -> Any:
        """Returns the value with sets sorted and long containers hashed."""
        kind = type(value)
        if kind in SCALARS:
            return value
        if kind not in CONTAINERS:
            is_a_table = hasattr(kind, "shape") and hasattr(kind, "__len__")
            if is_a_table and np.prod(value.shape) > LONG:
                return self._long_digest(value)
            return value
        if len(value) > LONG:
            return self._long_digest(value)
        items = items_of(value)
        if kind in (set, frozenset):
            items = sorted(value, key=repr)
        return kind.__name__, list(map(self._shorten, items))

    def _long_digest(self, container: Any) -> bytes:
        """Returns a long container's hash, reusing a valid earlier one."""
        key = id(container)
        if key not in self.long:
            known = self.earlier.get(key)
            if known is None or not known.is_still_valid():
                known = self._hash_separately(container)
            known.checked_in_worker = is_a_worker_process()
            self.long[key] = known
        self.is_live |= self.long[key].is_live
        return self.long[key].digest

    def _hash_separately(self, container: Any) -> LongDigest:
        """Hashes a long container on its own, so the hash can be reused."""
        inner = StateHasher({})
        inner.seen = dict(self.seen)
        content = container
        if type(container) in (set, frozenset):
            content = sorted(container, key=repr)
        digest = inner.digest_of(content)
        self.paths += inner.paths
        return LongDigest(container, digest, inner.is_live)

    def _describe(self, thing: Any) -> Any:
        """Returns the values to hash for an object, according to its type."""
        kind = type(thing)
        name = f"{kind.__module__}.{kind.__qualname__}"
        if name.startswith(STATELESS):
            return name
        if isinstance(thing, pathlib.PurePath):
            return name, str(thing)
        if isinstance(thing, torch.Tensor):
            return self._describe_tensor(thing)
        if isinstance(thing, np.ndarray):
            return self._describe_array(thing)
        if isinstance(thing, io.IOBase) and kind is not io.BytesIO:
            if thing.closed or not thing.readable():
                return name
            inode = os.fstat(thing.fileno()).st_ino
            return inode, self._describe_file(getattr(thing, "name", None))
        if name.startswith("h5py.") and hasattr(kind, "file"):
            return self._describe_hdf5(thing)
        if name.startswith("multiprocessing."):
            raise UnknownState(f"a {kind.__name__} that processes share")
        description = self._describe_code(thing) or self._parts(thing)
        return self._shorten(description)

    def _describe_file(self, path: Any) -> Any:
        """Returns the version of a file that the hashed object has open."""
        self.is_live = True
        if not isinstance(path, str | bytes | os.PathLike):
            raise UnknownState("an open file that has no name")
        self.paths.append(path)
        # If the version is unknown, random bytes make sure of a cache miss.
        return settled_version_of(path) or os.urandom(16)

    def _describe_hdf5(self, node: Any) -> Any:
        """Returns an h5py object's name and the version of its file."""
        if not node:
            return "closed"
        if node.file.mode != "r":
            raise UnknownState("an HDF5 file that is open for writing")
        return node.name, self._describe_file(node.file.filename)

    def _describe_tensor(self, tensor: Any) -> Any:
        """Returns a tensor's class, attributes, layout and bytes."""
        self.is_live |= tensor.is_shared()
        on_cpu = tensor.detach().cpu()
        flat = on_cpu.contiguous().reshape(-1)
        as_bytes = flat.view(torch.uint8).numpy()
        layout = tensor.dtype, tuple(tensor.shape), tensor.stride()
        return type(tensor), vars(tensor), layout, as_bytes.__reduce_ex__(5)

    def _describe_array(self, array: Any) -> Any:
        """Returns an array's content, or its file's version if it maps one."""
        whole = array
        while isinstance(whole.base, np.ndarray):
            whole = whole.base
        if isinstance(whole, np.memmap) and whole.mode == "r":
            start = whole.offset + array.ctypes.data - whole.ctypes.data
            layout = array.dtype, array.shape, array.strides
            return start, layout, self._describe_file(whole.filename)
        if array.nbytes > MOST_ARRAY_BYTES:
            raise UnknownState("an array that is too large to compare")
        # Memory that the array only borrows may be shared.
        self.is_live |= not isinstance(whole.base, bytes | bytearray | None)
        return array.__reduce_ex__(5)

    def _describe_code(self, thing: Any) -> Any:
        """Describes a function, class or module. Returns None for the rest."""
        if isinstance(thing, types.FunctionType):
            return self._describe_function(thing)
        if isinstance(thing, type | types.ModuleType):
            return self._describe_namespace(thing)
        if isinstance(thing, types.MethodType):
            return thing.__func__, thing.__self__
        if isinstance(thing, staticmethod | classmethod):
            return [thing.__func__]
        if isinstance(thing, property):
            return [thing.fget]
        if isinstance(thing, CACHED_FUNCTION):
            return gc.get_referents(thing)  # This includes its results.
        if isinstance(thing, types.BuiltinFunctionType):
            # The file watcher's patches miss `from cv2 import imread`.
            for name in PATH_FUNCTIONS:
                if name.endswith(f".{thing.__name__}") and thing is not open:
                    raise UnknownState(f"`{name}` under a name of its own")
        return None

    def _describe_function(self, function: Any) -> Any:
        """Returns a function's code and variables, or a library one's name."""
        attributes = vars(function)
        if attributes.get("cached_as") is function:
            return [attributes["__wrapped__"]]  # It has `@cached` on it.
        closure = function.__closure__ or ()
        enclosed = gc.get_referents(*closure)
        if not is_project_module(function.__globals__.get("__name__")):
            return function.__module__, function.__qualname__, enclosed
        code, _, _ = read_code(function.__code__)
        defaults = function.__defaults__, function.__kwdefaults__
        return code, enclosed, defaults, attributes, variables_of(function)

    def _describe_namespace(self, thing: Any) -> Any:
        """Returns the members of your class or module, or a library's name."""
        is_a_class = isinstance(thing, type)
        module = thing.__module__ if is_a_class else thing.__name__
        if not is_project_module(module):
            return module, thing.__name__
        members = {}
        for name, member in vars(thing).items():
            is_special = name.startswith(("__", "_abc_"))
            if name.startswith("__annotate"):
                continue  # Python 3.14 keeps type annotations here.
            if is_a_class:
                is_wanted = callable(member) or not is_special
            else:  # `variables_of` finds the functions that are in use.
                is_code = isinstance(member, types.FunctionType | type)
                is_wanted = not is_code and not is_special
            if is_wanted:
                members[name] = member
        if is_a_class and issubclass(thing, torch.utils.data.Dataset):
            members.pop("__init__", None)  # It has run already.
        return thing.__name__, getattr(thing, "__bases__", ()), members

    def _parts(self, thing: Any) -> Any:
        """Returns the values that an ordinary object holds."""
        kind: Any = type(thing)
        if kind is torch.Generator:  # An old torch cannot pickle one.
            return [thing.get_state()]
        if isinstance(thing, weakref.ref):
            return [thing()]
        if isinstance(thing, types.MappingProxyType):
            return dict(thing)
        if kind.__module__ == "monai.data.image_reader":
            # Its readers note the latest file's name, to use in the same call.
            return kind, vars_but(thing, "filenames")
        is_a_dataset = isinstance(thing, torch.utils.data.Dataset)
        if is_a_dataset or is_project_module(kind.__module__):
            has_slots = bool(getattr(kind, "__slots__", ()))
            is_plain = kind.__new__ is object.__new__ and not has_slots
            if is_plain and hasattr(thing, "__dict__"):
                return kind, vars(thing)  # Its __getstate__ may omit some.
        return self._pickled_parts(thing)

    def _pickled_parts(self, thing: Any) -> Any:
        """Returns the values that pickle would save for an object."""
        kind = type(thing)
        # Some objects, such as Arrow tables, pickle as only their path.
        path = getattr(thing, "__dict__", {}).get("path")
        file = None
        if isinstance(path, str):
            file = self._describe_file(path)
        reduce = copyreg.dispatch_table.get(kind)
        try:
            reduced = reduce(thing) if reduce else thing.__reduce_ex__(5)
        except Exception as error:
            raise UnknownState(f"a native {kind.__name__}") from error
        if isinstance(reduced, str):
            wrapped = getattr(thing, "__wrapped__", None)
            return getattr(thing, "__module__", None), reduced, wrapped
        # The fourth and fifth values iterate over a list's or a dict's items.
        items = [list(iterator or ()) for iterator in reduced[3:5]]
        return reduced[:3], items, file
