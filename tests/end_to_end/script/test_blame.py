"""Tests whether `loadertune run` tells a script's own failures from those that loadertune causes."""

import pytest
from helpers import first_run

from loadertune import LoadertuneError

pytestmark = pytest.mark.long
# `is_followed` is True only while loadertune has patched torch, so a test can make the script fail only then.
SCRIPT = """\
import sys, torch
is_followed = torch.autograd.backward.__code__.co_name != "backward"
weight = torch.ones(1, requires_grad=True)
optimizer = torch.optim.SGD([weight], lr=0.1)
{set_up}
for number, batch in enumerate(torch.utils.data.DataLoader(range(10**9))):
    (weight * batch).sum().backward()
    optimizer.step()
    open("model.pt", "w").close()
    {step}
"""


@pytest.mark.parametrize(
    ("set_up", "step", "is_ours"),
    [
        ("assert not is_followed", "", True),
        ("if is_followed: sys.exit(3)", "", True),
        ("", "assert number < 1 or not is_followed", True),
        ("assert False", "", False),
        ("", "assert number < 1", False),
    ],
)
def test_the_message_says_whether_loadertune_caused_the_failure(set_up, step, is_ours, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "train.py").write_text(SCRIPT.format(set_up=set_up, step=step))
    (tmp_path / "model.pt").write_text("a month of training")
    with pytest.raises(LoadertuneError, match=r"train\.py (failed|exited)") as raised:
        first_run()
    assert ("The cause is loadertune" in str(raised.value)) == is_ours
    assert (tmp_path / "model.pt").read_text() == "a month of training"
