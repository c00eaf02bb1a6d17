"""However it is wrapped, no faulty dataset gets unsafe settings and no correct one loses its workers."""

import random

import pytest
from composed import SOURCES, wrappers_for
from helpers import linux_only, live

from loadertune.results import Settings

pytestmark = linux_only
IS_UNSAFE = {
    None: lambda settings: False,
    "several": lambda settings: settings.num_workers > 1,
    "persistent": lambda settings: settings.persistent_workers,
    "unseeded": lambda settings: "reseed" not in settings.remedies,
}
IN_CI = {("own-file-order", 0)}


def case(source, seed):
    rng = random.Random(f"{source} {seed}")
    wrappers = rng.choices(list(wrappers_for(source)), k=rng.randint(1, 3))
    marks = () if (source, seed) in IN_CI else pytest.mark.long
    return pytest.param(source, wrappers, id="+".join([source, *wrappers, str(seed)]), marks=marks)


@pytest.mark.parametrize(("source", "wrappers"), [case(source, n) for source in SOURCES for n in range(3)])
@pytest.mark.usefixtures("quick_starts")
def test_just_the_unsafe_settings_are_ruled_out(source, wrappers):
    fault = SOURCES[source][1]
    with live(f"composed:composed{(source, *wrappers)}", contexts=("fork",)) as run:
        run.checks.check_first_start_method()
        run.checks.ensure_a_reference()
        many = [Settings(3, "fork", persistent) for persistent in (False, True)]
        many += [many[0].adding("reseed")] * (fault == "unseeded")
        for settings in many:
            if run.allows(settings):
                run.checks.verify(settings)
        allowed = [str(settings) for settings in many if run.allows(settings)]
        assert allowed == [str(s) for s in many if not IS_UNSAFE[fault](s)], run.findings


@pytest.mark.parametrize(
    ("factory", "expected"),
    [
        ("rare_generator", {"repeated-randomness"}),
        ("rare_file_in_a_split", {"shared-handle"}),
        pytest.param("rare_file_without_batches", {"shared-handle"}, marks=pytest.mark.long),
        pytest.param("no_rare_part", set(), marks=pytest.mark.long),
    ],
)
@pytest.mark.usefixtures("quick_starts")
def test_one_unsafe_part_among_hundreds_is_found(factory, expected):
    several = Settings(2, "fork")
    with live(f"rare_parts:{factory}", contexts=("fork",)) as run:
        run.checks.ensure_a_reference()
        run.checks.verify(several)
        assert {finding.code for finding in run.findings if finding.rules_out(several)} == expected
