"""`tune` refuses a bad option with a message that says what is wrong."""

import pytest

from loadertune import LoadertuneError, tune


@pytest.mark.parametrize(
    ("options", "said"),
    [
        ({"budget": "soon"}, "--budget needs a duration"),
        ({"budget": 0}, "more than zero"),
        ({"step_time": -1}, "--step-time"),
        ({"step_time": float("nan")}, "--step-time"),
        ({"max_memory": "8"}, "with a unit"),
        ({"epochs": 0}, "--epochs"),
        ({"contexts": "fork,thread"}, "'thread'"),
        ({"like": "windows", "contexts": "fork"}, "no fork"),
        ({"output": "absent/result.json"}, "does not exist"),
        ({"output": "pkg"}, "is a folder"),
        ({"study": "my_data.py"}, "not an Optuna study"),
    ],
)
def test_bad_options_are_refused_before_anything_starts(options, said, tmp_path, monkeypatch):
    (tmp_path / "pkg").mkdir()
    (tmp_path / "my_data.py").write_text("rows = [1, 2, 3, 4]\n")
    monkeypatch.chdir(tmp_path)
    with pytest.raises(LoadertuneError, match=said):
        tune("never_imported:x", **options)
