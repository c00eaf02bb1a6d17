"""Writes the `__iter__` of a generated stream, which splits, shuffles, cuts and packs its rows in some way.

`__iter__` starts from a list of items, which are rows or files. In the pieces of code here, `$items` stands
for that list, `worker` for the worker's id and `workers` for their number.
"""

import random
import string
from dataclasses import dataclass

from dataset_generator.draft import Draft, block, code

NO_WAITS = "GENERATED_DATASET_WITHOUT_WAITS"  # With this variable set, a long stream reads at full speed.

_WORKER_AND_COUNT = """
def worker_and_count():
    info = get_worker_info()
    if info is None:
        return 0, 1
    return info.id, info.num_workers
"""
_GET_WORKER_AND_COUNT = "worker, workers = worker_and_count()"
_STRIDED = "$items = $items[worker::workers]"
_LOSES_THE_REMAINDER = "in ranges without the remainder"
# Each way to split has its weight and its code.
_SPLITS = {
    "strided": (4, _STRIDED),
    "strided by islice": (1, "$items = list(itertools.islice($items, worker, None, workers))"),
    "by the position modulo the workers": (
        2,
        "$items = [item for position, item in enumerate($items) if position % workers == worker]",
    ),
    "by a hash": (2, '$items = [item for item in $items if zlib.crc32(b"#%d" % item) % workers == worker]'),
    "in proportional ranges": (
        2,
        """
        start = len($items) * worker // workers
        end = len($items) * (worker + 1) // workers
        $items = $items[start:end]
        """,
    ),
    "in ranges that are rounded up": (
        1,
        """
        each = math.ceil(len($items) / workers)
        $items = $items[worker * each : (worker + 1) * each]
        """,
    ),
    "in ranges, of which the last takes the remainder": (
        1,
        """
        each = len($items) // workers
        end = len($items) if worker == workers - 1 else (worker + 1) * each
        $items = $items[worker * each : end]
        """,
    ),
    _LOSES_THE_REMAINDER: (
        2,
        """
        each = len($items) // workers
        $items = $items[worker * each : (worker + 1) * each]
        """,
    ),
    "not at all": (2, ""),
    "twice": (2, _STRIDED),
    "by worker_init_fn": (1, "$items = $items[self.worker :: self.workers]"),
    "by what __init__ saw of the workers": (1, "$items = $items[self.worker :: self.workers]"),
    "strided, and stored on the dataset": (1, ""),
}


@dataclass(frozen=True)
class _Shuffler:
    """One source of randomness for a stream's shuffle, as pieces of source code."""

    weight: float
    expression: str  # This gives an object with the methods of `random.Random`.
    before: str = ""  # These lines of `__iter__` come before the expression.
    init: str = ""


_SHUFFLERS = {
    "a fixed seed": _Shuffler(2, "random.Random(7)"),
    "a seed and set_epoch": _Shuffler(
        3, "random.Random(7 + self.shuffle_epoch)", init="self.shuffle_epoch = 0"
    ),
    "a count of its own passes": _Shuffler(
        2, "random.Random(self.passes)", before="self.passes += 1", init="self.passes = 0"
    ),
    "its own generator": _Shuffler(2, "self.shuffler", init="self.shuffler = random.Random(7)"),
    "the seed that all workers share": _Shuffler(
        2,
        "random.Random(seed)",
        before="info = get_worker_info()\nseed = info.seed - info.id if info else random.getrandbits(32)",
    ),
    "the global generator": _Shuffler(5, "random"),
    "the worker's seed": _Shuffler(2, "random.Random(torch.initial_seed())"),
    "the worker's id": _Shuffler(2, "random.Random(7 + worker_and_count()[0])"),
}
_THROUGH_A_BUFFER = """
def through_a_buffer(rows, rng, size):
    buffer = []
    for row in rows:
        buffer.append(row)
        if len(buffer) == size:
            yield buffer.pop(rng.randrange(size))
    rng.shuffle(buffer)
    yield from buffer
"""
_ROWS_OF_FILES = """
def rows_of(files):
    for file in files:
        yield from range(file * ROWS_IN_A_FILE, (file + 1) * ROWS_IN_A_FILE)
"""
_PACK = """
tokens = []
for row in rows:
    document = self.load(row)
    tokens += [document["row"] + 1] * (3 + row % 11)
    while len(tokens) >= BLOCK:
        yield {"tokens": np.array(tokens[:BLOCK])}
        del tokens[:BLOCK]
"""
_PAD_THE_TAIL = """
if tokens:
    yield {"tokens": np.array(tokens + [0] * (BLOCK - len(tokens)))}
"""


@dataclass(frozen=True)
class Stream:
    """The choices that decide how a generated IterableDataset behaves."""

    is_long: bool  # True if the stream is too long for the checks to count.
    files: int
    rows_in_a_file: int
    by_file: bool  # True if workers get whole files, and False if they get single rows.
    split: str  # This is a key of _SPLITS.
    shuffled: str  # This is "", "before the split", "after the split" or "through a buffer".
    shuffler: str  # This is a key of _SHUFFLERS.
    cut: str  # This is "", "before the split", "after the split" or "after the split, to a worker's share".
    packed: str  # This is "", "with the tail padded" or "with the tail dropped".
    has_length: bool

    @property
    def rows(self) -> int:
        return self.files * self.rows_in_a_file

    @property
    def items(self) -> str:
        """Returns the name of the list that the generated `__iter__` splits between workers."""
        return "files" if self.by_file else "rows"

    @property
    def ingredients(self) -> list[str]:
        """Returns phrases that describe the stream to a reader of the report."""
        length = "long" if self.is_long else "short"
        unit = f"{self.files} files" if self.by_file else f"{self.rows} rows"
        words = [f"{length} stream of {unit}", f"split {self.split}"]
        if self.shuffled:
            words.append(f"shuffled {self.shuffled} by {self.shuffler}")
        if self.cut:
            words.append(f"cut {self.cut}")
        if self.packed:
            words.append(f"packed {self.packed}")
        return words


def _pick_key(rng: random.Random, weights: dict[str, float]) -> str:
    """Returns one key of the dict at random, in proportion to its value."""
    return rng.choices(list(weights), list(weights.values()))[0]


def choose_stream(rng: random.Random) -> Stream:
    """Picks at random a stream's size, and how it is split between workers, shuffled, cut and packed."""
    is_long = rng.random() < 0.2
    # Some of these sizes can be divided evenly between 2, 3 and 4 workers, and some cannot.
    sizes = [(48, 300), (601, 25), (250, 61)] if is_long else [(48, 10), (50, 9), (47, 11)]
    files, rows_in_a_file = rng.choice(sizes)
    split_weights = {name: weight for name, (weight, _) in _SPLITS.items()}
    split = _pick_key(rng, split_weights)
    shuffled = _pick_key(rng, {"": 3, "before the split": 4, "after the split": 3, "through a buffer": 2})
    shuffler_weights = {name: shuffler.weight for name, shuffler in _SHUFFLERS.items()}
    shuffler = _pick_key(rng, shuffler_weights)

    cuts = {"": 14, "before the split": 2, "after the split": 2}
    if not shuffled:
        cuts["after the split, to a worker's share"] = 2
    cut = _pick_key(rng, cuts)

    # A packer may drop part of a block for each worker, so the loss of a row or two would prove nothing.
    packed = ""
    if split != _LOSES_THE_REMAINDER and not cut.startswith("after"):
        packed = _pick_key(rng, {"": 10, "with the tail padded": 1, "with the tail dropped": 1})
    has_length = not packed and not cut and rng.random() < 0.3
    by_file = rng.random() < 0.5
    return Stream(is_long, files, rows_in_a_file, by_file, split, shuffled, shuffler, cut, packed, has_length)


def write_stream(draft: Draft, stream: Stream) -> None:
    """Writes the stream's `__iter__` into the draft module, with the helpers and constants that it needs."""
    lines = _iter_lines(draft, stream)
    body = "\n".join(code(line) for line in lines if line)
    uses_worker_count = "workers" in body.replace("self.workers", "")
    if uses_worker_count and _GET_WORKER_AND_COUNT not in body:
        body = f"{_GET_WORKER_AND_COUNT}\n{body}"
    if "worker_and_count" in "".join([body, *draft.init, *draft.worker_init]):
        draft.define(_WORKER_AND_COUNT)
    draft.stream = string.Template(body).substitute(items=stream.items)

    if stream.has_length:
        draft.methods.append(block("def __len__(self):", "return ROWS"))
    if stream.is_long:
        draft.constants.append(f'WAIT = 0 if os.environ.get("{NO_WAITS}") else 0.005')
        draft.before_reading.append("if WAIT:\n    time.sleep(WAIT)")


def _iter_lines(draft: Draft, stream: Stream) -> list[str]:
    """Returns the steps of `__iter__` as source, from listing the items to yielding the samples."""
    lines = _listing_lines(draft, stream)
    if stream.cut == "before the split":
        count = stream.files if stream.by_file else stream.rows
        lines.append(f"$items = $items[:{count * 3 // 4}]")
    rng = ""
    if stream.shuffled:
        preparation, rng = _shuffler_code(draft, stream)
        lines.append(preparation)
    if stream.shuffled == "before the split":
        lines.append(f"{rng}.shuffle($items)")
    lines += _split_lines(draft, stream)
    if stream.shuffled == "after the split":
        lines.append(f"{rng}.shuffle($items)")

    if stream.by_file:
        draft.constants += [f"FILES = {stream.files}", f"ROWS_IN_A_FILE = {stream.rows_in_a_file}"]
        draft.define(_ROWS_OF_FILES)
        lines.append("rows = rows_of(files)")
    if stream.split == "twice":
        lines.append("rows = itertools.islice(rows, worker, None, workers)")
    if stream.shuffled == "through a buffer":
        draft.define(_THROUGH_A_BUFFER)
        lines.append(f"rows = through_a_buffer(rows, {rng}, size=64)")
    lines += _late_cut_lines(draft, stream)
    lines += _yield_lines(draft, stream)
    return lines


def _listing_lines(draft: Draft, stream: Stream) -> list[str]:
    """Returns the first lines of `__iter__`, which list the stream's rows or files.

    In one kind of stream, the list is kept on the dataset and replaced by the worker's share on every pass.
    """
    everything = f"list(range({stream.items.upper()}))"
    if stream.split != "strided, and stored on the dataset":
        return [f"$items = {everything}"]
    draft.init.append(f"self.{stream.items} = {everything}")
    return ["self.$items = self.$items[worker::workers]", "$items = list(self.$items)"]


def _shuffler_code(draft: Draft, stream: Stream) -> tuple[str, str]:
    """Returns the lines of `__iter__` that set up the generator for shuffling, and the generator's name.

    It also adds to the draft any attribute or `set_epoch` method that the generator needs.
    """
    shuffler = _SHUFFLERS[stream.shuffler]
    if shuffler.init:
        draft.init.append(shuffler.init)
    if stream.shuffler == "a seed and set_epoch":
        draft.methods.append(block("def set_epoch(self, epoch):", "self.shuffle_epoch = epoch"))
        draft.before_epoch.append("loader.dataset.set_epoch(epoch)")
    is_already_a_name = "(" not in shuffler.expression
    if is_already_a_name:
        return shuffler.before, shuffler.expression
    return f"{shuffler.before}\nrng = {shuffler.expression}", "rng"


def _split_lines(draft: Draft, stream: Stream) -> list[str]:
    """Returns the lines of `__iter__` that take this worker's share, and adds their set-up to the draft."""
    if stream.split == "by worker_init_fn":
        draft.init += ["self.worker = 0", "self.workers = 1"]
        draft.worker_init += [
            "info = get_worker_info()",
            "info.dataset.worker = worker_id",
            "info.dataset.workers = info.num_workers",
        ]
    if stream.split == "by what __init__ saw of the workers":
        draft.init.append("self.worker, self.workers = worker_and_count()")
    _, lines = _SPLITS[stream.split]
    return [lines]


def _late_cut_lines(draft: Draft, stream: Stream) -> list[str]:
    """Returns the line of `__iter__` that limits the number of rows after the split, if there is one."""
    if not stream.cut.startswith("after"):
        return []
    draft.constants.append(f"MOST_ROWS = {stream.rows // 2}")
    if stream.cut == "after the split":
        return ["rows = itertools.islice(rows, MOST_ROWS)"]
    return ["rows = itertools.islice(rows, MOST_ROWS // workers)"]


def _yield_lines(draft: Draft, stream: Stream) -> list[str]:
    """Returns the last lines of `__iter__`, which yield either samples or packed blocks of tokens."""
    if not stream.packed:
        return ["for row in rows:\n    yield self.load(row)"]
    draft.constants.append("BLOCK = 16")
    if stream.packed == "with the tail padded":
        return [_PACK, _PAD_THE_TAIL]
    return [_PACK]
