"""Whole tunings of hazards from the field. Each answer is pasted into a script, which checks its data."""

import os
import shutil
import subprocess
import tempfile

import pytest
from helpers import codes, linux_only, run_pasted, tuned

pytestmark = [linux_only, pytest.mark.long]
PASTED = """\
import itertools, os, {module}
dataset = {module}.{expression}
dataset = getattr(dataset, "dataset", dataset)
loader = lambda batch_size=32: torch.utils.data.DataLoader(dataset, batch_size, **loader_kwargs)
print({check})"""
EVERY_ROW_ONCE = "sorted(torch.cat(list(loader())).tolist()) == list(range({}))"
NO_SAMPLE_TWICE = (
    "len({x.numpy().tobytes() for kept in [loader()] for _ in 'ab' for batch in kept for x in batch}) == 1024"
)


@pytest.fixture
def answer(tmp_path):
    """Gives a function that tunes a TARGET, and requires that `check` is true with the pasted answer.

    That function returns the recommended settings and the codes of the findings.
    """

    def tune_and_paste(target, check, *flags):
        done, result = tuned(tmp_path, target, "--max-workers", 6, *flags, cwd=tmp_path)
        module, expression = target.split(":", 1)
        body = PASTED.format(module=module, expression=expression, check=check)
        assert run_pasted(done.stdout, body, tmp_path) == "True", done.stderr
        return result.recommendation.settings, codes(result)

    return tune_and_paste


@pytest.mark.parametrize("alike", [False, True])
@pytest.mark.parametrize(
    "stream",
    ["field_hazards:Dealt(8000, 1, {})", "field_hazards:Dealt(16, 500, {})", "libraries:Parquet('.', {})"],
)
def test_workers_stay_only_if_they_shuffle_alike(stream, alike, answer):
    settings, found = answer(stream.format(alike), EVERY_ROW_ONCE.format(8000))
    assert (settings.num_workers > 1) == alike
    assert ("duplicated-samples" in found) != alike


def test_a_stream_of_batches_keeps_every_row(answer):
    check = "sorted(torch.cat([b['id'] for b in loader(None)]).tolist()) == list(range(20_000))"
    _, found = answer("field_hazards:Triples()", check, "--batch-size", "none")
    assert "duplicated-samples" in found


def test_workers_may_sample_an_endless_stream_independently(answer):
    check = "len({tuple(b[:, 0].tolist()) for b in itertools.islice(loader(), 24)}) == 24"
    settings, found = answer("field_hazards:Draws()", check)
    assert settings.num_workers > 1
    assert "unverified" not in found


def test_the_answer_survives_a_look_at_the_first_sample(answer):
    settings, found = answer(
        "field_hazards:LazyDecoder()", f"dataset[0] == 0 and {EVERY_ROW_ONCE.format(512)}"
    )
    assert settings.multiprocessing_context != "fork"
    assert "fork-after-read" in found


def test_workers_that_leak_restart(answer):
    check = EVERY_ROW_ONCE.format(512)
    settings, found = answer("field_hazards:leaky()", check, "--epochs", 30, "--max-memory", "1GB")
    assert settings.num_workers > 1
    assert not settings.persistent_workers
    assert "worker-leak" in found


def test_a_cache_on_disk_is_not_damaged(answer):
    settings, found = answer("hazards:DiskCache()", EVERY_ROW_ONCE.format(512), "--batch-size", 4)
    assert settings.num_workers > 3
    assert found.isdisjoint({"error", "samples-differ"})


def test_a_shared_value_keeps_its_workers_on_a_mac(tmp_path):
    _, result = tuned(tmp_path, "hazards:SharedValue", "--like", "macos", "--epochs", 300, "--max-workers", 2)
    assert result.recommendation.settings.num_workers == 2
    assert "not-picklable" not in codes(result)


@pytest.mark.skipif(os.cpu_count() < 2, reason="needs a second core")
def test_workers_held_to_one_core_are_freed(answer):
    cores = "lambda _: len(os.sched_getaffinity(0))"
    check = f"next(iter(torch.utils.data.DataLoader(dataset, collate_fn={cores}, **loader_kwargs))) > 1"
    _, found = answer("field_hazards:confined()", check, "--batch-size", 8, "--contexts", "fork")
    assert "worker-affinity" in found


@pytest.mark.parametrize("target", ["libraries:albumentations()", "libraries:monai()"])
def test_a_librarys_generators_are_reseeded(target, answer):
    settings, found = answer(target, NO_SAMPLE_TWICE)
    assert settings.num_workers > 1
    assert "repeated-randomness" in found


@pytest.fixture
def postgres():
    """Starts a PostgreSQL server that listens on no port, and yields the folder of its socket."""
    if not shutil.which("initdb"):
        pytest.skip("needs PostgreSQL's programs on PATH")
    user = "nobody" if os.getuid() == 0 else None  # PostgreSQL refuses to run as root.
    with tempfile.TemporaryDirectory() as folder:
        os.chmod(folder, 0o777)

        def run(*command):
            subprocess.run([*command, "-D", "data"], user=user, cwd=folder, check=True)

        run("initdb", "--username", "tests", "--auth", "trust", "--no-sync")
        run("pg_ctl", "start", "--log", "log", "--options", f"-k {folder} -c listen_addresses=")
        yield folder
        run("pg_ctl", "stop", "--mode", "immediate")


@pytest.mark.parametrize("in_each_process", [False, True])
def test_workers_never_share_a_database_connection(in_each_process, postgres, answer):
    settings, found = answer(
        f"libraries:Postgres({postgres!r}, {in_each_process})", EVERY_ROW_ONCE.format(512)
    )
    assert (settings.num_workers > 1) == in_each_process
    assert ("shared-handle" in found) != in_each_process
