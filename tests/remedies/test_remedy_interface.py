"""What the rest of loadertune relies on in every remedy. No test here starts a process."""

import ast
import json
import logging
import re
from dataclasses import astuple, fields

import pytest
import torch
from helpers import FIXTURES, ROOT, workload_with
from hypothesis import given
from hypothesis import strategies as st
from simulated_machine import SimulatedLoader, SimulatedMachine
from simulation import Load

from loadertune import LoadertuneError, remedies
from loadertune.remedies import PROBED_WRAPPERS, REMEDIES
from loadertune.remedies.costs import BatchCost, Costs, Sharing, StartCost
from loadertune.remedies.guard import GuardTraits
from loadertune.remedies.reused_buffers.printed import BufferPool
from loadertune.report import files
from loadertune.results import BatchShape, Settings
from loadertune.results.codec import encode

MB = 1 << 20
SOURCE = ROOT / "loadertune"
SAVED_WITH_A_CACHE = FIXTURES / "result-1-f15be65-cache.json"
WORKLOAD = workload_with(
    epochs=3,
    batches=100,
    samples=3200,
    import_seconds=1.0,
    batch=BatchShape(2 * MB, 2 * MB, 2, 1),
    wraps=True,
    cache_bytes=1 << 30,
    traits={"table_saving": 1e-3},
)
WORKERS = Settings(2, "fork")

every_remedy = pytest.mark.parametrize("remedy", REMEDIES.values(), ids=REMEDIES)
every_wrapper = pytest.mark.parametrize("wrapper", PROBED_WRAPPERS, ids=lambda wrapper: wrapper.parameter)


def folder_of(remedy):
    return ROOT / type(remedy).__module__.replace(".", "/")


def words_in_code(path):
    """Yields the line and the text of each name, attribute, imported module and whole string."""
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        for part in ("id", "attr", "arg", "name", "module", "value"):
            word = getattr(node, part, None)
            if isinstance(word, str):
                yield node.lineno, word


@every_wrapper
def test_a_wrapper_is_known_outside_its_folder_only_by_its_import_and_its_entry(wrapper):
    own_words = {wrapper.name, type(wrapper).__name__, wrapper.traits_class.__name__}
    # Other features also have a `draws` or a `batch_seconds`, which mean something else, and
    # the caches' base class takes their two times as arguments.
    own_words |= {field.name for field in fields(wrapper.traits_class)} - {
        "draws",
        "batch_seconds",
        "hit_seconds",
        "key_seconds",
    }
    places = set()
    for path in SOURCE.rglob("*.py"):
        if path.is_relative_to(folder_of(wrapper)):
            continue
        for line, word in words_in_code(path):
            if word in own_words or word.startswith(type(wrapper).__module__):
                places.add((path, line))
    assert [path for path, _ in places] == [SOURCE / "remedies" / "__init__.py"] * 2


def test_no_two_wrappers_save_a_trait_under_the_same_key():
    classes = [GuardTraits, *(wrapper.traits_class for wrapper in PROBED_WRAPPERS)]
    keys = [field.name for traits_class in classes for field in fields(traits_class)]
    assert len(keys) == len(set(keys))


def test_saved_traits_are_read_and_written_as_they_are():
    saved = json.loads(SAVED_WITH_A_CACHE.read_text())["workload"]["traits"]
    workload = files.load(SAVED_WITH_A_CACHE).workload
    assert REMEDIES["sample-cache"].traits(workload).cached_bytes == 1235
    assert REMEDIES["threads-8"].traits(workload).thread_gain == saved["thread_gain"]
    assert encode(workload)["traits"] == saved


@pytest.mark.parametrize("key", json.loads(SAVED_WITH_A_CACHE.read_text())["workload"]["traits"])
def test_a_file_with_a_damaged_trait_is_refused_by_name(key, tmp_path):
    document = json.loads(SAVED_WITH_A_CACHE.read_text())
    document["workload"]["traits"][key] = {"not": "this"}
    path = tmp_path / "result.json"
    path.write_text(json.dumps(document))
    field = re.escape(f"$.workload.traits.{key}")
    with pytest.raises(LoadertuneError, match=f"is damaged.*{field}"):
        files.load(path)


def test_the_thread_counts_are_one_parameter_with_the_weakest_first():
    strengths = [remedy.strength for remedy in REMEDIES.values() if remedy.parameter == "threads"]
    assert strengths == [2, 4, 8, 16, 32, 64]


@every_remedy
def test_a_remedy_predicts_a_change_only_in_the_phase_that_it_declares(remedy):
    """The search fits costs for each set of remedies in a phase, so a wrong label mixes up trials."""
    costs = Costs(BatchCost(0.8, 0.4), BatchCost(0.1, 0.4), send=0.01, receive=0.01)
    start = StartCost(serial=0.5, parallel=2, parallel_cpu=2, stall=5)
    new_start = remedy.start_cost(start, WORKLOAD)
    has_changed = {
        "loading": remedy.costs(costs, WORKERS, WORKLOAD, 4) != costs,
        "start": new_start.start_seconds(4, 4) != start.start_seconds(4, 4),
        "shutdown": new_start.shutdown_seconds(4, 4) != start.shutdown_seconds(4, 4),
    }
    changed = [phase for phase in has_changed if has_changed[phase]]
    if remedy.cures and not changed:
        return  # It is tried for the data's sake, and promises no gain.
    assert changed == [remedy.changes]


@given(seconds=st.floats(1e-6, 100), cpu=st.floats(0, 100), batch_bytes=st.integers(0, 1 << 32))
def test_no_remedy_promises_a_batch_for_less_than_nothing(seconds, cpu, batch_bytes):
    costs = Costs(BatchCost(seconds, cpu), BatchCost(seconds, cpu), send=0.01, receive=0.01)
    workload = WORKLOAD.but(batch=BatchShape(batch_bytes, batch_bytes, 1))
    for remedy in REMEDIES.values():
        for settings in (Settings(), WORKERS):
            new = remedy.costs(costs, settings, workload, 4)
            assert min(*astuple(new.cold), *astuple(new.warm), new.send, new.receive) >= 0, remedy.name


@pytest.mark.parametrize(
    ("name", "before", "traits", "seconds"),
    [
        ("threads-8", BatchCost(3.2, 0), {}, 0.4),  # Each thread waits for 4 of the 32 samples.
        ("threads-8", BatchCost(3.2, 3.2), {"thread_gain": 1.0}, 3.2),  # The GIL lets one thread compute.
        ("threads-8", BatchCost(3.2, 3.2), {"thread_gain": 8.0}, 0.8),  # There are only four cores.
        ("batched-indexing", BatchCost(3.2, 3.2), {"batch_seconds": 0.1}, 0.1),
        ("sample-cache", BatchCost(3.2, 3.2), {"hit_seconds": 0.01}, 0.32),
        ("kept-memory", BatchCost(0.1, 0.1), {}, 0.095),  # Two copies of 2 MB take 5 ms of page faults.
        ("kept-memory", BatchCost(0.1, 0.1, system=0.03), {}, 0.07),
    ],
)
def test_a_remedy_predicts_the_time_of_a_later_epochs_batch(name, before, traits, seconds):
    costs = REMEDIES[name].costs(Costs(before, before), Settings(), WORKLOAD.but(traits=traits), 4)
    assert costs.warm.seconds == pytest.approx(seconds, rel=0.01)


@pytest.mark.parametrize(
    ("name", "before", "seconds"),
    [
        ("preload", StartCost(parallel=1.5, parallel_cpu=1.5), 0.52),  # The import of torch took 1 s.
        ("parallel-start", StartCost(serial=1.0), 1.15),  # Only 50 ms of each second stays in turn.
    ],
)
def test_a_remedy_predicts_the_time_to_start_four_workers(name, before, seconds):
    assert REMEDIES[name].start_cost(before, WORKLOAD).start_seconds(4, 4) == pytest.approx(seconds)


@pytest.mark.parametrize(("name", "share_left"), [("by-value", 0.3), ("reused-buffers", 0.342)])
def test_a_remedy_predicts_the_share_of_the_hand_over_that_is_left(name, share_left):
    """Two workers that restart make 6 of an epoch's 100 batches before they have a buffer to reuse."""
    costs = Costs(BatchCost(1, 1), BatchCost(1, 1), send=1.0, receive=2.0)
    new = REMEDIES[name].costs(costs, WORKERS, WORKLOAD, 4)
    assert new.send == pytest.approx(share_left)
    assert new.receive == pytest.approx(2 * share_left)


def test_on_one_thread_a_batch_is_predicted_to_use_one_core():
    on_four_cores = BatchCost(seconds=0.1, cpu=0.4)
    costs = REMEDIES["one-thread"].costs(Costs(on_four_cores, on_four_cores), WORKERS, WORKLOAD, 4)
    assert costs.cold == BatchCost(seconds=0.1, cpu=0.1)


def test_with_private_descriptors_no_exit_is_predicted_to_stall():
    start = REMEDIES["private-descriptors"].start_cost(StartCost(exit=0.1, stall=5), WORKLOAD)
    assert start.shutdown_seconds(4, 4) == 0.1


@pytest.mark.parametrize(("megabytes", "share"), [(800, 0.25), (3200, 1.0), (9999, 1.0)])
def test_a_cache_serves_the_share_of_the_samples_that_fits(megabytes, share):
    workload = WORKLOAD.but(cache_bytes=megabytes * MB, traits={"cached_bytes": MB})
    assert remedies.warm_share(Settings(remedies=("sample-cache", "threads-2")), workload) == share
    assert remedies.warm_share(Settings(remedies=("threads-2",)), workload) == 0


@pytest.mark.parametrize(
    ("traits", "offered"),
    [
        (None, []),
        ({}, ["sample-cache", "threads"]),
        ({"batch_seconds": 0.001}, ["batched-indexing"]),
        ({"against_cache": "it is random"}, ["threads"]),
        ({"against_cache": "it is random", "decoders": ["cv2.imread"]}, ["decoder-cache", "threads"]),
        ({"decoders": ["one of a later release"]}, ["sample-cache", "threads"]),
        ({"table_saving": 1e-4}, ["sample-cache", "byte-table", "threads"]),
    ],
)
def test_the_traits_decide_which_wrappers_are_offered(traits, offered):
    workload = WORKLOAD.but(batch_size=64, traits=traits)
    wrappers = [wrapper for wrapper in PROBED_WRAPPERS if remedies.is_offered(wrapper, Settings(), workload)]
    assert [wrapper.parameter for wrapper in wrappers] == offered


def test_an_answer_has_at_most_one_cache():
    workload = WORKLOAD.but(traits={"decoders": ["cv2.imread"]})
    assert not remedies.usable("decoder-cache", Settings(remedies=("sample-cache",)), workload, "linux")
    assert not remedies.usable("sample-cache", Settings(remedies=("decoder-cache",)), workload, "linux")


TWO_PLACES = {
    "miss_seconds": 0.004,
    "cached_bytes": MB,
    "hit_seconds": 0.0001,
    "smaller_head": ["Resize"],
    "smaller_bytes": MB // 4,
    "smaller_hit_seconds": 0.001,
}


@pytest.mark.parametrize(("megabytes", "head"), [(4000, None), (1000, ("Resize",))])
def test_samples_are_kept_where_the_run_is_quickest_and_are_checked_there(megabytes, head):
    cache = REMEDIES["sample-cache"]
    workload = WORKLOAD.but(epochs=10, cache_bytes=megabytes * MB, traits=TWO_PLACES)
    assert cache.place(workload).head == head
    assert cache.place(cache.for_data_checks(workload)).head == head


def test_the_first_epoch_pays_for_filling_the_store():
    before = BatchCost(1, 1)
    workload = WORKLOAD.but(cache_bytes=1 << 40, traits={"decoded_bytes": MB})
    costs = REMEDIES["decoder-cache"].costs(Costs(before, before), WORKERS, workload, 4)
    assert costs.cold.seconds == pytest.approx(1.04, abs=0.001)


def test_each_of_several_machines_hits_only_what_it_has_been_dealt():
    workload = WORKLOAD.but(ranks=2, machines=2, epochs=3, traits={"cached_bytes": 1})
    assert REMEDIES["sample-cache"].warm_share(workload) == (0.5 + 0.75) / 2


def test_the_data_checks_read_through_a_small_cache_and_leave_out_threads_that_draw():
    settings = Settings(remedies=("sample-cache", "threads-8"))
    checked, workload = remedies.for_data_checks(settings, WORKLOAD.but(traits={"draws": True}))
    assert checked.remedies == ("sample-cache",)
    assert workload.cache_bytes == 256 * MB
    assert remedies.for_data_checks(settings, WORKLOAD)[0] == settings


def test_a_descriptor_is_counted_for_each_buffer_that_the_printed_pool_can_make():
    pool = BufferPool(megabytes=1)
    pool.usual_allocate = lambda size, device: torch.UntypedStorage(size)
    taken = [pool.take(64) for _ in range(100)]
    buffers = sum(storage is not None for storage in taken)
    sharing = REMEDIES["reused-buffers"].sharing(Sharing(), Settings(1, "fork"), WORKLOAD)
    assert sharing.descriptors == buffers


def test_debug_gives_each_reason_for_a_remedy_once(caplog):
    machine = SimulatedMachine(SimulatedLoader(Load(cpu=0.1), cores=4))
    with caplog.at_level(logging.DEBUG, "loadertune"):
        machine.tune()
    assert [message for message in caplog.messages if message.startswith("preload")] == [
        "preload is not offered with no workers: it acts only on workers.",
        "preload is not offered with fork workers and spawn workers: it is not safe or has no effect with"
        " those keywords on linux.",
        "preload is offered with forkserver workers.",
    ]
