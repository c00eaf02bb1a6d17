"""However it is wrapped, no faulty dataset gets unsafe settings and no correct one loses its workers."""

import random

import pytest
from composed import SOURCES, wrappers_for
from helpers import linux_only, live

from loadertune.results import Settings

pytestmark = linux_only
# For each kind of fault that a source may have, this says which settings the fault makes unsafe.
IS_UNSAFE = {
    None: lambda settings: False,
    "several": lambda settings: settings.num_workers > 1,
    "persistent": lambda settings: settings.persistent_workers,
    "unseeded": lambda settings: "reseed" not in settings.remedies,
}
IN_CI = {("own-file-order", 0)}


def case(source, seed):
    """Returns a pytest parameter for this dataset inside one to three wrappers, which the seed chooses."""
    rng = random.Random(f"{source} {seed}")
    wrappers = rng.choices(list(wrappers_for(source)), k=rng.randint(1, 3))
    marks = () if (source, seed) in IN_CI else pytest.mark.long
    return pytest.param(source, wrappers, id="+".join([source, *wrappers, str(seed)]), marks=marks)


def all_cases():
    cases = []
    for source in SOURCES:
        cases += [case(source, seed) for seed in range(3)]
    return cases


@pytest.mark.parametrize(("source", "wrappers"), all_cases())
@pytest.mark.usefixtures("quick_starts")
def test_just_the_unsafe_settings_are_ruled_out(source, wrappers):
    fault = SOURCES[source][1]
    with live(f"composed:composed{(source, *wrappers)}", contexts=("fork",)) as run:
        run.checks.check_first_start_method()
        run.checks.ensure_a_reference()
        candidates = [Settings(3, "fork"), Settings(3, "fork", persistent_workers=True)]
        if fault == "unseeded":
            candidates.append(Settings(3, "fork").adding("reseed"))
        for settings in candidates:
            if run.allows(settings):
                run.checks.verify(settings)
        is_unsafe = IS_UNSAFE[fault]
        allowed = [str(settings) for settings in candidates if run.allows(settings)]
        safe = [str(settings) for settings in candidates if not is_unsafe(settings)]
        assert allowed == safe, run.findings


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
