"""Collects the pieces of a generated module, and joins them into source that a person could have written.

Every module has `make()`, which returns a DataLoader without workers, and `train(loader, step)`, which is the
training code. A sample is a dict. It has a `row` and a `label`, unless it is a packed block of `tokens`. A
random draw is always in the field `noise`.
"""

import re
import textwrap
from dataclasses import dataclass, field

EPOCHS = 3

_STANDARD_MODULES = (
    "collections",
    "functools",
    "itertools",
    "logging",
    "math",
    "multiprocessing",
    "os",
    "pathlib",
    "pickle",
    "random",
    "tempfile",
    "time",
    "types",
    "zlib",
)
_OTHER_IMPORTS = {"np": "import numpy as np", "torch": "import torch"}
_DATA_NAMES = (
    "ConcatDataset",
    "DataLoader",
    "Dataset",
    "IterableDataset",
    "Subset",
    "default_collate",
    "get_worker_info",
)
# A module gets each of these lines only if it uses the name.
_SHARED_NAMES = {
    "FOLDER": "FOLDER = pathlib.Path(__file__).parent",
    "logger": "logger = logging.getLogger(__name__)",
}
_STACK_ARRAYS = """
def stack(samples):
    return {name: np.array([sample[name] for sample in samples]) for name in samples[0]}
"""
LABELS = {
    "labels in no order": "zlib.crc32(str(row).encode()) % CLASSES",
    "labels sorted by class": "row * CLASSES // ROWS",
    "labels in rotation": "row % CLASSES",
}


def code(text: str) -> str:
    """Returns a piece of code from a triple-quoted string, without its indentation and outer blank lines."""
    return textwrap.dedent(text).strip("\n").rstrip()


def block(heading: str, *body: str, gap: str = "\n") -> str:
    """Returns the source of a compound statement, such as a function, with its body indented under `heading`.

    Empty pieces of the body are left out. `gap` goes between the others.
    """
    pieces = [code(piece) for piece in body if piece]
    return heading + "\n" + textwrap.indent(gap.join(pieces), "    ")


def class_block(heading: str, *members: str) -> str:
    """Returns the source of a class, with an empty line between its members."""
    return block(heading, *members, gap="\n\n")


def mentions(text: str, name: str) -> bool:
    """Returns True if the code uses this name by itself, and not as an attribute or a key."""
    return re.search(rf'(?<![\w."$]){name}\b', text) is not None


@dataclass
class Draft:
    """A generated module that is being written. Each list holds pieces of source for one place in it."""

    rows: int
    batch_size: int
    labels: str  # This is a key of LABELS.
    stacks_arrays: bool  # True if batches hold NumPy arrays, and not tensors.
    shuffles: bool = False  # True if the DataLoader has `shuffle=True`.
    stream: str = ""  # This is the body of `__iter__`. A map-style dataset has none.

    constants: list[str] = field(default_factory=list)
    definitions: list[str] = field(default_factory=list)  # These come before the dataset's class.
    before_reading: list[str] = field(default_factory=list)  # These begin the function that reads a row.

    # These lines and methods belong to the dataset's class.
    class_attributes: list[str] = field(default_factory=list)
    init: list[str] = field(default_factory=list)
    sample_steps: list[str] = field(default_factory=list)
    methods: list[str] = field(default_factory=list)

    # These belong to the collate function. Its owner is "module", "dataset" or "object".
    collate_owner: str = "module"
    collate_init: list[str] = field(default_factory=list)
    collate_methods: list[str] = field(default_factory=list)
    before_stacking: list[str] = field(default_factory=list)
    after_stacking: list[str] = field(default_factory=list)

    # These belong to `make()`. If its lines wrap the dataset, `path_to_rows` leads from the loader to it.
    before_building: list[str] = field(default_factory=list)
    after_building: list[str] = field(default_factory=list)
    path_to_rows: str = "dataset"
    worker_init: list[str] = field(default_factory=list)

    # These belong to the training code.
    training_functions: list[str] = field(default_factory=list)
    before_epoch: list[str] = field(default_factory=list)
    after_epoch: list[str] = field(default_factory=list)

    def define(self, *definitions: str) -> None:
        """Adds top-level code, unless another ingredient has added the same."""
        for definition in definitions:
            if code(definition) not in self.definitions:
                self.definitions.append(code(definition))

    def text(self) -> str:
        """Returns the module's whole source, with only the imports and shared names that it uses."""
        parts = [self._read_function(), *self.definitions, self._dataset_class()]
        if self.stacks_arrays:
            parts.append(code(_STACK_ARRAYS))
        parts += self._collate_definitions()
        if self.worker_init:
            parts.append(block("def init_worker(worker_id):", *self.worker_init))
        parts += [self._make_function(), *self.training_functions, self._train_function()]
        body = "\n\n\n".join(parts)

        constants = [f"ROWS = {self.rows}", "CLASSES = 8", f"EPOCHS = {EPOCHS}", *self.constants]
        used = "\n".join([*constants, body])
        shared = [line for name, line in _SHARED_NAMES.items() if mentions(used, name)]
        top = "\n".join([*shared, *constants])
        imports = _imports_for(f"{top}\n{body}")
        return f"{imports}\n\n{top}\n\n\n{body}\n"

    def _read_function(self) -> str:
        """Returns the source of `read(row)`, which makes a sample before any behaviour changes it."""
        result = f'return {{"row": row, "label": {LABELS[self.labels]}}}'
        return block("def read(row):", *self.before_reading, result)

    def _dataset_class(self) -> str:
        """Returns the source of the dataset class `Rows`, which is either a stream or map-style."""
        members = ["\n".join(self.class_attributes)]
        if self.init:
            members.append(block("def __init__(self):", *self.init))
        loading = ("sample = read(row)", *self.sample_steps, "return sample")
        if self.stream:
            heading = "class Rows(IterableDataset):"
            members.append(block("def __iter__(self):", self.stream))
            members.append(block("def load(self, row):", *loading))
        else:
            heading = "class Rows(Dataset):"
            members.append(block("def __len__(self):", "return ROWS"))
            members.append(block("def __getitem__(self, row):", *loading))
        members += self.methods
        if self.collate_owner == "dataset" and self._has_own_collate:
            members.append(self._collate_function("def collate(self, samples):"))
        return class_block(heading, *members)

    @property
    def _has_own_collate(self) -> bool:
        return bool(self.before_stacking or self.after_stacking)

    def _collate_function(self, heading: str) -> str:
        """Returns the source of the collate function or method, whose `def` line is `heading`."""
        stack = "stack" if self.stacks_arrays else "default_collate"
        stacking = f"batch = {stack}(samples)"
        return block(heading, *self.before_stacking, stacking, *self.after_stacking, "return batch")

    def _collate_definitions(self) -> list[str]:
        """Returns the source of the top-level collate function or class, if the module needs one."""
        if not self._has_own_collate or self.collate_owner == "dataset":
            return []
        if self.collate_owner == "module":
            return [self._collate_function("def collate(samples):")]
        members = []
        if self.collate_init:
            members.append(block("def __init__(self):", *self.collate_init))
        members.append(self._collate_function("def __call__(self, samples):"))
        return [class_block("class Collator:", *members, *self.collate_methods)]

    def _make_function(self) -> str:
        """Returns the source of `make()`, which builds the dataset and a DataLoader without workers."""
        arguments = ["dataset", f"batch_size={self.batch_size}"]
        if self.shuffles:
            arguments.append("shuffle=True")
        if self._has_own_collate:
            functions = {"module": "collate", "dataset": "dataset.collate", "object": "Collator()"}
            arguments.append(f"collate_fn={functions[self.collate_owner]}")
        elif self.stacks_arrays:
            arguments.append("collate_fn=stack")
        if self.worker_init:
            arguments.append("worker_init_fn=init_worker")
        result = f"return DataLoader({', '.join(arguments)})"
        return block("def make():", *self.before_building, "dataset = Rows()", *self.after_building, result)

    def _train_function(self) -> str:
        """Returns the source of `train(loader, step)`, which returns any history that its epochs record."""
        batches = block("for batch in loader:", "step(epoch, batch)")
        epochs = block("for epoch in range(EPOCHS):", *self.before_epoch, batches, *self.after_epoch)
        if not mentions(epochs, "history"):
            return block("def train(loader, step):", epochs)
        return block("def train(loader, step):", "history = []", epochs, "return history")


def _imports_for(text: str) -> str:
    """Returns the import statements for the modules and torch names that this source mentions."""
    standard = [f"import {name}" for name in _STANDARD_MODULES if mentions(text, name)]
    others = [line for name, line in _OTHER_IMPORTS.items() if mentions(text, name)]
    data_names = [name for name in _DATA_NAMES if mentions(text, name)]
    others.append(f"from torch.utils.data import {', '.join(data_names)}")
    return "\n".join([*standard, "", *others]).lstrip()
