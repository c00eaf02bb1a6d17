"""On generated datasets, the checks allow no setting that changes the data, and rarely refuse a safe one.

Plain DataLoader runs give the truth. A verdict that refuses a safe setting is called *timid*.

To look into a seed that fails: ./dev python benchmarks/generated_datasets.py SEED --details, or --show.
"""

import pytest
from dataset_generator.comparison import MOST_TIMID_SHARE, compare, counts_of
from helpers import linux_only

pytestmark = linux_only

# These are a setter, a late counter, a dataset without state and a shuffled stream. All are quick to check.
QUICK_SEEDS = (0, 3, 4, 8)


def test_no_verdict_on_a_few_quick_seeds_is_wrong_or_timid(tmp_path):
    outcomes = list(compare(QUICK_SEEDS, jobs=1, cache=tmp_path))
    assert [str(outcome) for outcome in outcomes if outcome.is_wrong] == []
    assert [str(outcome) for outcome in outcomes if outcome.is_timid] == []


@pytest.mark.long
def test_no_verdict_on_a_thousand_seeds_is_wrong_and_few_are_timid(tmp_path):
    # Long streams mostly sleep, so there are more jobs than cores.
    outcomes = list(compare(range(1000), jobs=4, cache=tmp_path))
    counts = counts_of(outcomes)
    print(counts)
    # If nearly all cases were faulty, or nearly all correct, a constant verdict would pass.
    assert 400 < counts["correct with some setting of several workers"] < 700
    assert [str(outcome) for outcome in outcomes if outcome.is_wrong] == []
    timid = [str(outcome) for outcome in outcomes if outcome.is_timid]
    assert len(timid) <= MOST_TIMID_SHARE * len(outcomes), "\n".join(timid)
