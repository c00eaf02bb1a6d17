"""Finds out whether reading a sample sets the state of a global generator, rather than only drawing from it.

Code that gives an image and its mask the same crop seeds a generator, or rewinds it, between the two. Another
thread's draw would then come between them. The call may go through any alias, helper or library, so names
tell nothing, and the state after a read tells nothing if the read puts it back. There are two ways to know:

- `ResetWatcher` sees the calls that really reach the three generators.
- `could_reset` covers the branches that did not run. It looks up the objects that the code refers to, and
  compares them with the generators' own methods.
"""

import ast
import contextlib
import functools
import inspect
import random
import sys
from collections.abc import Iterator
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch

from loadertune.analysis import source
from loadertune.analysis.effects import effects_of
from loadertune.trial.inspecting.sample_state import SampleState
from loadertune.trial.inspecting.variables import variables_of_function

_PYTHONS_GENERATOR = vars(random)["_inst"]
_NUMPYS_GENERATOR = vars(np.random.mtrand)["_rand"]
_GENERATORS = (_PYTHONS_GENERATOR, _NUMPYS_GENERATOR, torch.default_generator)
# These methods of the three generators set their state.
_SETTING_METHODS = {"seed", "manual_seed", "setstate", "set_state", "__setstate__"}
# These two are native functions, so there is no code in which to find the method that they call.
_NUMPYS_SETTERS = (np.random.seed, vars(np.random).get("set_bit_generator", np.random.seed))
_LIBRARY_DEPTH = 3  # Calls are followed this many functions deep into a library.


def sets_a_generator(function: Any) -> bool:
    """Returns True for a function that seeds or restores the global RNG of Python, NumPy or torch."""
    if isinstance(function, functools.partial):
        return sets_a_generator(function.func)
    if any(function is setter for setter in _NUMPYS_SETTERS):
        return True
    if not inspect.isroutine(function):
        return False
    owner = getattr(function, "__self__", None)
    is_global = any(owner is generator for generator in _GENERATORS)
    return is_global and function.__name__ in _SETTING_METHODS


class ResetWatcher:
    """Notes whether code seeds or rewinds a global generator.

    Run the code inside `watching()`, under a profiler that passes each native call to `note_native_call`.
    """

    def __init__(self) -> None:
        self.saw_a_reset = False

    def note_native_call(self, called: Any) -> None:
        """Records whether this C function, which was just called, seeds or restores a global RNG."""
        if sets_a_generator(called):
            self.saw_a_reset = True

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        """Within the block, detects seeding or restoring of NumPy's and torch's RNGs that a profiler misses.

        A profiler sees none of NumPy's calls. So NumPy's global generator gets a bit generator that reports
        when its state is set. The usual one comes back afterwards, with the state that has been reached.
        """
        usual_bits = _NUMPYS_GENERATOR._bit_generator
        state = np.random.get_state(legacy=False)
        reporting_class = self._reporting_subclass_of(type(usual_bits))
        reporting_bits = reporting_class()
        saw_one_earlier = self.saw_a_reset  # Our own `set_state` just below must not count.
        _NUMPYS_GENERATOR.__init__(reporting_bits)
        np.random.set_state(state)
        self.saw_a_reset = saw_one_earlier
        torchs_seed = torch.initial_seed()
        try:
            yield
        finally:
            if _NUMPYS_GENERATOR._bit_generator is reporting_bits:
                state = np.random.get_state(legacy=False)
            else:
                self.saw_a_reset = True  # The code has put in another bit generator.
            _NUMPYS_GENERATOR.__init__(usual_bits)
            np.random.set_state(state)
            if torch.initial_seed() != torchs_seed:
                self.saw_a_reset = True  # Native code may seed torch without any call that a profiler sees.

    def _reporting_subclass_of(self, kind: Any) -> Any:
        """Returns a subclass of a NumPy bit generator that records a reset whenever its state is set."""

        def set_state(bits: Any, state: Any) -> None:
            """Records a reset, and then sets the bit generator's state as usual."""
            self.saw_a_reset = True
            kind.state.__set__(bits, state)

        def seed(bits: Any, value: Any) -> None:
            """Records a reset, and then seeds the bit generator as usual."""
            self.saw_a_reset = True
            kind._legacy_seeding(bits, value)

        members = {"state": property(kind.state.__get__, set_state), "_legacy_seeding": seed}
        return type(kind.__name__, (kind,), members)  # A saved state holds the name of its class.


def could_reset(state: SampleState, ran: set[CodeType]) -> bool:
    """Returns True if some branch of the code that loads a sample could seed or restore a global RNG.

    Such code is unsafe on threads. `ran` has the code that was seen to run. A library's function counts only
    if it never ran, since many of them seed only when given a seed.
    """
    if any(sets_a_generator(thing) for thing in state.objects):
        return True
    # The search goes one call deeper in each round. `level` has the functions to look at in this round.
    level = set(state.users_functions)
    level.update(method for name, method in state.methods if name in state.names)
    level.update(thing for thing in state.objects if isinstance(thing, FunctionType))
    done: set[FunctionType] = set()
    for _ in range(1 + _LIBRARY_DEPTH):
        done |= level
        found: set[FunctionType] = set()
        for function in level:
            is_the_users = function in state.users_functions
            if function.__code__ in ran and not is_the_users:
                continue
            for value in _values_used_by(function, state):
                if sets_a_generator(value):
                    return True
                found.update(_functions_behind(value))
        level = found - done
    return False


def _functions_behind(value: Any) -> list[FunctionType]:
    """Returns the function that a call of the value runs, and the one that it decorates."""
    if isinstance(value, MethodType):
        value = value.__func__
    if not isinstance(value, FunctionType):
        return []
    return [value, *_functions_behind(vars(value).get("__wrapped__"))]


def _values_used_by(function: FunctionType, state: SampleState) -> Iterator[Any]:
    """Yields the present values of a function's variables, and of its dotted names such as `npr.seed`."""
    scope: dict[str, list[Any]] = {}  # This has the values that each name may stand for.
    for variable in variables_of_function(function):
        scope.setdefault(variable.label, []).append(variable.value())
    code = function.__code__
    if code.co_argcount > 0:
        scope[code.co_varnames[0]] = _owners_of(function, state)
    _add_local_aliases(code, scope)

    for values in scope.values():
        yield from values
    for read in effects_of(function).reads:
        if read.scope == "attribute":
            yield from _look_up(f"{read.owner}.{read.name}", scope)


def _owners_of(function: FunctionType, state: SampleState) -> list[Any]:
    """Returns the objects in the dataset that have this function as a method."""
    owning_classes = set()
    for kind in set(map(type, state.objects)):
        for base in kind.__mro__:
            if any(member is function for member in vars(base).values()):
                owning_classes.add(kind)
    return [thing for thing in state.objects if type(thing) in owning_classes]


def _add_local_aliases(code: CodeType, scope: dict[str, list[Any]]) -> None:
    """Adds to `scope` what a function imports, and its aliases such as `rng` after `rng = np.random`."""
    for definition in source.definitions_of(code):
        for node in ast.walk(definition):
            match node:
                case ast.Import(names=aliases):
                    for alias in aliases:
                        module = alias.name
                        if not alias.asname:
                            module, _, _ = alias.name.partition(".")  # `import a.b` defines only `a`.
                        scope[alias.asname or module] = [sys.modules.get(module)]
                case ast.ImportFrom(module=str(module), names=aliases, level=0):
                    for alias in aliases:
                        imported = _attribute(sys.modules.get(module), alias.name)
                        scope[alias.asname or alias.name] = [imported]
                case ast.Assign(targets=[ast.Name(id=name)], value=ast.Name() | ast.Attribute() as value):
                    assigned_values = _look_up(ast.unparse(value), scope)
                    scope[name] = scope.get(name, []) + assigned_values


def _look_up(dotted_name: str, scope: dict[str, list[Any]]) -> list[Any]:
    """Returns the objects that a name such as `np.random.seed` may stand for in this scope."""
    variable, *names = dotted_name.split(".")
    values = scope.get(variable, [])
    for name in names:
        values = [_attribute(value, name) for value in values if value is not None]
    return values


def _attribute(owner: Any, name: str) -> Any:
    """Returns an object's attribute, or None if it has none. It runs no property and no lazy import."""
    if any(owner is generator for generator in _GENERATORS):
        return getattr(owner, name, None)
    if isinstance(owner, ModuleType):
        return vars(owner).get(name)
    return inspect.getattr_static(owner, name, None)
