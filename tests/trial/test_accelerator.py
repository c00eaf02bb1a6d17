"""A trial chooses the right device, and copies to it every tensor that the device can take."""

from dataclasses import dataclass
from types import SimpleNamespace

import pytest
import torch
from helpers import workload_with
from imitated_devices import imitated
from mixed_batches import Mixed
from torch.utils.data import DataLoader

from loadertune.checks.workers_on_the_gpu.judge import WorkersOnTheGpu
from loadertune.errors import LoadertuneError
from loadertune.options import Options, parse_options
from loadertune.protocol.found import FoundLoaders
from loadertune.protocol.messages import Build
from loadertune.results import Settings
from loadertune.script.inside.devices import copy_seconds
from loadertune.target import Script, parse_target
from loadertune.trial.timing.accelerator import find_accelerator
from loadertune.trial.timing.consumer import consume
from loadertune.trial.timing.device_choice import DeviceChoice

TARGET = parse_target("a:b")


@pytest.mark.parametrize(("local_rank", "index"), [(1, 1), (6, 2)])
def test_the_ranks_take_the_four_devices_in_turn(local_rank, index):
    with imitated("cuda"):
        assert find_accelerator("cuda", local_rank).device.index == index


def test_a_device_number_that_does_not_exist_is_refused():
    with imitated("cuda"), pytest.raises(LoadertuneError, match="cuda:0 to cuda:3"):
        find_accelerator("cuda:4")


def test_a_kind_of_device_that_the_machine_lacks_is_refused():
    with pytest.raises(LoadertuneError, match="no tpu device"):
        find_accelerator("tpu")


def test_a_bare_number_is_refused_as_a_device():
    with pytest.raises(LoadertuneError, match="such as cuda"):
        parse_options("a:b", device="0")


def test_mps_is_chosen_without_a_flag_and_cannot_pin():
    with imitated("mps"):
        accelerator = find_accelerator()
    assert accelerator.device.type == "mps"
    assert not accelerator.can_pin


@pytest.mark.parametrize("kind", ["cuda", "mps"])
def test_every_tensor_of_an_ordinary_batch_is_copied(kind):
    (batch,) = DataLoader(Mixed(2), batch_size=2)
    with imitated(kind) as device:
        consume(batch, find_accelerator())
    assert device.events.count(f"copy to {kind}:0") == 9


def test_copies_to_mps_block_and_need_no_synchronize():
    with imitated("mps") as mps:
        consume(torch.ones(2), find_accelerator())
    assert mps.events == ["context mps:0", "copy to mps:0"]


@dataclass
class Record:
    odd: object
    image: torch.Tensor


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "make",
    [
        lambda: torch.ones(9000, dtype=torch.complex128),
        lambda: torch.ones(9000).to(torch.float8_e5m2),
        lambda: torch.ones(9000).to_sparse(),
        lambda: torch.ones(100, 100).double().to_sparse_csr(),
        lambda: torch.nested.nested_tensor([torch.ones(9000), torch.ones(2)]),
        lambda: torch.quantize_per_tensor(torch.ones(90000), 1.0, 0, torch.quint8),
        lambda: torch.ones(9000, device="meta"),
        lambda: [None, "text", b"bytes", object()],
    ],
    ids=["complex128", "float8", "sparse", "csr", "nested", "quantized", "meta", "no tensors"],
)
def test_what_mps_refuses_stays_on_the_host_and_the_rest_is_copied(make):
    batch = Record(make(), torch.ones(2))
    with imitated("mps") as mps:
        consume(batch, find_accelerator())
    assert mps.events.count("copy to mps:0") == 1


def test_a_scripts_copy_is_timed_on_its_own_device_alone():
    with imitated("cuda", DEVICE_FULL=0) as cuda:
        assert copy_seconds(torch.ones(2), {"cpu", "cuda:3"}) > 0
    assert cuda.contexts == {torch.device("cuda:3")}


def test_a_copy_that_does_not_fit_beside_the_model_takes_nothing_off_the_step():
    with imitated("cuda", DEVICE_ROOM=4):
        assert copy_seconds(torch.ones(2), {"cuda:0"}) == 0


def test_a_model_on_a_device_that_torch_cannot_await_gets_no_copies():
    assert copy_seconds(torch.ones(2), {"xla:0"}) == 0
    assert choice_for(script_on("xla:0")).take(pins_already=False) is None


def script_on(*devices, by_rank=()):
    """Returns a script whose model was found on these devices. `by_rank` has one device for each rank."""
    ranks = tuple(FoundLoaders((), (name,)) for name in by_rank)
    return Script("train.py", found=FoundLoaders((), devices, by_rank=ranks))


def choice_for(target, **options):
    """Returns the `DeviceChoice` of a trial process that may use a device if one is free."""
    return DeviceChoice(Build(Options(target, **options), "if free"))


def codes_of(choice):
    """Returns the codes of the findings that choosing the device has made."""
    return [finding.code for finding in choice.findings]


@pytest.mark.parametrize("name", [None, "cuda"])
def test_a_rank_of_a_script_keeps_the_gpu_that_the_script_gave_it(name, monkeypatch):
    monkeypatch.setenv("RANK", "1")
    monkeypatch.setenv("LOCAL_RANK", "1")
    script = script_on("cuda:4", by_rank=["cuda:4", "cuda:5"])
    with imitated("cuda", DEVICE_COUNT=8) as cuda:
        choice_for(script, ranks=2, device=name).take(pins_already=False)
    assert cuda.contexts == {torch.device("cuda:5")}


def test_a_scripts_current_device_stays():
    with imitated("cuda"):
        choice_for(script_on("cuda:3")).take(pins_already=False)
        assert torch.cuda.current_device() == 0


@pytest.mark.parametrize(
    ("current", "pins_already", "codes"), [(0, False, ["pins-elsewhere"]), (0, True, []), (3, False, [])]
)
def test_pinning_is_not_offered_where_it_would_take_another_gpu(current, pins_already, codes):
    choice = choice_for(script_on("cuda:3"))
    with imitated("cuda"):
        torch.cuda.set_device(current)
        accelerator = choice.take(pins_already)
    assert codes_of(choice) == codes
    assert accelerator.can_pin == (not codes)


@pytest.mark.parametrize(
    ("target", "options", "count", "codes"),
    [
        (TARGET, {}, 8, ["one-process"]),
        (TARGET, {}, 1, []),
        (TARGET, {"device": "cuda:3"}, 8, []),
        (TARGET, {"ranks": 8}, 8, []),
        (script_on("cuda:0"), {}, 8, []),
    ],
)
def test_a_target_on_several_gpus_is_said_to_be_for_one_process(target, options, count, codes, monkeypatch):
    monkeypatch.setenv("LOCAL_RANK", "0")
    choice = choice_for(target, **options)
    with imitated("cuda", DEVICE_COUNT=count):
        choice.take(pins_already=False)
    assert codes_of(choice) == codes


@pytest.mark.parametrize(
    ("settings", "is_ruled_out"),
    [
        (Settings(), False),
        (Settings(2, "spawn"), False),
        (Settings(3, "spawn"), True),
        (Settings(2, "spawn", persistent_workers=True), True),
        (Settings(2, "spawn", prefetch_factor=4), True),
    ],
)
def test_workers_that_use_cuda_take_no_more_of_it_than_the_users_own(settings, is_ruled_out):
    own = Settings(2, "spawn")
    (finding,) = WorkersOnTheGpu().judge_measurement(True, own, workload_with(own_settings=own))
    assert finding.rules_out(settings) == is_ruled_out


def test_tensors_are_found_wherever_a_batch_holds_them_and_columns_are_not_walked():
    class Column(list):
        def __iter__(self):
            raise AssertionError

    batch = SimpleNamespace(
        parts={"a": [torch.ones(1)] * 100, "b": (torch.ones(2), "text")}, ids=[Column(range(512))] * 64
    )
    batch.kind = type("Kind", (), {"__slots__": (), "table": torch.ones(3)})
    batch.lenient = type("Lenient", (), {"__getattr__": lambda *_: None})()
    copied = []

    def copy_and_refuse_none(tensors):
        copied.extend(tensors)
        return []

    consume(batch, SimpleNamespace(copy=copy_and_refuse_none))
    assert len(copied) == 101
