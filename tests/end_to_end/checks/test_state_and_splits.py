"""Tests the checks for state that reading changes, and for the split of long streams, on real workers."""

import contextlib

import pytest
from helpers import linux_only, live, run_pasted, surveyed

from loadertune.answer.snippet import snippet_as_module
from loadertune.results import Settings

pytestmark = linux_only

# Each name is a number of workers, with "p" if they are persistent.
SETTINGS = {
    "0": Settings(),
    "1": Settings(1, "fork"),
    "1p": Settings(1, "fork", True),
    "4": Settings(4, "fork"),
    "4p": Settings(4, "fork", True),
}
ALL = "0 1 1p 4 4p"
AT_MOST_ONE = "0 1 1p"
ONE_COPY = "0 1p"

# Each row has a target, its finding, words that the finding must hold, and the settings that are left.
STATE = [
    ("counting_collate", "changing-state", "`collate_fn.batches` (", ONE_COPY),
    ("counting_collate(every=500, workers=4)", "changing-state", "`collate_fn.batches`", ONE_COPY),
    ("global_counter", "changing-state", "`CALLS`", ONE_COPY),
    ("global_counter(workers=4)", "changing-state", "`CALLS`", "0 4"),
    ("closure_counter", "changing-state", "`calls`", ONE_COPY),
    ("ClassCounter", "changing-state", "served`", ONE_COPY),
    ("NextInGetitem", "changing-state", "not from the index", "0"),
    ("Vocabulary", "changing-state", "`ids`", ONE_COPY),
    ("RareWords", "changing-state", "`ids`", ONE_COPY),
    ("RareClasses", "changing-state", "`ids`", ONE_COPY),
    ("RareClassesInAList", "changing-state", "`names`", ONE_COPY),
    ("BalancedByCycles", "changing-state", "`pools`", ONE_COPY),
    ("CountsInATensor", "changing-state", "`seen`", ONE_COPY),
    ("ExtendsItsVocabularyRarely", "changing-state", "`vocabulary`", ONE_COPY),
    ("ScaledByTheFirst", "changing-state", "`scale`", ONE_COPY),
    ("MixesWithThePrevious", "changing-state", "`bank`", ONE_COPY),
    ("EditsWhatItStores", "changing-state", "`records`", ONE_COPY),
    ("edits_with_restarting_workers", "changing-state", "`records`", "1 4"),
    ("EditsWhatItMemoizes", "changing-state", "its next read gives other values", ONE_COPY),
    ("CachesItsNoise", "changing-state", "`cache`", ONE_COPY),
    ("Curriculum", "changing-state", "`seen`", ONE_COPY),
    ("HarderFromEpochFive", "repeated-epoch", "`passes`", "0 1p 4p"),
    ("CountsLabels", "changing-state", "`label_counts`", "0"),
    ("NotesBrokenFiles", "changing-state", "`broken`", "0"),
    ("visits", "changing-state", "`log`", "0"),
    ("Converts", "scratch-file", "converted.npy", AT_MOST_ONE),
    ("ConvertsWithAProgram", "scratch-file", "out.txt", AT_MOST_ONE),
    ("SharedBuffer", "scratch-file", "`buffer`", AT_MOST_ONE),
    ("BuiltOnFirstUse", "repeated-randomness", "built on first use", ONE_COPY),
    ("rare_global_coin", "repeated-randomness", "`RARE`", ONE_COPY),
    ("seeded_by_worker_id", "repeated-randomness", "`collate_fn.generator`", "0 1p 4p"),
    ("LogsItsProgress", None, "", ALL),
    ("LeastRecentlyUsed", None, "", ALL),
    ("LastShard", None, "", ALL),
    ("ExtendsOnlyAList", None, "", ALL),
    ("Memoized", None, "", ALL),
    ("ReopensNowAndThen", None, "", ALL),
    ("OwnBuffer", None, "", ALL),
    ("SharedCounter", None, "", ALL),
    ("AppendsToALog", None, "", ALL),
    ("Resumable", None, "", ALL),
    ("ConvertsInATemporaryFolder", None, "", ALL),
    ("Converts('{pid}.npy')", None, "", ALL),
    ("Converts('{index}.npy')", None, "", ALL),
]
STREAMS = [
    ("Files(4000, 100, 'global')", "duplicated-samples", "Shuffle alike", AT_MOST_ONE),
    ("Files(4000, 100, 'global', noisy=True)", "duplicated-samples", "Shuffle alike", AT_MOST_ONE),
    ("Files(4000, 100, 'by-id')", "duplicated-samples", "Shuffle alike", AT_MOST_ONE),
    ("Files(4000, 100, 'system')", "unverified", "agree on the order", AT_MOST_ONE),
    ("Files(16, 20_000, 'by-id')", "duplicated-samples", "Shuffle alike", AT_MOST_ONE),
    ("Files(64, 5000, 'by-id', noisy=True, buffer=300)", "duplicated-samples", "alike", AT_MOST_ONE),
    ("Files(100_000, 1, 'global')", "duplicated-samples", "Shuffle alike", AT_MOST_ONE),
    ("Files(100, 2000, 'by-id', 'ranges')", "duplicated-samples", "Shuffle alike", AT_MOST_ONE),
    ("Files(100_000, 1, split='no-end')", "duplicated-samples", "overlap", AT_MOST_ONE),
    ("Files(102, 2000, split='floor')", "epoch-length-changes", "102 parts", AT_MOST_ONE),
    ("Files(4000, 100, 'by-epoch')", "repeated-randomness", "keep the seed", "0 1 4"),
    ("OnlyItsLengthIsDivided", "duplicated-samples", "the same samples", AT_MOST_ONE),
    ("StoresItsShare", "samples-differ", "`files`", "0 1 1p 4"),
    ("Limited('islice')", "epoch-length-changes", "100,000 items", AT_MOST_ONE),
    ("Limited('break')", "epoch-length-changes", "100,000 items", AT_MOST_ONE),
    ("Limited('endless')", "epoch-length-changes", "100,000 items", AT_MOST_ONE),
    ("SkipsItsFirstRows('after')", "unverified", "skips the first rows", AT_MOST_ONE),
    ("SkipsItsFirstRows('by-counting')", "unverified", "`position`", AT_MOST_ONE),
    ("DropsRepeats('after')", "unverified", "`seen`", AT_MOST_ONE),
    ("DropsRepeats('after', rows=600)", "duplicated-samples", "drops only the repeats", AT_MOST_ONE),
    ("GrowsHarder('own')", "unverified", "`served`", AT_MOST_ONE),
    ("SplitsFilesAndRows", "unverified", "only a part", AT_MOST_ONE),
    ("CutsEachRangeShort", "unverified", "only a part", AT_MOST_ONE),
    ("Packed(6400, twice=True)", "epoch-length-changes", "twice", AT_MOST_ONE),
    ("Packed(64_000, twice=True)", "unverified", "second split", AT_MOST_ONE),
    ("ByClass", "poorly-mixed", "Shuffle before", AT_MOST_ONE),
    ("ByClass(100_000)", "poorly-mixed", "Shuffle before", AT_MOST_ONE),
    ("Alternating", "poorly-mixed", "every 2 rows", AT_MOST_ONE),
    ("UnknownLength", "unverified", "no split", AT_MOST_ONE),
    ("unknown_with_workers", "unverified", "no split", "0 4 4p"),
    ("Files(4000, 100)", None, "", ALL),
    ("Files(4000, 100, 'alike', noisy=True)", None, "", ALL),
    ("Files(4000, 100, 'after')", None, "", ALL),
    ("Files(64, 5000, 'alike', noisy=True, buffer=300)", None, "", ALL),
    ("Files(100_000, 1, 'alike', 'ceil')", None, "", ALL),
    ("Files(100_000, 1, 'after', 'ranges')", None, "", ALL),
    ("Files(100, 2000, 'alike', 'ranges')", None, "", ALL),
    ("Files(100, 2000, split='hash')", None, "", ALL),
    ("Files(1, 100_000)", None, "", ALL),
    ("BillionsOfRows", None, "", ALL),
    ("Limited('divided')", None, "", ALL),
    ("Limited('before')", None, "", ALL),
    ("Limited('never')", None, "", ALL),
    ("SkipsItsFirstRows('before')", None, "", ALL),
    ("DropsRepeats('before')", None, "", ALL),
    ("GrowsHarder('whole')", None, "", ALL),
    ("SkipsByReading", None, "", ALL),
    ("Packed(1200)", None, "", ALL),
    ("Packed(64_000, 'alike')", None, "", ALL),
    ("ByClass(shuffles=None)", None, "", ALL),
    ("Synthetic", "repeated-randomness", "keep the seed", "0 1 4"),
    # The stream's fault is fixed as its finding says. That seed is the same in a persistent worker's epochs.
    ("ByClass(shuffles='before')", "repeated-randomness", "keep the seed", "0 1 4"),
]
IN_CI = (
    *("counting_collate", "NextInGetitem", "Vocabulary", "CountsLabels", "Converts", "LeastRecentlyUsed"),
    *("Files(4000, 100, 'global')", "Limited('islice')", "Files(4000, 100)", "ByClass"),
)


def cases(module, rows):
    """Yields each row as a pytest parameter, which is marked `long` unless it runs in CI."""
    for target, *rest in rows:
        marks = () if target in IN_CI else pytest.mark.long
        yield pytest.param(f"{module}:{target}", *rest, id=target, marks=marks)


@contextlib.contextmanager
def checking(target):
    """Runs the data checks on a target with forked workers, and gives the tuning that is under way."""
    with live(target, contexts=("fork",), budget=30) as run:
        surveyed(run)
        yield run


@pytest.mark.parametrize(
    ("target", "code", "words", "left"), [*cases("stateful", STATE), *cases("long_streams", STREAMS)]
)
def test_each_dataset_gets_its_known_finding(target, code, words, left, quick_starts):
    expected_codes = [code] if code else []
    with checking(target) as run:
        # Some findings concern only other start methods.
        findings = []
        for finding in run.findings:
            if any(finding.rules_out(settings) for settings in SETTINGS.values()):
                findings.append(finding)
        assert [finding.code for finding in findings] == expected_codes
        assert words in "".join(finding.message for finding in findings)
        allowed = [name for name, settings in SETTINGS.items() if run.allows(settings)]
        assert allowed == left.split()


@pytest.mark.long
@pytest.mark.parametrize("target", ["BuiltOnFirstUse", "rare_global_coin", "torch_generator_in_a_closure"])
def test_a_generator_is_reseeded_wherever_it_is_kept(target, quick_starts):
    reseeded = SETTINGS["4p"].adding("reseed")
    with checking(f"stateful:{target}") as run:
        run.checks.verify(reseeded)
        assert run.allows(reseeded)


def test_a_file_that_is_opened_on_first_use_gets_a_remedy_that_survives_a_read(tmp_path):
    cured = SETTINGS["4p"].adding("own-files")
    with checking("hazards:LazyHandle") as run:
        run.checks.verify(SETTINGS["4p"])
        assert not run.allows(SETTINGS["4p"])
        assert run.allows(cured)
        snippet = snippet_as_module(cured, run.log.workload)
    body = """\
import hazards
dataset = hazards.LazyHandle()
dataset[0]
loader = torch.utils.data.DataLoader(dataset, 32, shuffle=True, **loader_kwargs)
print(sum(int((wanted != got).sum()) for wanted, got in loader))"""
    assert run_pasted(snippet, body, tmp_path) == "0"


@pytest.mark.long
@pytest.mark.parametrize(
    ("target", "is_safe"),
    [
        ("stateful:Vocabulary", False),
        ("stateful:LeastRecentlyUsed", True),
        ("long_streams:Files(4000, 100, 'global')", False),
        ("long_streams:Files(64, 5000, 'alike')", True),
        ("long_streams:SplitByPythonsHash", False),
    ],
)
def test_the_verdict_is_the_same_where_nothing_can_be_forked(target, is_safe):
    with live(target, contexts=("spawn",)) as run:
        surveyed(run)
        assert run.allows(Settings(4, "spawn", True)) == is_safe
