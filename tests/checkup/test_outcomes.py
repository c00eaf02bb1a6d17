"""Tests which settings a check reads with, and how it judges the findings, on a simulated machine."""

from dataclasses import replace

import pytest
from simulated import loader_of, requests_of
from simulated_machine import SimulatedMachine
from simulation import Load

from loadertune.checks.judging import data
from loadertune.checkup.script import check_found_loaders
from loadertune.checkup.target import check_target
from loadertune.options import Options
from loadertune.protocol import messages
from loadertune.protocol.found import BuiltAs, FoundLoader, FoundLoaders, TrainingStep
from loadertune.protocol.reading import Reading
from loadertune.report import checkup, terminal
from loadertune.report.progress import Progress
from loadertune.results import PICKLING, Ban, BatchShape, CallSite, Failure, Finding, Settings
from loadertune.target import Script, parse_target

FORKED = Settings(4, "fork")
PERSISTENT = FORKED.but(persistent_workers=True)
CHANGES_BETWEEN_EPOCHS = Finding("dataset-changes", "It changes.", "problem", bans=(Ban(persistent=True),))


def a_loader(own=FORKED, findings=(), **facts):
    """Returns a simulated loader that has the settings `own`, and reports these findings when it is built."""
    loader = loader_of(Load(cpu=0.001, batches=20), 4, own_settings=own, default_context="fork", **facts)
    loader.findings = tuple(findings)
    return loader


def checked(loader, **options):
    """Returns the loader's part of the result, and the machine that it was checked on."""
    machine = SimulatedMachine(loader)
    given = Options(parse_target("simulated:load"), **options)
    (outcome,) = check_target(given, Progress(None), machine.environment).loaders
    return outcome, machine


def codes(findings):
    return [finding.code for finding in findings]


def failing(loader, failure, when):
    """Makes the loader's readings fail under the settings for which `when` is true."""
    read = loader.read

    def read_or_fail(request):
        if when(request.settings):
            return Reading(request.settings, failure=failure)
        return read(request)

    loader.read = read_or_fail
    return loader


def test_nothing_is_timed_and_no_remedy_is_used():
    result, machine = checked(a_loader())
    assert result.outcome == "passed"
    assert requests_of(machine, messages.Measure | messages.Calibrate) == []
    assert {request.settings.remedies for request in requests_of(machine, messages.Read)} == {()}


@pytest.mark.parametrize(
    ("own", "workers", "settings", "settings_from"),
    [
        (PERSISTENT, None, PERSISTENT, "own"),
        (PERSISTENT, 4, PERSISTENT, "own"),
        (Settings(2, "spawn", True), 7, Settings(7, "spawn", True), "asked"),
        (PERSISTENT, 0, Settings(), "asked"),
        (Settings(), None, Settings(), "own"),
        (Settings(), 3, Settings(3, "fork"), "asked"),
        (None, None, Settings(2, "fork"), "example"),
        (None, 0, Settings(), "asked"),
    ],
)
def test_the_workers_option_changes_only_the_count_in_the_users_settings(
    own, workers, settings, settings_from
):
    result, _ = checked(a_loader(own), workers=workers)
    assert result.settings == settings
    assert result.settings_from == settings_from
    assert result.outcome == "passed"


@pytest.mark.parametrize(("own", "outcome"), [(FORKED, "problem"), (Settings(2, "spawn"), "passed")])
def test_wrong_data_counts_only_under_the_checked_start_method(own, outcome):
    loader = a_loader(own)
    loader.changes_the_data = lambda settings: settings.multiprocessing_context == "fork"
    result, _ = checked(loader)
    assert result.outcome == outcome


def test_an_allowed_problem_passes_and_is_still_shown():
    loader = a_loader()
    loader.changes_the_data = lambda settings: settings.num_workers > 0
    result, _ = checked(loader, allow=("samples-differ",))
    assert result.outcome == "passed"
    assert "samples-differ" in codes(result.notes)


def test_allowing_unverified_data_hides_no_problem():
    loader = a_loader()
    loader.changes_the_data = lambda settings: settings.num_workers > 0
    result, _ = checked(loader, allow=("unverified",))
    assert codes(result.findings) == ["samples-differ"]


@pytest.mark.parametrize(
    ("own", "finding", "outcome"),
    [
        (PERSISTENT, CHANGES_BETWEEN_EPOCHS, "problem"),
        (FORKED, CHANGES_BETWEEN_EPOCHS, "passed"),
        (FORKED, replace(CHANGES_BETWEEN_EPOCHS, bans=(Ban(),)), "problem"),
        (PERSISTENT, replace(CHANGES_BETWEEN_EPOCHS, level="note"), "unverified"),
        (FORKED, replace(CHANGES_BETWEEN_EPOCHS, level="note"), "passed"),
        (FORKED, Finding("unsplit-between-ranks", "They overlap.", "problem"), "problem"),
        (FORKED, Finding("no-distributed-sampler", "Each reads all."), "unverified"),
        (FORKED, Finding("worker-affinity", "They share a core.", "problem"), "passed"),
        (FORKED, Finding("epoch-length-changes", "", "problem", bans=(Ban(unless_workers=4),)), "unverified"),
    ],
)
def test_a_finding_is_a_problem_a_doubt_or_a_note(own, finding, outcome):
    result, _ = checked(a_loader(own, [finding]))
    assert result.outcome == outcome


@pytest.mark.parametrize(("doubted", "outcome"), [("rng", "passed"), ("image", "unverified")])
def test_allowing_a_finding_settles_only_the_doubt_about_the_same_state(monkeypatch, doubted, outcome):
    monkeypatch.setattr(data, "doubt_about", lambda *_: f"`{doubted}` could not be compared")
    repeats = Finding("repeated-randomness", "Each has a copy of `rng`.", "problem", bans=(Ban(),))
    result, _ = checked(a_loader(findings=[repeats]), allow=("repeated-randomness",))
    assert result.outcome == outcome


@pytest.mark.parametrize("code", ["error", "hang", "worker-died"])
def test_workers_that_fail_are_a_problem(code):
    loader = failing(a_loader(), Failure(code, "it failed"), when=lambda settings: settings.num_workers > 0)
    result, _ = checked(loader)
    assert result.outcome == "problem"
    assert codes(result.findings) == [code]


@pytest.mark.parametrize("own", [FORKED, Settings()])
def test_a_dataset_that_always_raises_is_a_problem(own):
    result, _ = checked(failing(a_loader(own), Failure("error", "it raised"), when=lambda settings: True))
    assert codes(result.findings) == ["error"]


@pytest.mark.parametrize("own", [FORKED, Settings()])
@pytest.mark.parametrize(("allow", "outcome"), [((), "unverified"), (("unverified",), "passed")])
def test_a_budget_that_ends_first_leaves_the_data_unverified(own, allow, outcome):
    loader = failing(a_loader(own), Failure("out-of-time", "the budget ended"), when=lambda settings: True)
    result, _ = checked(loader, allow=allow)
    assert result.outcome == outcome


def test_slow_samples_are_not_taken_for_a_hang():
    loader = a_loader()
    read = loader.read
    has_read_in_process = False

    def read_slowly(request):
        """Workers seem to hang until a reading without them has shown how slow a sample is."""
        nonlocal has_read_in_process
        if request.settings.num_workers == 0:
            has_read_in_process = True
        elif not has_read_in_process:
            return Reading(request.settings, failure=Failure("hang", "no batch came"))
        return replace(read(request), sample_seconds=13.0)

    loader.read = read_slowly
    result, _ = checked(loader)
    assert result.outcome == "passed"


def test_workers_that_would_run_the_script_again_are_not_started():
    unguarded = Finding("no-main-guard", "It would train again.", bans=(Ban(contexts=PICKLING),))
    result, machine = checked(a_loader(Settings(2, "spawn"), [unguarded]))
    assert result.outcome == "problem"
    assert requests_of(machine, messages.Read) == []


def test_more_workers_of_a_stream_than_fit_in_memory_are_not_started():
    machine = SimulatedMachine(a_loader(stream=True), memory=1 << 30)
    options = Options(parse_target("simulated:load"), workers=5000)
    assert check_target(options, Progress(None), machine.environment).outcome == "unverified"
    assert requests_of(machine, messages.Read) == []


def test_windows_cannot_fork():
    result, _ = checked(a_loader(), like="windows")
    assert result.outcome == "problem"


def test_each_loader_of_a_script_gets_its_own_outcome():
    validation = a_loader()
    validation.changes_the_data = lambda settings: settings.num_workers > 0
    machine = SimulatedMachine(a_loader(), validation)
    found = []
    for number in (1, 2):
        site = CallSite(f"train.py:{number}", "DataLoader", ())
        found.append(FoundLoader(number, site, (number, 1), TrainingStep()))
    # The last two were never read, and only one of those has workers.
    settings = [FORKED, FORKED, FORKED, Settings()]
    built = tuple(BuiltAs(f"train.py:{number}", own) for number, own in enumerate(settings, start=1))
    script = Script("train.py", found=FoundLoaders(tuple(found), built=built))

    loaders = check_found_loaders(Options(script), Progress(None), machine.environment)

    outcomes = {loader.name: loader.outcome for loader in loaders}
    assert outcomes == {"train.py:1": "passed", "train.py:2": "problem", "train.py:3": "unverified"}


@pytest.mark.parametrize(("is_persistent", "notes"), [(False, 1), (True, 0)])
def test_workers_that_would_run_out_of_files_late_in_the_run_get_a_note(is_persistent, notes):
    loader = a_loader(Settings(8, "spawn", is_persistent), epochs=60, batch=BatchShape(800, 800, 2, 2))
    machine = SimulatedMachine(loader)
    (node,) = machine.nodes("spawn", "macos")
    mac = replace(node.machine, platform="darwin", descriptor_limit=256)
    machine.nodes = lambda *_: (replace(node, machine=mac),)
    options = Options(parse_target("simulated:load"))

    result = check_target(options, Progress(None), machine.environment)

    assert result.outcome == "passed"
    assert terminal.render(checkup.screen(result, details=False)).count("Note (descriptor-limit)") == notes


def test_the_screen_says_how_much_was_read_and_what_for():
    machine = SimulatedMachine(a_loader())
    result = check_target(Options(parse_target("simulated:load")), Progress(None), machine.environment)
    loader = replace(result.loaders[0], samples_read=5, samples_in_all=96)
    text = terminal.render(checkup.screen(replace(result, loaders=(loader,)), details=False))
    assert "5 of its 96 samples" in " ".join(text.split())
    assert "with workers and without" in text
