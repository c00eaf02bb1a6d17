"""Lists the places where a generated dataset's state can live, such as an attribute, a global or a file.

Such a place is called a home. Each home has a function that writes a behaviour's variables and functions into
the draft of the module, and returns how other code can reach them. `install` then adds the calls to those
functions from the dataset, the collate function, the `worker_init_fn` and the training code.
"""

import re
import string
from collections.abc import Callable
from dataclasses import dataclass, replace

from dataset_generator.behaviours import Behaviour
from dataset_generator.draft import Draft, block, class_block, code, mentions

PART_SHARE = 4  # The last part of a ConcatDataset holds one row in this many.


@dataclass(frozen=True)
class Function:
    """A function of the generated module, before it is known where its variables live."""

    name: str
    parameters: tuple[str, ...]
    body: str  # Its variables are still spelled `$name`.

    def source(self, spelling: str, first_lines: str = "", is_method: bool = False) -> str:
        """Returns the source of the function, with its variables written as `spelling`, such as "self.{}"."""
        parameters = ("self", *self.parameters) if is_method else self.parameters
        heading = f"def {self.name}({', '.join(parameters)}):"
        return block(heading, first_lines, spelled(self.body, spelling))

    @property
    def rebound(self) -> list[str]:
        """Returns the names of the state variables that the function assigns to."""
        return sorted(set(re.findall(r"\$(\w+) [-+]?= ", self.body)))

    def declaration(self, keyword: str, prefix: str = "") -> str:
        """Returns the `global` or `nonlocal` statement for the variables that it assigns to, if any."""
        if not self.rebound:
            return ""
        names = ", ".join(prefix + name for name in self.rebound)
        return f"{keyword} {names}"


@dataclass(frozen=True)
class Access:
    """The prefixes, such as "self.helper.", by which generated code reaches a behaviour's names."""

    from_loading: str  # Code in the dataset or in the collate function uses this prefix.
    from_outside: str  # Other code uses this one. `{root}` stands for the loader or for `get_worker_info()`.
    calls_itself: bool = False  # True if the home has already added the call for each sample.


def spelled(text: str, spelling: str) -> str:
    """Replaces each `$name` in the code. With the spelling "self.{}", `$cache` becomes `self.cache`."""
    names = {name: spelling.replace("{}", name) for name in re.findall(r"\$(\w+)", text)}
    return string.Template(text).substitute(names)


def _class_name(behaviour: Behaviour) -> str:
    """Returns a name for the class that holds the behaviour, such as "AddNoise" for "add_noise"."""
    return behaviour.function.title().replace("_", "")


def _assignments(behaviour: Behaviour, prefix: str = "") -> list[str]:
    """Returns a line of source for each of the behaviour's variables, which gives it its first value."""
    return [f"{prefix}{name} = {value}" for name, value in behaviour.state.items()]


def _methods(functions: list[Function], spelling: str = "self.{}") -> list[str]:
    """Returns the source of each function as a method."""
    return [function.source(spelling, is_method=True) for function in functions]


def _init(behaviour: Behaviour) -> str:
    """Returns the source of an `__init__` that sets the behaviour's variables, or "" if it has none."""
    if not behaviour.state:
        return ""
    return block("def __init__(self):", *_assignments(behaviour, "self."))


def _on_the_dataset(draft: Draft, path: str = "") -> Access:
    """Returns the prefixes for state that is on the dataset, or at the attribute path `path` under it."""
    return Access(f"self.{path}", f"{{root}}.{draft.path_to_rows}.{path}")


def attribute(draft: Draft, behaviour: Behaviour, functions: list[Function]) -> Access:
    """Writes the behaviour as attributes and methods of the generated dataset."""
    draft.init += _assignments(behaviour, "self.")
    draft.methods += _methods(functions)
    return _on_the_dataset(draft)


def inline_attribute(draft: Draft, behaviour: Behaviour, functions: list[Function]) -> Access:
    """Writes the state as attributes of the dataset, and the code for each sample into `__getitem__`."""
    others = [function for function in functions if function.name != behaviour.function]
    draft.sample_steps.append(spelled(behaviour.per_sample, "self.{}"))
    return replace(attribute(draft, behaviour, others), calls_itself=True)


def nested_object(draft: Draft, behaviour: Behaviour, functions: list[Function]) -> Access:
    """Writes the behaviour as a helper class, whose instance the dataset keeps at `self.context.helper`."""
    name = _class_name(behaviour)
    draft.define(class_block(f"class {name}:", _init(behaviour), *_methods(functions)))
    draft.init.append(f'self.context = types.SimpleNamespace(split="train", helper={name}())')
    return _on_the_dataset(draft, "context.helper.")


def object_with_slots(draft: Draft, behaviour: Behaviour, functions: list[Function]) -> Access:
    """Writes the behaviour as a helper class with `__slots__`, whose instance the dataset keeps in a dict."""
    name = _class_name(behaviour)
    slots = f"__slots__ = {tuple(behaviour.state)}".replace("'", '"')
    draft.define(class_block(f"class {name}:", slots, _init(behaviour), *_methods(functions)))
    draft.init.append(f'self.helpers = {{"train": {name}()}}')
    return _on_the_dataset(draft, 'helpers["train"].')


_COMPOSE = """
class Compose:
    def __init__(self, steps):
        self.steps = steps

    def __call__(self, sample):
        for step in self.steps:
            sample = step(sample)
        return sample
"""


def transform_in_a_list(draft: Draft, behaviour: Behaviour, functions: list[Function]) -> Access:
    """Writes the behaviour as a callable transform, which is the second step of the dataset's `Compose`."""
    name = _class_name(behaviour)
    call = replace(functions[0], name="__call__")
    methods = _methods([call, *functions[1:]])
    draft.define(_COMPOSE, class_block(f"class {name}:", _init(behaviour), *methods))
    draft.init.append(f"self.transform = Compose([dict, {name}()])")
    draft.sample_steps.append("sample = self.transform(sample)")
    return replace(_on_the_dataset(draft, "transform.steps[1]."), calls_itself=True)


def part_of_a_concat(draft: Draft, behaviour: Behaviour, functions: list[Function]) -> Access:
    """Writes the behaviour as a dataset wrapper that serves only the last rows of a ConcatDataset."""
    name = _class_name(behaviour)
    members = [
        block("def __init__(self, base):", "self.base = base", *_assignments(behaviour, "self.")),
        block("def __len__(self):", "return len(self.base)"),
        block("def __getitem__(self, index):", f"return self.{behaviour.function}(self.base[index])"),
    ]
    draft.define(class_block(f"class {name}(Dataset):", *members, *_methods(functions)))

    # Every sample of a batch needs the same fields, so the other part gets them too.
    padding = "default_fields(self.base[index])"
    first_rows = draft.rows - draft.rows // PART_SHARE
    draft.define(
        _default_fields(behaviour),
        class_block(
            "class Plain(Dataset):",
            block("def __init__(self, base):", "self.base = base"),
            block("def __len__(self):", "return len(self.base)"),
            block("def __getitem__(self, index):", f"return {padding}"),
        ),
    )
    draft.after_building += [
        f"common = Subset(Plain(dataset), range({first_rows}))",
        f"special = Subset({name}(dataset), range({first_rows}, ROWS))",
        "dataset = ConcatDataset([common, special])",
    ]
    part = "dataset.datasets[1].dataset"
    draft.path_to_rows = f"{part}.base"
    return Access("", f"{{root}}.{part}.", calls_itself=True)


_DEFAULTS = {
    "features": "np.zeros(4, np.float32)",
    "padded": "np.zeros(6, np.int64)",
    "noise": 'float(sample["row"])',
}


def _default_fields(behaviour: Behaviour) -> str:
    """Returns the source of a function that gives a sample a placeholder for each field of the behaviour."""
    fields = sorted(set(re.findall(r'sample\["(\w+)"\] = ', behaviour.per_sample)))
    lines = [f'sample["{name}"] = {_DEFAULTS.get(name, "0")}' for name in fields]
    return block("def default_fields(sample):", *lines, "return sample")


def collate_object(draft: Draft, behaviour: Behaviour, functions: list[Function]) -> Access:
    """Writes the behaviour as attributes and methods of the callable object that is the `collate_fn`."""
    draft.collate_init += _assignments(behaviour, "self.")
    draft.collate_methods += _methods(functions)
    return Access("self.", "{root}.collate_fn.")


def module_global(draft: Draft, behaviour: Behaviour, functions: list[Function]) -> Access:
    """Writes the behaviour as global variables and top-level functions of the generated module."""
    if behaviour.state:
        draft.define("\n".join(_assignments(behaviour, "_")))
    for function in functions:
        declaration = function.declaration("global", prefix="_")
        draft.define(function.source("_{}", declaration))
    return Access("", "")


def class_attribute(draft: Draft, behaviour: Behaviour, functions: list[Function]) -> Access:
    """Writes the behaviour as class attributes and class methods of a helper class."""
    name = _class_name(behaviour)
    members = ["\n".join(_assignments(behaviour))]
    for function in functions:
        with_class = replace(function, parameters=("cls", *function.parameters))
        members.append("@classmethod\n" + with_class.source("cls.{}"))
    draft.define(class_block(f"class {name}:", *members))
    return Access(f"{name}.", f"{name}.")


def attribute_of_the_datasets_class(draft: Draft, behaviour: Behaviour, functions: list[Function]) -> Access:
    """Writes the state as attributes of the dataset's class, which the dataset's methods update there."""
    draft.class_attributes += _assignments(behaviour)
    draft.methods += _methods(functions, "Rows.{}")
    return _on_the_dataset(draft)


def closure(draft: Draft, behaviour: Behaviour, functions: list[Function]) -> Access:
    """Writes the state as local variables of a factory function.

    The dataset keeps the closures that it returns.
    """
    factory = f"new_{behaviour.function}"
    inner = [function.source("{}", function.declaration("nonlocal")) for function in functions]
    names = [function.name for function in functions]
    variables = "\n".join(_assignments(behaviour))
    return_line = "return " + ", ".join(names)
    draft.define(block(f"def {factory}():", variables, *inner, return_line, gap="\n\n"))
    targets = ", ".join(f"self.{name}" for name in names)
    draft.init.append(f"{targets} = {factory}()")
    return _on_the_dataset(draft)


def default_argument(draft: Draft, behaviour: Behaviour, functions: list[Function]) -> Access:
    """Writes the behaviour as one top-level function that keeps its state in mutable default arguments."""
    (function,) = functions
    if function.rebound:
        # An assignment to a parameter would not outlast the call, so the variables go into a dict.
        entries = ", ".join(f"'{name}': {value}" for name, value in behaviour.state.items())
        defaults = [f"memory={{{entries}}}"]
        spelling = "memory['{}']"
    else:
        defaults = [f"{name}={value}" for name, value in behaviour.state.items()]
        spelling = "{}"
    with_defaults = replace(function, parameters=(*function.parameters, *defaults))
    draft.define(with_defaults.source(spelling))
    return Access("", "")


# The pause stands for slow storage. It makes sure that workers lose each other's updates.
_STATE_FILE = (
    """
    def load_state():
        return pickle.loads((FOLDER / "state.pickle").read_bytes())
    """,
    """
    def save_state(state):
        partial = FOLDER / f"state.{os.getpid()}"
        partial.write_bytes(pickle.dumps(state))
        time.sleep(0.0001)
        partial.replace(FOLDER / "state.pickle")
    """,
)


def file(draft: Draft, behaviour: Behaviour, functions: list[Function]) -> Access:
    """Writes the behaviour as top-level functions that load and save their state in a pickle file."""
    draft.define(*_STATE_FILE)
    for function in functions:
        body = function.body
        changes_state = bool(function.rebound) or ".setdefault(" in body
        if changes_state:
            lines = body.splitlines()
            if lines[-1].startswith("return"):
                lines.insert(-1, "save_state(state)")
            else:
                lines.append("save_state(state)")
            body = "\n".join(lines)
        saving = replace(function, body=body)
        draft.define(saving.source('state["{}"]', first_lines="state = load_state()"))
    entries = ", ".join(f'"{name}": {value}' for name, value in behaviour.state.items())
    draft.before_building.append(f"save_state({{{entries}}})")
    return Access("", "")


@dataclass(frozen=True)
class Home:
    """A place where a behaviour's state can live, with the function that writes it there."""

    name: str
    place: Callable[[Draft, Behaviour, list[Function]], Access]
    weight: float
    # To reach this home, the collate function must belong to this owner: "module", "dataset" or "object".
    # With "", no collate function can reach the home.
    collate_owner: str = ""
    shows_variables: bool = False  # True if the training code reads the variables, and calls no function.


HOMES = (
    Home("an attribute", attribute, 2, "dataset", shows_variables=True),
    Home("an attribute that __getitem__ uses itself", inline_attribute, 3, shows_variables=True),
    Home("a nested object", nested_object, 2, "dataset", shows_variables=True),
    Home("an object with slots in a dict", object_with_slots, 1, "dataset"),
    Home("a transform in a list", transform_in_a_list, 2, shows_variables=True),
    Home("a part of a ConcatDataset", part_of_a_concat, 2, shows_variables=True),
    Home("the collate object", collate_object, 3, "object", shows_variables=True),
    Home("a global", module_global, 2, "module"),
    Home("a helper's class attribute", class_attribute, 1, "module", shows_variables=True),
    Home(
        "the dataset's class attribute", attribute_of_the_datasets_class, 1, "dataset", shows_variables=True
    ),
    Home("a closure", closure, 2, "dataset"),
    Home("a default argument", default_argument, 1.5, "module"),
    Home("a file", file, 3, "module"),
)


def can_hold(home: Home, behaviour: Behaviour, by_collate: bool) -> bool:
    """Returns True if the behaviour's state can live in this home, within reach of all the code that uses it.

    `by_collate` says that the collate function runs the code for each sample, and the dataset does not.
    """
    uses_collate = by_collate or bool(behaviour.per_batch)
    if uses_collate and not home.collate_owner:
        return False
    if home.place is collate_object:
        has_dataset_code = bool(behaviour.per_sample) and not by_collate
        return not has_dataset_code and not behaviour.per_worker
    if home.place is file:
        return behaviour.fits_in_a_file
    if home.place is default_argument:
        return bool(behaviour.state) and len(_functions(behaviour, home)) == 1
    needs_state = home.place in (closure, class_attribute, attribute_of_the_datasets_class, object_with_slots)
    return bool(behaviour.state) or not needs_state


def _functions(behaviour: Behaviour, home: Home) -> list[Function]:
    """Returns the behaviour's functions. The one for each sample comes first, if there is one."""
    functions = []
    if behaviour.per_sample:
        lines = [code(behaviour.per_sample), "return sample"]
        if mentions(behaviour.per_sample, "row"):
            lines.insert(0, 'row = sample["row"]')
        functions.append(Function(behaviour.function, ("sample",), "\n".join(lines)))
    if behaviour.per_batch:
        functions.append(Function("finish_batch", ("batch",), code(behaviour.per_batch)))
    if behaviour.per_worker:
        functions.append(Function(f"start_{behaviour.function}", ("worker_id",), behaviour.per_worker))
    if behaviour.setter:
        setter = behaviour.setter
        parameters = (setter.parameter,) if setter.parameter else ()
        functions.append(Function(setter.name, parameters, setter.body))
    if behaviour.read_back and not home.shows_variables:
        functions.append(Function("summary", (), f"return {behaviour.read_back}"))
    return functions


def install(draft: Draft, behaviour: Behaviour, home: Home, by_collate: bool) -> None:
    """Writes the behaviour into the draft module, with its state in `home`, and adds every call to it.

    `by_collate` says that the collate function runs the code for each sample, and the dataset does not.
    """
    if behaviour.preparation:
        draft.define(behaviour.preparation)
    draft.define(*behaviour.helpers)
    access = home.place(draft, behaviour, _functions(behaviour, home))
    from_training = access.from_outside.replace("{root}", "loader")

    if by_collate or behaviour.per_batch:
        draft.collate_owner = home.collate_owner
    if behaviour.per_sample and not access.calls_itself:
        call = f"{access.from_loading}{behaviour.function}(sample)"
        if by_collate:
            draft.before_stacking.append(f"samples = [{call} for sample in samples]")
        else:
            draft.sample_steps.append(f"sample = {call}")
    if behaviour.per_batch:
        draft.after_stacking.append(f"{access.from_loading}finish_batch(batch)")
    if behaviour.per_worker:
        from_worker = access.from_outside.replace("{root}", "get_worker_info()")
        draft.worker_init.append(f"{from_worker}start_{behaviour.function}(worker_id)")
    if behaviour.setter:
        setter = from_training + behaviour.setter.name
        draft.before_epoch.append(behaviour.setter.call.format(setter=setter))
    if behaviour.read_back:
        _add_read_back(draft, behaviour, home, from_training)
    if behaviour.main_process_read:
        _add_main_process_read(draft, behaviour.main_process_read)


def _add_read_back(draft: Draft, behaviour: Behaviour, home: Home, from_training: str) -> None:
    """Makes the generated training code record a summary of the behaviour's state after each epoch.

    `from_training` is the prefix by which the training code reaches that state.
    """
    if home.shows_variables:
        expression = spelled(behaviour.read_back, from_training + "{}")
    else:
        expression = f"{from_training}summary()"
    draft.training_functions.append(block("def epoch_statistics(loader):", f"return {expression}"))
    draft.after_epoch.append("history.append(epoch_statistics(loader))")


def _add_main_process_read(draft: Draft, when: str) -> None:
    """Makes the generated training process read one sample itself, "at the start" or "between epochs"."""
    log_line = 'logger.info("An example: %s", example)'
    if when == "at the start":
        draft.after_building += ["example = dataset[ROWS - 1]", log_line]
    else:
        draft.after_epoch += ["example = loader.dataset[ROWS - 1]", log_line]
