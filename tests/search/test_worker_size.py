"""How large a spawned worker is taken to be, on simulated machines with little memory."""

from dataclasses import replace

import pytest
from helpers import workload_with
from simulated import answer, loader_of
from simulated_machine import SimulatedMachine
from simulation import Load

from loadertune.checks.judging import memory
from loadertune.protocol.reading import Reading
from loadertune.results import Ban, CallSite, Failure, MemoryInUse, Settings

MB = 1 << 20
WITH_A_MODEL = MemoryInUse(imports=300 * MB, dataset=1700 * MB)


def machine_with(worker_bytes, contexts=("spawn",), **facts):
    """Returns a machine with 4 GB free, whose training process has grown by 1.7 GB since importing torch."""
    load = Load(cpu=0.005, read=0.05, step=0.02, batches=1000, worker_bytes=worker_bytes)
    facts.setdefault("residence", WITH_A_MODEL)
    return SimulatedMachine(loader_of(load, 8, **facts), contexts=contexts, memory=4000 * MB)


def test_a_scripts_model_is_not_charged_to_its_workers():
    assert answer(machine_with(worker_bytes=200 * MB).run()).num_workers >= 3


@pytest.mark.parametrize("array_megabytes", [0, 900])
def test_before_any_is_measured_a_scripts_worker_is_charged_only_what_its_dataset_holds(array_megabytes):
    residence = replace(WITH_A_MODEL, arrays=array_megabytes * MB)
    workload = workload_with(1, 100, residence=residence, site=CallSite("train.py:1", "DataLoader", ()))
    one = memory.footprint(Settings(1, "spawn"), workload, [], "darwin")
    two = memory.footprint(Settings(2, "spawn"), workload, [], "darwin")
    assert (two.memory - one.memory) / MB == pytest.approx(200 + array_megabytes, abs=20)


def test_a_model_that_each_worker_builds_again_is_charged_once_one_was_measured():
    assert answer(machine_with(worker_bytes=1900 * MB).run()) == Settings()


@pytest.mark.parametrize("contexts", [("spawn",), ("fork", "spawn")])
def test_one_worker_is_started_before_all_are_ruled_out(contexts):
    machine = machine_with(200 * MB, contexts)
    loader = machine.loaders[0]
    read = loader.read

    def hang_if_forked(request):
        if request.settings.multiprocessing_context == "fork":
            return Reading(request.settings, failure=Failure("hang", "no batch came", on_lock=True))
        return read(request)

    loader.read = hang_if_forked
    assert answer(machine.tune()).num_workers >= 3


def test_the_users_own_spawned_workers_are_measured_before_they_are_ruled_out():
    own = Settings(4, "spawn", persistent_workers=True)
    result = machine_with(200 * MB, ("fork", "spawn"), own_settings=own).tune()
    assert not any(finding.rules_out(own) for finding in result.findings)


def test_no_worker_is_started_for_its_size_if_a_finding_rules_it_out():
    result = machine_with(200 * MB, bans=[Ban()]).tune()
    assert [calibration.settings.num_workers for calibration in result.calibrations] == [0]
