"""Lists kinds of state that a generated dataset may keep, with the code that writes and reads that state.

A behaviour is a few lines of code in which `$name` stands for a variable of the state. homes.py decides where
the variables live, and so how they are spelled. Nothing here says whether a behaviour is safe with workers:
only truth.py does. The weights make about half of all cases correct.

Behaviours come in families, such as caches or counters. Each family has a function that picks one of its
behaviours at random. It is given a random generator, and the numbers of samples and of batches in an epoch.
"""

import random
from collections.abc import Callable
from dataclasses import dataclass, field, replace

from dataset_generator.draft import EPOCHS, code


@dataclass(frozen=True)
class Setter:
    """A function that the training code calls before each epoch."""

    name: str
    parameter: str
    body: str
    call: str  # In this code, `{setter}` stands for the function, and `epoch` is defined.


@dataclass(frozen=True)
class Behaviour:
    """Some state in a generated dataset, with the pieces of source code that use it."""

    name: str  # This describes the behaviour in reports.
    state: dict[str, str] = field(default_factory=dict)  # It maps each variable to its first value.
    per_sample: str = ""  # This code may use `sample` and `row`.
    per_batch: str = ""  # This code runs in the collate function, and may use `batch`.
    per_worker: str = ""  # This code runs in the user's `worker_init_fn`, and may use `worker_id`.
    setter: Setter | None = None
    read_back: str = ""  # The training code evaluates this expression after each epoch.
    helpers: tuple[str, ...] = ()  # This is top-level code that the rest needs.
    preparation: str = ""  # This code runs as the module is imported.
    # The training process itself reads one sample "at the start" or "between epochs", or never if this is "".
    main_process_read: str = ""
    depends_on_order: bool = False  # True if a sample depends on which samples came before it.
    fits_in_a_file: bool = False  # True if someone might keep this state in a file.
    function: str = ""  # This names the generated function that runs for each sample. The family sets it.


def pick(rng: random.Random, weighted: list[tuple[float, Behaviour]]) -> Behaviour:
    """Returns one behaviour at random, from a list of (weight, behaviour) pairs."""
    weights, behaviours = zip(*weighted, strict=True)
    return rng.choices(behaviours, weights)[0]


def _threshold(rng: random.Random, in_an_epoch: int) -> tuple[str, int]:
    """Picks a count that training reaches in its first epoch ("early") or in its last ("late").

    Returns that word and the count. `in_an_epoch` is how much the count grows in each epoch.
    """
    if rng.random() < 0.5:
        return "early", max(1, in_an_epoch // 3)
    return "late", in_an_epoch * EPOCHS - in_an_epoch // 2


def counter(rng: random.Random, samples: int, batches: int) -> Behaviour:
    """Picks dataset code that counts samples or batches, and changes the data as the count grows.

    Each worker would count separately. One choice only looks like the others, and counts nothing.
    """
    when, sample_count = _threshold(rng, samples)
    batch_when, batch_count = _threshold(rng, batches)
    threshold = Behaviour(
        f"sample counter with a threshold that comes {when}",
        {"seen": "0"},
        f"""
        $seen += 1
        sample["level"] = 2 if $seen > {sample_count} else 1
        """,
        fits_in_a_file=True,
    )
    countdown = Behaviour(
        f"countdown that flips a switch {when}",
        {"remaining": str(sample_count), "level": "1"},
        """
        $remaining -= 1
        if $remaining == 0:
            $level = 2
        sample["level"] = $level
        """,
        fits_in_a_file=True,
    )
    length = Behaviour(
        f"list whose length passes a threshold {when}",
        {"visited": "[]"},
        f"""
        $visited.append(row)
        sample["level"] = 1
        if len($visited) > {sample_count}:
            sample["level"] += 1
        """,
    )
    from_batches = Behaviour(
        f"batch counter that the samples read, with a threshold that comes {batch_when}",
        {"batches": "0"},
        f'sample["level"] = 2 if $batches >= {batch_count} else 1',
        per_batch="$batches += 1",
    )
    sizes = Behaviour(
        "batch counter that cycles through sizes",
        {"batches": "0"},
        per_batch="""
        size = (16, 24, 32)[$batches // 5 % 3]
        $batches += 1
        batch["level"] = np.full(len(batch["row"]), size)
        """,
    )
    constant = Behaviour(
        "threshold on the row, and no counter",
        {"easy_rows": str(samples // 3)},
        'sample["level"] = 2 if row > $easy_rows else 1',
    )
    return pick(
        rng, [(4, threshold), (2, countdown), (1, length), (2, from_batches), (2, sizes), (2, constant)]
    )


_READER_CLASS = """
class Reader:
    def __init__(self):
        self.position = 0

    def __next__(self):
        self.position += 1
        return self.position * 7
"""
_READER_FUNCTION = """
def replay_log():
    position = 0
    while True:
        position += 1
        yield position * 7
"""


def reader(rng: random.Random, samples: int, batches: int) -> Behaviour:
    """Picks dataset code that takes each sample's record from an iterator or a queue, and not by its index.

    Each worker would advance its own copy. One choice is harmless, because it makes a new iterator for each
    sample.
    """
    take = 'sample["record"] = next($reader)'
    own_class = Behaviour("next() of a reader object", {"reader": "Reader()"}, take, helpers=(_READER_CLASS,))
    generator = Behaviour(
        "next() of a generator", {"reader": "replay_log()"}, take, helpers=(_READER_FUNCTION,)
    )
    cycle = Behaviour("next() of itertools.cycle", {"reader": "itertools.cycle(range(5000))"}, take)
    queue = Behaviour(
        "queue that is refilled when it is empty",
        {"queue": "[]"},
        f"""
        if not $queue:
            $queue.extend(range({samples}))
        sample["record"] = $queue.pop()
        """,
    )
    fresh = Behaviour(
        "next() of a new reader for each sample",
        {"skipped": "3"},
        """
        records = itertools.islice(replay_log(), $skipped + row % 5, None)
        sample["record"] = next(records)
        """,
        helpers=(_READER_FUNCTION,),
    )
    return pick(rng, [(2, own_class), (2, generator), (1, cycle), (2, queue), (2, fresh)])


def vocabulary(rng: random.Random, samples: int, batches: int) -> Behaviour:
    """Picks dataset code that gives each word a number from a dict.

    If the dict grows while samples are read, workers would number the words differently. Other choices are
    harmless.
    """
    look_up = """
        word = f"w{row * row % 61}"
        sample["word"] = $vocabulary.setdefault(word, len($vocabulary))
        """
    every_word = '{f"w{number}": number for number in range(61)}'
    growing = Behaviour(
        "vocabulary that grows", {"vocabulary": "{}"}, look_up, depends_on_order=True, fits_in_a_file=True
    )
    rare_words = Behaviour(
        "vocabulary that grows by rare words only",
        {"vocabulary": every_word},
        """
        word = f"rare{row}" if row % 23 == 22 else f"w{row % 61}"
        if word not in $vocabulary:
            $vocabulary[word] = len($vocabulary)
        sample["word"] = $vocabulary[word]
        """,
        depends_on_order=True,
    )
    complete = Behaviour("vocabulary that could grow but is complete", {"vocabulary": every_word}, look_up)
    lazy = Behaviour(
        "vocabulary that is built whole on first use",
        {"vocabulary": "None"},
        f"""
        if $vocabulary is None:
            $vocabulary = {every_word}
        sample["word"] = $vocabulary[f"w{{row % 61}}"]
        """,
    )
    hashed = Behaviour(
        "vocabulary of hashed words",
        {"vocabulary": "{}"},
        """
        word = f"w{row % 61}"
        sample["word"] = $vocabulary.setdefault(word, zlib.crc32(word.encode()) % 1000)
        """,
    )
    return pick(rng, [(3, growing), (2, rare_words), (1, complete), (2, lazy), (2, hashed)])


def memory_bank(rng: random.Random, samples: int, batches: int) -> Behaviour:
    """Picks dataset code that mixes each sample with something remembered from earlier samples.

    One choice is harmless, because its memory is filled in advance and never changes.
    """
    bank = Behaviour(
        "memory bank of recent rows",
        {"bank": f"collections.deque(maxlen={rng.choice([4, 20])})"},
        """
        sample["partner"] = $bank[0] if $bank else row
        $bank.append(row)
        """,
        depends_on_order=True,
    )
    when_full = Behaviour(
        "memory bank that is used once it is full",
        {"bank": "[]"},
        f"""
        if len($bank) < {samples * 3 // 2}:
            $bank.append(row)
            sample["partner"] = row
        else:
            sample["partner"] = $bank[row * 7 % len($bank)]
        """,
        depends_on_order=True,
    )
    running_mean = Behaviour(
        "running mean in an array",
        {"mean": "np.zeros(1)"},
        """
        $mean[:] = 0.9 * $mean + 0.1 * row
        sample["partner"] = float(row - $mean[0])
        """,
        depends_on_order=True,
    )
    fixed = Behaviour(
        "memory bank that is filled in advance",
        {"bank": "collections.deque(range(20), maxlen=20)"},
        'sample["partner"] = $bank[row % len($bank)]',
    )
    return pick(rng, [(3, bank), (2, when_full), (2, running_mean), (1, fixed)])


_DECODE = """
def decode(row):
    return np.arange(4, dtype=np.float32) + row
"""
_LOAD_SHARD = """
def load_shard(number):
    return np.arange(number * 64, (number + 1) * 64, dtype=np.float32).reshape(16, 4)
"""
_FILL_CACHE = """
if row not in $cache:
    $cache[row] = decode(row)
"""


def cache(rng: random.Random, samples: int, batches: int) -> Behaviour:
    """Picks dataset code that caches decoded rows.

    Most choices are harmless. The others edit a cached value in place, or share one key between rows, so
    their samples depend on what the same process has read before.
    """

    def after_filling(name: str, use: str) -> Behaviour:
        """Returns a behaviour that puts the row into a dict cache if it is missing, and then runs `use`."""
        return Behaviour(name, {"cache": "{}"}, f"{code(_FILL_CACHE)}\n{code(use)}")

    plain = after_filling("dict cache", 'sample["features"] = $cache[row]')
    edited = after_filling(
        "dict cache whose hit is edited in place",
        """
        features = $cache[row]
        features *= 0.5
        sample["features"] = features
        """,
    )
    copied = after_filling(
        "dict cache whose hit is copied and then edited",
        """
        features = $cache[row].copy()
        features *= 0.5
        sample["features"] = features
        """,
    )
    least_recent = Behaviour(
        "LRU cache in an OrderedDict",
        {"cache": "collections.OrderedDict()"},
        """
        if row in $cache:
            $cache.move_to_end(row)
        else:
            $cache[row] = decode(row)
            if len($cache) > 50:
                $cache.popitem(last=False)
        sample["features"] = $cache[row]
        """,
    )
    memoized = Behaviour(
        "functools.lru_cache",
        {"cached_decode": "functools.lru_cache(maxsize=None)(decode)"},
        'sample["features"] = $cached_decode(row) * 0.5',
    )
    memoized_edited = Behaviour(
        "functools.lru_cache whose hit is edited in place",
        memoized.state,
        """
        sample["features"] = $cached_decode(row)
        sample["features"] -= 1
        """,
    )
    last_shard = Behaviour(
        "cache of the last shard",
        {"shard_number": "None", "shard": "None"},
        """
        if $shard_number != row // 16:
            $shard_number = row // 16
            $shard = load_shard($shard_number)
        sample["features"] = $shard[row % 16]
        """,
        helpers=(_LOAD_SHARD,),
    )
    array = Behaviour(
        "cache in an array that is made in advance",
        {"decoded": "np.zeros((ROWS, 4), np.float32)", "is_decoded": "np.zeros(ROWS, bool)"},
        """
        if not $is_decoded[row]:
            $decoded[row] = decode(row)
            $is_decoded[row] = True
        sample["features"] = $decoded[row].copy()
        """,
    )
    counted = Behaviour(
        "dict cache that counts its misses",
        {"cache": "{}", "misses": "0"},
        """
        try:
            features = $cache[row]
        except KeyError:
            $misses += 1
            features = $cache[row] = decode(row)
        sample["features"] = features
        """,
    )
    coarse = Behaviour(
        "dict cache whose key is shared by several rows",
        {"cache": "{}"},
        """
        key = row % 37
        if key not in $cache:
            $cache[key] = decode(row)
        sample["features"] = $cache[key]
        """,
        depends_on_order=True,
    )
    on_disk = Behaviour(
        "cache of whole files on disk",
        {"cache_folder": "FOLDER"},
        """
        path = $cache_folder / f"shard-{row // 16}.bin"
        if not path.exists():
            partial = path.with_suffix(f".{os.getpid()}")
            partial.write_bytes(load_shard(row // 16).tobytes())
            partial.replace(path)
        shard = np.frombuffer(path.read_bytes(), np.float32).reshape(16, 4)
        sample["features"] = shard[row % 16].copy()
        """,
        helpers=(_LOAD_SHARD,),
    )
    weighted = [(3, plain), (4, edited), (2, copied), (2, least_recent), (1, memoized), (2, memoized_edited)]
    weighted += [(3, last_shard), (1, array), (1, counted), (2, coarse), (1, on_disk)]
    chosen = pick(rng, weighted)
    if chosen.helpers:
        return chosen  # It loads whole shards, and does not call `decode`.
    return replace(chosen, helpers=(_DECODE,))


_WRITE_RECORDS = """
RECORDS = FOLDER / "records.bin"
if not RECORDS.exists():
    np.arange(ROWS, dtype="<i8").tofile(RECORDS)
"""
_OPEN = 'open(RECORDS, "rb", buffering=0)'
# The pause stands for slow storage. It makes sure that workers which share an offset disturb each other.
_SEEK_AND_READ = """
$file.seek(row * 8)
time.sleep(0.0001)
sample["stored"] = int.from_bytes($file.read(8), "little")
"""


def handle(rng: random.Random, samples: int, batches: int) -> Behaviour:
    """Picks dataset code that reads rows from a file that it keeps open.

    Forked workers that inherit an open file share its offset. If the file is opened on first use, the
    training process may also read a sample itself, which opens the file before the workers are forked.
    """
    eager = Behaviour("file that is opened in advance", {"file": _OPEN}, _SEEK_AND_READ)
    positional = Behaviour(
        "file that is opened in advance and read with pread",
        {"file": _OPEN},
        'sample["stored"] = int.from_bytes(os.pread($file.fileno(), 8, row * 8), "little")',
    )
    lazy = Behaviour(
        "file that is opened on first use",
        {"file": "None"},
        f"if $file is None:\n    $file = {_OPEN}{_SEEK_AND_READ}",
    )
    by_process = Behaviour(
        "file that is opened in each process",
        {"file": "None", "owner": "None"},
        f"if $owner != os.getpid():\n    $file = {_OPEN}\n    $owner = os.getpid(){_SEEK_AND_READ}",
    )
    by_worker_init = Behaviour(
        "file that worker_init_fn opens again", {"file": _OPEN}, _SEEK_AND_READ, per_worker=f"$file = {_OPEN}"
    )
    mapped = Behaviour(
        "memory map that is opened on first use",
        {"table": "None"},
        """
        if $table is None:
            $table = np.memmap(RECORDS, dtype="<i8", mode="r")
        sample["stored"] = int($table[row])
        """,
    )
    chosen = pick(
        rng, [(3, eager), (1, positional), (4, lazy), (3, by_process), (1, by_worker_init), (2, mapped)]
    )
    main_process_read = ""
    opens_on_first_use = "None" in chosen.state.values()
    if opens_on_first_use:
        main_process_read = rng.choice(["", "at the start", "between epochs"])
    return replace(chosen, preparation=_WRITE_RECORDS, main_process_read=main_process_read)


def scratch_buffer(rng: random.Random, samples: int, batches: int) -> Behaviour:
    """Picks dataset code that reuses one buffer for every sample or batch.

    Some choices let old contents into a sample, or return the buffer itself. The others are harmless.
    """
    state = {"scratch": "np.zeros(6, np.int64)"}
    overwritten = Behaviour(
        "scratch buffer that is overwritten whole",
        state,
        """
        np.add(np.arange(6), row, out=$scratch)
        sample["padded"] = $scratch.copy()
        """,
    )
    cleared = Behaviour(
        "scratch buffer that is cleared first",
        state,
        """
        $scratch.fill(0)
        $scratch[: 1 + row * row % 7] = row
        sample["padded"] = $scratch.copy()
        """,
    )
    stale = Behaviour(
        "scratch buffer that keeps the tail of the sample before",
        state,
        """
        $scratch[: 1 + row * row % 7] = row
        sample["padded"] = $scratch.copy()
        """,
        depends_on_order=True,
    )
    fill_batch = 'rows = torch.as_tensor(batch["row"])\n$output[: len(rows)] = rows * 2\n'
    output = {"output": "torch.zeros(256, dtype=torch.int64)"}
    returned = Behaviour(
        "batch buffer that is returned itself",
        output,
        per_batch=fill_batch + 'batch["padded"] = $output[: len(rows)]',
    )
    cloned = Behaviour(
        "batch buffer that is cloned",
        output,
        per_batch=fill_batch + 'batch["padded"] = $output[: len(rows)].clone()',
    )
    return pick(rng, [(2, overwritten), (2, cleared), (2, stale), (2, returned), (1, cloned)])


# The pause stands for the converter. It makes sure that workers which share the file disturb each other.
_CONVERT = """
def convert(row, path):
    with open(path, "w") as file:
        file.write(str(row * 3))
    time.sleep(0.0001)
    with open(path) as file:
        return int(file.read() or -1)
"""


def scratch_file(rng: random.Random, samples: int, batches: int) -> Behaviour:
    """Picks dataset code that passes each sample through a scratch file, whose name workers may share."""

    def named(name: str, path: str) -> Behaviour:
        """Returns a behaviour whose scratch file is at the path that the expression `path` gives."""
        return Behaviour(name, {"scratch_folder": "FOLDER"}, f'sample["converted"] = convert(row, {path})')

    fixed = named("scratch file with a fixed name", '$scratch_folder / "scratch.txt"')
    by_process = named(
        "scratch file named after the process", '$scratch_folder / f"scratch-{os.getpid()}.txt"'
    )
    named_early = Behaviour(
        "scratch file named after the process that built the dataset",
        {"scratch_path": 'FOLDER / f"scratch-{os.getpid()}.txt"'},
        'sample["converted"] = convert(row, $scratch_path)',
    )
    by_worker = Behaviour(
        "scratch file named after the worker",
        {"scratch_folder": "FOLDER"},
        """
        info = get_worker_info()
        path = $scratch_folder / f"scratch-{info.id if info else 0}.txt"
        sample["converted"] = convert(row, path)
        """,
    )
    temporary = Behaviour(
        "temporary file for each sample",
        per_sample="""
        with tempfile.NamedTemporaryFile(dir=FOLDER) as file:
            sample["converted"] = convert(row, file.name)
        """,
    )
    chosen = pick(rng, [(3, fixed), (2, by_process), (2, named_early), (1, by_worker), (1, temporary)])
    return replace(chosen, helpers=(_CONVERT,))


@dataclass(frozen=True)
class _Library:
    """A library of random numbers, as templates of the code that uses it."""

    name: str
    new: str  # This makes a generator from `{seed}`.
    draw: str  # This draws from `{rng}`.
    global_draw: str
    global_seed: str


_NUMPY_GLOBALS = ("np.random.rand()", "np.random.seed({seed})")
_LIBRARIES = (
    _Library(
        "random.Random", "random.Random({seed})", "{rng}.random()", "random.random()", "random.seed({seed})"
    ),
    _Library("default_rng", "np.random.default_rng({seed})", "{rng}.random()", *_NUMPY_GLOBALS),
    _Library("RandomState", "np.random.RandomState({seed})", "{rng}.rand()", *_NUMPY_GLOBALS),
    _Library(
        "torch.Generator",
        "torch.Generator().manual_seed({seed})",
        "torch.rand((), dtype=torch.float64, generator={rng}).item()",
        "torch.rand((), dtype=torch.float64).item()",
        "torch.manual_seed({seed})",
    ),
)
_WORKER_SEED = "torch.initial_seed() % 2**32"
_WORKER_NUMBER = """
def worker_number():
    info = get_worker_info()
    return info.id if info else 0
"""


def generator(rng: random.Random, samples: int, batches: int) -> Behaviour:
    """Picks dataset code that adds random noise to each sample, with some library and some way of seeding.

    Many of these ways make workers or epochs repeat the same random numbers.
    """
    library = rng.choice(_LIBRARIES)
    draw = 'sample["noise"] = ' + library.draw.format(rng="$rng")
    global_draw = f'sample["noise"] = {library.global_draw}'

    def new(seed: str) -> str:
        """Returns the code that makes a generator from the expression `seed`."""
        return library.new.format(seed=seed)

    def on_first_use(how: str, seed: str) -> Behaviour:
        """Returns a behaviour that builds its generator at the first sample. `how` describes the seed."""
        body = f"if $rng is None:\n    $rng = {new(seed)}\n{draw}"
        return Behaviour(f"{library.name} built on first use from {how}", {"rng": "None"}, body)

    def for_each_sample(how: str, seed: str) -> Behaviour:
        """Returns a behaviour that builds a new generator for each sample. `how` describes the seed."""
        local_draw = library.draw.format(rng="rng")
        body = f'rng = {new(seed)}\nsample["noise"] = {local_draw}'
        return Behaviour(f"{library.name} built for each sample from {how}", per_sample=body)

    def global_seeded(how: str, seed: str) -> Behaviour:
        """Returns a behaviour whose worker_init_fn seeds the global generator. `how` describes the seed."""
        name = f"{library.global_draw} that worker_init_fn seeds from {how}"
        return Behaviour(name, per_sample=global_draw, per_worker=library.global_seed.format(seed=seed))

    def owned_seeded(how: str, seed: str) -> Behaviour:
        """Returns a behaviour whose worker_init_fn replaces its own generator. `how` describes the seed."""
        name = f"owned {library.name} that worker_init_fn seeds from {how}"
        return Behaviour(name, {"rng": new("7")}, draw, per_worker=f"$rng = {new(seed)}")

    by_id = replace(on_first_use("the worker's id", "7 + worker_number()"), helpers=(_WORKER_NUMBER,))
    by_epoch = replace(
        for_each_sample("the row and the epoch", "$noise_epoch * ROWS + row"),
        state={"noise_epoch": "0"},
        setter=Setter("set_noise_epoch", "epoch", "$noise_epoch = epoch", "{setter}(epoch)"),
    )
    by_count = for_each_sample("a counter", "$draws")
    by_count = replace(by_count, state={"draws": "0"}, per_sample=f"$draws += 1\n{by_count.per_sample}")
    weighted = [
        (3, Behaviour(library.global_draw, per_sample=global_draw)),
        (5, Behaviour(f"owned {library.name}", {"rng": new("7")}, draw)),
        (3, on_first_use("a fixed seed", "7")),
        (2, by_id),
        (2, on_first_use("the worker's seed", _WORKER_SEED)),
        (1, on_first_use("the system's entropy", 'int.from_bytes(os.urandom(4), "little")')),
        (1, for_each_sample("the row", "row")),
        (1, by_epoch),
        (1, by_count),
        (1, global_seeded("the worker's seed", _WORKER_SEED)),
        (1, global_seeded("the worker's id", "worker_id")),
        (1, owned_seeded("the worker's seed", _WORKER_SEED)),
        (1, owned_seeded("the worker's id", "worker_id")),
    ]
    return pick(rng, weighted)


def statistics(rng: random.Random, samples: int, batches: int) -> Behaviour:
    """Picks dataset code that keeps statistics, which no sample depends on.

    Workers update only their own copies, which matters only if the training code reads the statistics.
    """
    # Each kind has its variables, the code that updates them, and an expression that sums them up.
    kinds = {
        "count of samples": ({"served": "0"}, "$served += 1", "$served"),
        "count of each class": (
            {"class_counts": "collections.Counter()"},
            '$class_counts[sample["label"]] += 1',
            "dict($class_counts)",
        ),
        "histogram in an array": (
            {"histogram": "np.zeros(CLASSES, np.int64)"},
            '$histogram[sample["label"]] += 1',
            "$histogram.tolist()",
        ),
        "list of rare rows": (
            {"damaged": "[]"},
            "if row % 29 == 28:\n    $damaged.append(row)",
            "sorted($damaged)",
        ),
        "largest value so far": ({"longest": "0"}, "$longest = max($longest, row % 50)", "$longest"),
    }
    kind = rng.choice(list(kinds))
    state, update, summary = kinds[kind]
    fits_in_a_file = kind == "count of samples"

    unread = Behaviour(f"{kind} that nobody reads", state, update)
    logged = Behaviour(
        f"{kind} that only a log line reads",
        state,
        f'{update}\nif row % 64 == 0:\n    logger.debug("So far: %s", {summary})',
    )
    read_back = Behaviour(
        f"{kind} that the training code reads",
        state,
        update,
        read_back=summary,
        fits_in_a_file=fits_in_a_file,
    )
    progress = Behaviour(
        "counter that decides when to print",
        {"served": "0"},
        """
        $served += 1
        if $served % 100 == 0:
            print(f"Loaded {$served} samples")
        """,
    )
    warned = Behaviour(
        "flag that lets a warning come once",
        {"has_warned": "False"},
        """
        if row % 29 == 28 and not $has_warned:
            $has_warned = True
            logger.warning("Row %d is damaged.", row)
        """,
    )
    timed = Behaviour(
        "time of the last read, which only a log line reads",
        {"last_read": "0.0"},
        """
        now = time.monotonic()
        logger.debug("%.3f s since the last sample", now - $last_read)
        $last_read = now
        """,
    )
    shared = Behaviour(
        "count in shared memory that the training code reads",
        {"served": 'multiprocessing.Value("q", 0)'},
        """
        with $served.get_lock():
            $served.value += 1
        """,
        read_back="$served.value",
    )
    log_file = Behaviour(
        "log file that is only appended to",
        {"log_path": 'FOLDER / "damaged.log"'},
        """
        if row % 29 == 28:
            with open($log_path, "a") as log:
                log.write(f"{row}\\n")
        """,
    )
    weighted = [(3, unread), (3, logged), (9, read_back), (1, progress), (1, warned), (1, timed)]
    weighted += [(1, shared), (1, log_file)]
    return pick(rng, weighted)


def schedule(rng: random.Random, samples: int, batches: int) -> Behaviour:
    """Picks dataset code with a setting that the training code changes between epochs, as `set_epoch` does.

    Persistent workers would not see the change, unless the setting is in shared memory.
    """
    set_epoch = Setter("set_epoch", "epoch", "$current_epoch = epoch", "{setter}(epoch)")
    every_epoch = Behaviour(
        "set_epoch",
        {"current_epoch": "0"},
        'sample["phase"] = $current_epoch',
        setter=set_epoch,
        fits_in_a_file=True,
    )
    last_epoch = Behaviour(
        "set_epoch that matters only in the last epoch",
        {"current_epoch": "0"},
        'sample["phase"] = int($current_epoch >= EPOCHS - 1)',
        setter=set_epoch,
    )
    size = Behaviour(
        "set_size",
        {"crop_size": "8"},
        'sample["phase"] = row % $crop_size',
        setter=Setter("set_size", "size", "$crop_size = size", "{setter}(8 * (epoch + 1))"),
        fits_in_a_file=True,
    )
    switch = Behaviour(
        "method that switches an augmentation off",
        {"mosaic": "True"},
        'sample["phase"] = 4 if $mosaic else 1',
        setter=Setter("close_mosaic", "", "$mosaic = False", "if epoch == EPOCHS - 1:\n    {setter}()"),
    )
    options = Behaviour(
        "method that updates a dict of options",
        {"options": '{"strength": 1}'},
        'sample["phase"] = $options["strength"] * row',
        setter=Setter("configure", "**changes", "$options.update(changes)", "{setter}(strength=epoch + 1)"),
    )
    shared = Behaviour(
        "set_epoch into a shared tensor",
        {"current_epoch": "torch.zeros((), dtype=torch.int64).share_memory_()"},
        'sample["phase"] = int($current_epoch)',
        setter=replace(set_epoch, body="$current_epoch.fill_(epoch)"),
    )
    logged = Behaviour(
        "set_epoch that only a log line reads",
        {"current_epoch": "0"},
        'logger.debug("Row %d of epoch %d", row, $current_epoch)',
        setter=set_epoch,
    )
    weighted = [
        (2, every_epoch),
        (2, last_epoch),
        (3, size),
        (2, switch),
        (2, options),
        (2, shared),
        (1, logged),
    ]
    return pick(rng, weighted)


@dataclass(frozen=True)
class Family:
    """A group of related behaviours, such as all the caches."""

    # This is given a generator, and the numbers of samples and of batches in an epoch.
    choose: Callable[[random.Random, int, int], Behaviour]
    function: str  # The generated function that runs for each sample gets this name.
    weight: float  # A family is chosen in proportion to this weight.
    suits_collate: bool = True  # False for work that people do only while they read a sample.


FAMILIES = (
    Family(counter, "warm_up", 3),
    Family(reader, "take_record", 1.5, suits_collate=False),
    Family(vocabulary, "encode_word", 2),
    Family(memory_bank, "mix_up", 1.5),
    Family(cache, "add_features", 4, suits_collate=False),
    Family(handle, "fetch_stored", 2, suits_collate=False),
    Family(scratch_buffer, "pad", 1.5),
    Family(scratch_file, "transcode", 1.5, suits_collate=False),
    Family(generator, "add_noise", 4),
    Family(statistics, "keep_statistics", 4),
    Family(schedule, "apply_schedule", 2.5),
)
