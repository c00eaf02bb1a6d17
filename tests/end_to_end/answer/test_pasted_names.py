"""The user's worker_init_fn still runs once the answer is pasted, whatever its name and its file."""

import re
from dataclasses import replace
from pathlib import Path

import pytest
from helpers import linux_only, run_script, workload_with
from own_worker_init import calling, own_function, result_with

from loadertune.answer.snippet import snippet_for, with_whole_snippet
from loadertune.report.portable import portable_snippet
from loadertune.results import CallSite, Settings

pytestmark = linux_only
WITH_CODE = Settings(1, "fork", remedies=("by-value", "reseed"))


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def trained(top_level, kwargs="loader_kwargs"):
    """Runs a script that reads one loader, and returns the lines that it prints."""
    script = Path("train.py").absolute()
    script.write_text(f"""\
{top_level}
if __name__ == "__main__":
    from torch.utils.data import DataLoader
    print([int(batch) for batch in DataLoader([7], **{kwargs})])
""")
    return run_script(script).splitlines()


def pasted_as_told(snippet):
    """Returns what goes into the script: the snippet itself, or an import of the file that it asks for."""
    asked = re.match(r"# Save this as (\w+)\.py", snippet)
    if not asked:
        return snippet
    Path(f"{asked[1]}.py").write_text(snippet)
    return f"from {asked[1]} import loader_kwargs\n"


@pytest.mark.parametrize(
    ("name", "context"),
    [
        ("init_worker", "fork"),
        ("init_worker", "spawn"),
        ("seed", "fork"),  # The answer's worker_init_fn has a variable of this name.
        ("random", "fork"),  # The answer imports this.
        ("copy_out", "fork"),  # The answer defines this.
    ],
)
@pytest.mark.long
def test_a_function_with_one_of_the_answers_names_still_runs(name, context):
    snippet = snippet_for(WITH_CODE.but(multiprocessing_context=context), calling(f"__main__:{name}"))
    assert trained(own_function(name) + pasted_as_told(snippet)) == ["mine ran", "[7]"]


def test_three_answers_can_be_pasted_one_below_the_other():
    settings = Settings(1, "fork", remedies=("one-thread",))
    script = own_function("mine")
    for function in ("mine", "init_worker", "init_worker_2"):
        snippet = snippet_for(settings, calling(f"__main__:{function}"))
        script += snippet
    assert "Keep the code of your init_worker_2, which init_worker_3 calls." in snippet.replace("\n#", "")
    assert trained(script) == ["mine ran", "[7]"]


def test_a_second_answer_is_saved_beside_the_first():
    Path("loader_settings.py").write_text(own_function("init_worker"))
    snippet = snippet_for(WITH_CODE, calling("loader_settings:init_worker"))
    assert snippet.startswith("# Save this as loader_settings_2.py")
    assert trained(pasted_as_told(snippet)) == ["mine ran", "[7]"]


@pytest.mark.parametrize("name", ["init_worker", "my_init_worker", "val_init_worker"])
def test_a_validation_loaders_prefix_leaves_the_users_function_its_name(name):
    Path("data.py").write_text(own_function(name))
    training = result_with(Settings(), workload_with(site=CallSite("train.py:1", "DataLoader", ())))
    validation = result_with(
        WITH_CODE, calling(f"data:{name}", site=CallSite("train.py:2", "DataLoader", ()))
    )
    snippet = with_whole_snippet(replace(training, other_loaders=(validation,))).recommendation.snippet
    assert trained(snippet, "val_loader_kwargs") == ["mine ran", "[7]"]


def test_the_snippet_for_all_platforms_takes_a_free_name_too():
    result = result_with(WITH_CODE, calling("__main__:init_worker"))
    snippet = portable_snippet({"linux": (WITH_CODE, result)})
    assert trained(own_function("init_worker") + snippet) == ["mine ran", "[7]"]
