"""Follows the calls in some blocks of code, and gathers every write to what samples depend on.

No branch is left out, since another flag or a later epoch may take it. A call goes to the function that its
expression stands for, with the guesses for its arguments. Where that cannot be told, it goes to every
function of that name. A library's function is entered only if it is a method of an object in the dataset.
"""

import ast
import functools
import inspect
import itertools
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from types import FunctionType, MethodType, ModuleType
from typing import Any

import torch

from loadertune.analysis.effects import attributes_set_by, effects_of
from loadertune.analysis.source import parameters_of
from loadertune.trial.changes.blocks import Block, Definition, Place, definitions_of
from loadertune.trial.changes.guesses import NEW, STRANGER, UNKNOWN, FutureObject, Guess, attribute_of, either
from loadertune.trial.changes.used_state import UsedState, is_the_users
from loadertune.trial.changes.writes import Write, may_be_own, writes_in
from loadertune.trial.inspecting.sample_state import methods_of
from loadertune.trial.inspecting.variables import is_the_users_class

_parameters_of = functools.cache(parameters_of)

_MOST_VARIANTS = 4  # After so many searches of one function, its arguments are told apart only coarsely.
_MOST_LIBRARY_DEPTH = 3
_MOST_OF_A_CLASS = 8  # A method is searched for this many of the objects that have it.


@dataclass(frozen=True)
class _Call:
    """A call in a block, or an assignment that runs a property's setter."""

    block: Block
    line: int
    arguments: tuple[Guess, ...] = ()
    keywords: tuple[tuple[str, Guess], ...] = ()
    is_certain: bool = True

    @property
    def given(self) -> list[Guess]:
        """The guesses for all the arguments, by position or by keyword."""
        return [*self.arguments, *dict(self.keywords).values()]

    @property
    def place(self) -> Place:
        """The file and line to report for this call. Inside the dataset's methods, it is their caller's."""
        return self.block.entered_at or (self.block.file, self.line)


class WriteSearch:
    """Finds the writes to what samples depend on, in some code and in all the functions that it calls.

    To *enter* a function is to queue its body to be searched, with guesses for its arguments. `by_name` has
    the functions to which a call may go if we cannot tell what its expression stands for.
    """

    def __init__(self, used: UsedState, by_name: Mapping[str, list[Definition]]) -> None:
        self._used = used
        self._by_name = by_name
        self._waiting: list[Block] = []
        self._found: list[Write] = []
        self._searched: set[object] = set()
        self._file_reaches_dataset: dict[str, bool] = {}
        self._variants: Counter[ast.AST] = Counter()  # This counts how often each function has been entered.
        # For each class, this has a few of its objects that samples depend on.
        self.examples: dict[type, list[Any]] = defaultdict(list)
        for thing in used.objects:
            if len(self.examples[type(thing)]) < _MOST_OF_A_CLASS:
                self.examples[type(thing)].append(thing)
        # The dataset's methods are entered only through its objects, so that `self` is known.
        self._own_methods = {_place_of(function) for _, function in used.state.methods}

    def from_blocks(self, blocks: list[Block]) -> list[Write]:
        """Returns the statements in this code, and in all that it calls, that change the dataset's state.

        Only state that samples depend on counts. Workers would miss such a change, since each has a copy.
        """
        self._waiting += blocks
        return self._search_queued_blocks()

    def from_function(self, function: FunctionType, owner: Any = None) -> list[Write]:
        """Returns the statements in a function, and in all that it calls, that change what samples depend on.

        Its arguments are taken to be unrelated to the dataset. It may be a method of `owner`.
        """
        place = _place_of(function)
        caller = Block(function.__code__.co_filename, (), {}, entered_at=place)
        call = _Call(caller, function.__code__.co_firstlineno)
        receiver = None
        if owner is not None:
            receiver = Guess((owner,))
        self._enter_function(function, call, receiver)
        return self._search_queued_blocks()

    def _search_queued_blocks(self) -> list[Write]:
        """Returns the writes to the dataset's state in the queued code and its callees, and then resets."""
        for block in self._waiting:  # The list grows as calls are followed.
            self._found += writes_in(block, self._used)
            for node in block.nodes:
                if isinstance(node, ast.Call):
                    self._follow_call(node, block)
                if isinstance(node, ast.expr):
                    self._follow_setters(node, block)
        found = self._found
        self._waiting = []
        self._found = []
        self._searched.clear()
        self._variants.clear()
        return found

    def _follow_call(self, node: ast.Call, block: Block) -> None:
        """Queues the functions that a call may run, to be searched for writes to the dataset's state.

        If the callee is uncertain, it also queues the functions and methods that have the called name.
        """
        guess = block.scope.guess
        keywords = []
        for keyword in node.keywords:
            if keyword.arg:  # `**options` has no name.
                keywords.append((keyword.arg, guess(keyword.value)))
        arguments = [guess(argument) for argument in node.args]
        call = _Call(block, node.lineno, tuple(arguments), tuple(keywords))
        callee = guess(node.func)
        for thing in callee.objects:
            self._enter(thing, call)
        self._follow_call_through_a_class(node, call)
        is_fully_known = callee.objects and not callee.inside and not callee.is_unknown
        if is_fully_known:
            return
        match node.func:
            case ast.Attribute(value=receiver, attr=name):
                if may_be_own(guess(receiver), block, self._used):
                    self._enter_own_methods(name, list(self.examples), call)
                self._enter_by_name(name, call, guess(receiver).as_future_object())
            case ast.Name(id=name):
                self._enter_by_name(name, call, None)
            case ast.Call(func=ast.Name(id="getattr"), args=[receiver, *_]):
                kinds = [type(thing) for thing in guess(receiver).objects if self._used.is_own(thing)]
                self._enter_own_methods(None, kinds, call)

    def _follow_call_through_a_class(self, node: ast.Call, call: _Call) -> None:
        """Queues a library's method that is called through its class, as in `Index.load(index, rows)`.

        It treats that as `index.load(rows)`, since a library's method is searched only on the dataset's
        objects.
        """
        if not isinstance(node.func, ast.Attribute) or not call.arguments:
            return
        name = node.func.attr
        receiver = call.arguments[0]
        call = replace(call, arguments=call.arguments[1:])
        for kind in call.block.scope.guess(node.func.value).objects:
            if not isinstance(kind, type) or is_the_users_class(kind):
                continue
            method = inspect.getattr_static(kind, name, None)
            if not isinstance(method, FunctionType):
                continue
            for thing in receiver.objects:
                if self._used.is_own(thing):
                    self._enter(MethodType(method, thing), call)
            if self._may_be_inside_the_dataset(receiver):
                subclasses = [own for own in self.examples if kind in own.__mro__]
                self._enter_own_methods(name, subclasses, call)

    def _may_be_inside_the_dataset(self, guess: Guess) -> bool:
        """Returns True if the value came out of an object that holds state which samples depend on."""
        return any(self._used.leads_to_used_state(holder) for holder in guess.inside)

    def _may_be_the_datasets(self, guess: Guess) -> bool:
        """Returns True if the value may be the dataset, or an object of which its workers have copies."""
        return any(self._used.is_own(thing) for thing in guess.objects)

    def _follow_setters(self, node: ast.expr, block: Block) -> None:
        """Queues the property setter or `__setitem__` that this assignment target runs, to be searched."""
        if isinstance(node, ast.Subscript) and isinstance(node.ctx, ast.Store):
            container = block.scope.guess(node.value)
            for method in attribute_of(container, "__setitem__").objects:
                self._enter(method, _Call(block, node.lineno))
        for owner, name in attributes_set_by(node):
            guess = block.scope.guess(owner)
            call = _Call(block, node.lineno)
            for thing in guess.objects:
                self._enter_setter(thing, name, call)
            if name and may_be_own(guess, block, self._used):
                for things in self.examples.values():
                    self._enter_setter(things[0], name, replace(call, is_certain=False))

    def _enter_setter(self, thing: Any, name: str | None, call: _Call) -> None:
        """Queues the setter of this property to be searched for writes, or all setters if `name` is None."""
        kind: type = type(thing)
        for property_name, setter in property_setters_of(kind):
            if name in (property_name, None):
                self._enter_function(setter, call, Guess((thing,)))

    def _enter_own_methods(self, name: str | None, kinds: list[type], call: _Call) -> None:
        """Queues the methods of this name, on the dataset's objects of these classes, to search for writes.

        `name` is None if the code computes it. Then all the public methods that the user wrote are queued.
        """
        call = replace(call, is_certain=False)
        for kind in kinds:
            methods = _methods_of(kind)
            functions = methods.get(name, []) if name else _public_among(methods)
            examples = self.examples.get(kind, ())
            for function, thing in itertools.product(functions, examples):
                self._enter(MethodType(function, thing), call)

    def _enter_by_name(self, name: str, call: _Call, receiver: Guess | None) -> None:
        """Queues each of the user's functions with this name to be searched, since the callee is unknown.

        A function is skipped if it can reach the dataset neither through its arguments nor through its
        variables.
        """
        # The dataset's own methods reach its parts through `self`, so their other calls do not matter.
        if call.block.entered_at or name == "__init__":
            return
        given = either([receiver or NEW, *call.given])
        arguments_reach_dataset = self._coarse(given) is not NEW
        for definition in self._by_name.get(name, ()):
            if not arguments_reach_dataset and not self._variables_reach_dataset(definition, call.block):
                continue
            if _place_of_definition(definition) in self._own_methods:
                continue
            if definition.file == call.block.file:
                # It may be an inner function, which sees the variables of the block that calls it.
                variables = {**definition.outer_variables, **call.block.variables}
                definition = replace(definition, outer_variables=variables)
            takes_its_object = definition.positional_parameters[:1] in (["self"], ["cls"])
            first_argument = receiver if takes_its_object else None
            self._enter_definition(definition, call, first_argument)

    def _variables_reach_dataset(self, definition: Definition, caller: Block) -> bool:
        """Returns True if a function could reach the dataset's state through globals or enclosing variables.

        That is assumed if it is in the same file as a caller without parameters, such as the training loop.
        """
        if definition.file not in self._file_reaches_dataset:
            is_read_there = any(file == definition.file for file, _ in self._used.globals)
            values = list(definition.outer_variables.values())
            is_reachable = is_read_there or any(self._reaches_dataset(value) for value in values)
            self._file_reaches_dataset[definition.file] = is_reachable
        is_beside_the_loop = definition.file == caller.file and not caller.arguments
        return is_beside_the_loop or self._file_reaches_dataset[definition.file]

    def _reaches_dataset(self, value: Any) -> bool:
        """Returns True if code that holds this value could use it to change state that samples depend on."""
        if issubclass(type(value), ModuleType | type):
            is_the_users_own = not issubclass(type(value), type) or is_the_users_class(value)
            return is_the_users_own and bool(self._used.attributes_read(value))
        return self._used.leads_to_used_state(value)

    def _enter(self, callee: Any, call: _Call) -> None:
        """Queues the code behind a function, class or callable, to search it for writes to the dataset."""
        if isinstance(callee, functools.partial):
            given = tuple(Guess((argument,)) for argument in callee.args)
            keywords = tuple((name, Guess((value,))) for name, value in callee.keywords.items())
            call = replace(call, arguments=given + call.arguments, keywords=keywords + call.keywords)
            self._enter(callee.func, call)
        elif isinstance(callee, MethodType):
            if not self._is_judged_elsewhere(callee):
                self._enter_function(callee.__func__, call, Guess((callee.__self__,)))
        elif isinstance(callee, FunctionType):
            if callee not in self._used.state.users_functions:
                self._enter_function(callee, call, None)
        elif isinstance(callee, type):
            if is_the_users_class(callee):
                new_object = either(call.given).as_future_object()
                self._enter_function(inspect.getattr_static(callee, "__init__"), call, new_object)
        elif callable(callee) and is_the_users_class(type(callee)):
            name = "forward" if isinstance(callee, torch.nn.Module) else "__call__"
            for method in attribute_of(Guess((callee,)), name).objects:
                if isinstance(method, MethodType):
                    self._enter(method, call)

    def _is_judged_elsewhere(self, method: MethodType) -> bool:
        """Returns True for the dataset's `set_epoch`, and for its methods that run as a sample is read.

        The data checks run those methods and judge what they write, so this search leaves them out.
        """
        owner = method.__self__
        name = getattr(method, "__name__", "")
        return self._used.is_own(owner) and (name == "set_epoch" or self._used.is_reading(owner, name))

    def _enter_function(self, function: Any, call: _Call, receiver: Guess | None) -> None:
        """Queues a function to be searched for writes to the dataset. `receiver` is what `self` may be.

        A library's function is queued only if it is a method of one of the dataset's objects, and only a few
        calls deep.
        """
        while isinstance(function, FunctionType) and "__wrapped__" in vars(function):
            function = vars(function)["__wrapped__"]
        if not isinstance(function, FunctionType):
            return
        is_own_method = receiver is not None and self._may_be_the_datasets(receiver)
        library_depth = call.block.library_depth
        if not is_the_users(function):
            library_depth += 1
            is_torchs = function.__module__ == torch.nn.Module.__module__
            if not is_own_method or is_torchs or library_depth > _MOST_LIBRARY_DEPTH:
                return
        if is_own_method:
            caller = replace(call.block, entered_at=call.place, library_depth=library_depth)
            call = replace(call, block=caller)
        definitions = definitions_of(function)
        for definition in definitions:
            self._enter_definition(definition, call, receiver)
        if is_own_method and receiver and not definitions:
            self._search_bytecode(function, call, receiver)

    def _enter_definition(self, definition: Definition, call: _Call, receiver: Guess | None) -> None:
        """Queues a function's body to be searched for writes to the dataset, with this call's arguments.

        It does nothing if an equivalent call was searched. A function that has been searched often gets ever
        vaguer arguments, so that the search comes to an end.
        """
        caller = call.block
        arguments = _arguments_by_parameter(definition, call, receiver)
        variants = self._variants[definition.node]
        is_given_the_dataset = self._may_be_the_datasets(either(arguments.values()))
        if variants >= 2 * _MOST_VARIANTS and not is_given_the_dataset:
            # One last search, in which any argument may be anything, stands for all the further calls.
            arguments = dict.fromkeys(arguments, UNKNOWN)
            if "self" in arguments:
                arguments["self"] = STRANGER
        elif variants >= _MOST_VARIANTS:
            arguments = {name: self._coarse(guess) for name, guess in arguments.items()}

        is_certain = call.is_certain and caller.is_certain
        values = frozenset((name, self._what_matters_in(guess)) for name, guess in arguments.items())
        key = definition.node, values, caller.within_epochs, caller.entered_at is None, is_certain
        if key in self._searched:
            return
        self._searched.add(key)
        self._variants[definition.node] += 1
        block = replace(
            definition.block(arguments),
            within_epochs=caller.within_epochs,
            entered_at=caller.entered_at,
            is_certain=is_certain,
            library_depth=caller.library_depth,
        )
        self._waiting.append(block)

    def _coarse(self, guess: Guess) -> Guess:
        """Reduces what an argument may be to whether it is the dataset's, may lead to it, or is unrelated.

        An unrelated one gives `NEW`. With so few cases, a function need not be searched again for every call.
        """
        own = [thing for thing in guess.objects if self._used.is_own(thing)]
        if own:
            return Guess((own[0],))
        parts = guess.any_part()
        if not parts.is_unknown and not self._may_be_inside_the_dataset(parts):
            return NEW
        if guess.is_unknown or guess.inside:
            return UNKNOWN
        return STRANGER

    def _what_matters_in(self, guess: Guess) -> object:
        """Returns a key that is equal for two arguments with which a function makes the same writes."""
        kept: set[object] = set()
        for thing in guess.objects:
            if isinstance(thing, FutureObject):
                original = None
                if thing.original:
                    original = self._what_matters_in(thing.original)
                kept.add((self._what_matters_in(thing.parts), original, thing.kind))
            elif self._used.leads_to_used_state(thing) or isinstance(thing, type | FunctionType | ModuleType):
                kept.add(id(thing))
            else:
                kept.add(type(thing))
        return frozenset(kept), self._may_be_inside_the_dataset(guess), guess.is_unknown

    def _search_bytecode(self, method: FunctionType, call: _Call, receiver: Guess) -> None:
        """Queues a method without source, such as a notebook's, to be searched for writes to the dataset.

        What is searched is a stand-in, whose statements are made from the method's bytecode.
        """
        key = method, call.place
        if key in self._searched or not method.__code__.co_argcount:
            return
        self._searched.add(key)
        # Each effect is written as a statement, which is then searched as any other.
        lines = list(_statements_like(method))
        body = ast.parse("\n".join(lines)).body
        arguments = {method.__code__.co_varnames[0]: receiver}
        file = method.__code__.co_filename
        block = replace(call.block, file=file, code=tuple(body), variables={}, arguments=arguments)
        self._waiting.append(replace(block, is_top_level=False, is_certain=call.is_certain))


def _arguments_by_parameter(definition: Definition, call: _Call, receiver: Guess | None) -> dict[str, Guess]:
    """Returns what each parameter may be in this call. One not given is `NEW`, unrelated to the dataset."""
    positional = call.arguments
    if receiver is not None:
        positional = (receiver, *call.arguments)
    arguments = dict.fromkeys(_parameters_of(definition.node), NEW)
    for collecting in (definition.node.args.vararg, definition.node.args.kwarg):
        if collecting:
            arguments[collecting.arg] = either(call.given).as_future_object()  # `*args` may hold any of them.
    arguments.update(zip(definition.positional_parameters, positional, strict=False))
    for name, guess in call.keywords:
        if name in arguments:
            arguments[name] = guess
    return arguments


def _statements_like(method: FunctionType) -> Iterator[str]:
    """Yields lines of Python that write and call whatever a method's bytecode may write and call."""
    effects = effects_of(method)
    for assignment in effects.assignments:
        if assignment.scope == "attribute" and assignment.owner:
            yield f"{assignment.owner}.{assignment.name} = None"
    for read in effects.reads:
        if read.scope != "attribute" or not read.owner or not read.variable.isidentifier():
            continue
        yield f"{read.owner}.{read.name}()"
        if effects.assigns_an_item:
            yield f"{read.owner}.{read.name}[key] = None"


@functools.cache
def property_setters_of(kind: type) -> list[tuple[str, FunctionType]]:
    """Returns the name and the setter of each writable property of a class and its bases."""
    setters = []
    for base in kind.__mro__:
        for name, member in vars(base).items():
            if isinstance(member, property) and isinstance(member.fset, FunctionType):
                setters.append((name, member.fset))
    return setters


@functools.cache
def _methods_of(kind: type) -> dict[str, list[FunctionType]]:
    """Returns a class's methods by their names, with those that they override."""
    methods = defaultdict(list)
    for name, function in methods_of(kind):
        methods[name].append(function)
    return dict(methods)


def _public_among(methods: dict[str, list[FunctionType]]) -> list[FunctionType]:
    """Returns the public methods that the user wrote."""
    public: list[FunctionType] = []
    for name, functions in methods.items():
        if not name.startswith("_"):
            public += filter(is_the_users, functions)
    return public


def _place_of(function: FunctionType) -> Place:
    """Returns the file and the line at which a function's code begins."""
    return function.__code__.co_filename, function.__code__.co_firstlineno


def _place_of_definition(definition: Definition) -> Place:
    """Returns the place that `_place_of` gives for this function, which is its first decorator's if any."""
    decorators = getattr(definition.node, "decorator_list", [])
    first = decorators[0] if decorators else definition.node
    return definition.file, first.lineno
