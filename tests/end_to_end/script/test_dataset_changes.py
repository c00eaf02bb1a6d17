"""`loadertune run` on scripts that change their dataset."""

import textwrap

import pytest
from changing_scripts import HEAD, LOOP
from helpers import cli, first_run, linux_only, paste_into, run_script

STEP = """
optimizer = torch.optim.SGD([torch.ones(1, requires_grad=True)], 1)
def step(): optimizer.step()
EPOCHS = 40
"""


def script(between, within):
    body = (
        LOOP.format(between=between, within=within)
        + "print(images.shape[1], photos.labels[-1] - int(labels[-1]))"
    )
    return f'{HEAD}{STEP}if __name__ == "__main__":\n{textwrap.indent(body, "    ")}'


def test_run_finds_a_late_change_even_with_no_step(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "train.py").write_text(script("if epoch == 30: photos.harden()", "pass"))
    assert [f.code for f in first_run(measures_step=False).training.findings][:1] == ["dataset-changes"]


@linux_only
@pytest.mark.long
@pytest.mark.parametrize(
    ("between", "within", "flags", "has_workers", "printed"),
    [
        ("if epoch == 30: photos.harden()", "pass", (), True, "8 0"),
        ("pass", "photos.labels = [label + 1 for label in photos.labels]", (), False, "4 1"),
        ("if epoch == 30: photos.harden()", "pass", ("--allow", "dataset-changes"), True, "4 0"),
    ],
)
def test_the_pasted_answer_delivers_the_changed_data_unless_allowed(
    between, within, flags, has_workers, printed, tmp_path
):
    (tmp_path / "train.py").write_text(script(between, within).replace("self.cache[i] = i", "pass"))
    done = cli("run", "--max-workers", 4, "--contexts", "fork", *flags, "train.py", cwd=tmp_path)
    assert ("dataset-changes" in done.stderr, '"num_workers": 0' not in done.stdout) == (True, has_workers), (
        done.stderr
    )
    paste_into(tmp_path / "train.py", done.stdout, "num_workers=0")
    assert run_script(tmp_path / "train.py").strip() == printed
