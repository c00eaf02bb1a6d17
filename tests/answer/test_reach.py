"""An answer that is applied or pasted reaches only the loaders, and the code, that were checked."""

import re
from dataclasses import replace
from pathlib import Path

import pytest
from edited_scripts import enter_empty_project
from reach_scripts import EDITS_TO_THE_SAMPLE_CODE, HARMLESS_EDITS, TRAINING, edit, write_project
from script_results import FOUR, names_of, result_for

from loadertune import LoadertuneError
from loadertune.answer.apply.change import change_for
from loadertune.answer.reach.survey import Survey
from loadertune.report import files, next_steps
from loadertune.results import Settings

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create")

WITH_CODE = Settings(4, "spawn", remedies=("one-thread",))
HELPER = "def make(data, **more): return DataLoader(data, 4, **more)\n"
PLAIN_HELPER = "def make(data): return DataLoader(data, 4)\n"
LATER = "loader = make(Rows(Noise()))\nif args.other: loader = "

# With --other, each of these ends with a loader that was not checked.
OTHERS = {
    "a second caller": f"{PLAIN_HELPER}{LATER}make(Stream())",
    "another transform": f"{PLAIN_HELPER}{LATER}make(Rows(Flip()))",
    "no transform": f"{PLAIN_HELPER}{LATER}make(Rows())",
    "another split": f"{PLAIN_HELPER}{LATER}make(Rows(Noise(), split='test'))",
    "a collate function": f"{HELPER}{LATER}make(Rows(Noise()), collate_fn=pad)",
    "a subset of another": f"{PLAIN_HELPER}{LATER}make(Subset(Rows(Flip()), [0]))",
    "a subset of a duck": "class Duck(list): pass\nclass Goose(list): pass\n"
    "loader = DataLoader(Subset(Goose([1]) if args.other else Duck([1]), [0]))",
    "another helper object": "class Decoder: pass\nclass Other: pass\n"
    "loader = DataLoader(Rows(root=Other() if args.other else Decoder()))",
    "a helper's helper": f"{PLAIN_HELPER}def load(kind): return make(kind())\nloader = load(Rows)\n"
    "if args.other: loader = load(Stream)",
    "a method": "class Job:\n    def make(self, data): return DataLoader(data)\n"
    "loader = Job().make(Rows())\nif args.other: loader = Job().make(Stream())",
    "a loop": "for data in [Rows(), Stream()][: 1 + args.other]: loader = DataLoader(data)",
    "a comprehension": "*_, loader = [DataLoader(data) for data in [Rows(), Stream()][: 1 + args.other]]",
    "a branch": "if args.other: data = Stream()\nelse: data = Rows()\nloader = DataLoader(data)",
    "a conditional": "loader = DataLoader(Rows(Flip() if args.other else None))",
    "a table": "loader = DataLoader({False: Rows, True: Stream}[args.other]())",
    "getattr": "import data\nloader = DataLoader(getattr(data, ['Rows', 'Stream'][args.other])())",
    "a builder": "def build():\n    if args.other: return Stream()\n    return Rows()\n"
    "loader = DataLoader(build())",
    "an assignment": "data = Rows()\nif args.other: data.transform = Flip()\nloader = DataLoader(data)",
    "a list of steps": "loader = DataLoader(Rows(root=[Noise()] + [Flip()] * args.other))",
    "a switch": "loader = DataLoader(Rows(mix=args.other))",
    "a flag's collate function": "loader = DataLoader(Rows(), collate_fn=pad if args.other else None)",
    "a class that is built in two ways": "if args.other: data = Rows(Flip())\nelif args.root: data = Rows()\n"
    "else: data = Stream()\nloader = DataLoader(data)",
    "an alias of the class": "Other = Rows\ndata = Other(Flip()) if args.other else Rows()\n"
    "loader = DataLoader(data)",
    "an imported alias": "from data import Rows as Other\ndata = Other(Flip()) if args.other else Rows()\n"
    "loader = DataLoader(data)",
    "a namesake of the class": "import data\nclass Rows(list): pass\n"
    "rows = Rows([1]) if args.other else data.Rows()\nloader = DataLoader(rows)",
    "a class that makes another": "class Other:\n    def __new__(cls): return Rows(Flip())\n"
    "data = Other() if args.other else Rows()\nloader = DataLoader(data)",
    "a subclass": "class Other(Rows): pass\ndata = Other() if args.other else Rows()\n"
    "loader = DataLoader(data)",
    "a choice beside a choice of class": "data = Rows(mix=args.other) if args.root else Stream()\n"
    "loader = DataLoader(data)",
    "a collate function beside a choice of class": "data = Rows() if args.root else Stream()\n"
    "loader = DataLoader(data, collate_fn=pad if args.other else None)",
    "an unpacked collate function": "more = {}\nif args.other: more.update(collate_fn=pad)\n"
    "loader = DataLoader(Rows(), **more)",
    "a change beside a choice of class": "data = Rows() if args.root else Stream()\n"
    "if args.other: data.transform = Flip()\nloader = DataLoader(data)",
    "a change between two callers": f"{PLAIN_HELPER}data = Rows()\nloader = make(data)\n"
    "data.transform = Flip()\nif args.other: loader = make(data)",
    "a change through the other split": "from torch.utils.data import random_split\n"
    "data = Rows() if args.root else Stream()\ntrain, val = random_split(data, [8, 8])\n"
    "if args.other: val.dataset.transform = Flip()\nloader = DataLoader(train)",
    "a choice of class inside a wrapper": "class Both(Rows):\n"
    "    def __init__(self, inner): self.inner = inner\n"
    "data = Stream() if args.other else Rows()\nif args.root: data = Both(data)\nloader = DataLoader(data)",
    "a subset of only one class": "data = Stream() if args.other else Subset(Rows(), [0])\n"
    "loader = DataLoader(data)",
    "a choice within the branch of a class": "if args.root:\n    step = Noise()\n"
    "    if args.other: step = Flip()\n    data = Rows(step)\nelse: data = Stream()\n"
    "loader = DataLoader(data)",
    "a choice before the branch of a class": "step = Noise()\nif args.other: step = Flip()\n"
    "if args.root:\n    step = step\n    data = Rows(step)\nelse: data = Stream()\nloader = DataLoader(data)",
    "a global within the branch of a class": "def flip():\n    global step\n"
    "    if args.other: step = Flip()\n"
    "if args.root:\n    step = Noise()\n    flip()\n    data = Rows(step)\nelse: data = Stream()\n"
    "loader = DataLoader(data)",
    "two imports of one name": "if args.other: from augment import Flip as Step\n"
    "else: from augment import Noise as Step\nloader = DataLoader(Rows(Step()))",
    "by position": f"def make(data): return DataLoader(data, 4, False, None, None, 0)\n{LATER}make(Stream())",
}
ONLY_ONE = {
    "inline": "loader = DataLoader(Rows(Noise()), 4)",
    "a path from a flag": "data = Rows(Noise(), args.root)\nloader = DataLoader(data, 4)",
    "a helper with one caller": f"{PLAIN_HELPER}loader = make(Rows(Noise()))",
    "main": "def main(args): return DataLoader(Rows(root=args.root), 4)\nloader = main(args)",
    "each epoch": "data = Rows()\nfor epoch in range(1): loader = DataLoader(data, 4)",
    "a record that it keeps": "data = Rows()\nloader = DataLoader(data)\n"
    "for epoch in range(1): data.best = max(0, epoch)",
    "a split": "data = Rows()\ndata = Subset(data, [i for i in range(8)])\nloader = DataLoader(data)",
    "a builder that is called twice": "def build(t): return Rows(t)\nloader = DataLoader(build(Noise()))\n"
    "other = build(Flip())",
    "a subset that a flag takes": "data = Rows()\nif args.other: data = Subset(data, [0])\n"
    "loader = DataLoader(data)",
    "two splits through one helper": f"from torch.utils.data import random_split\n{PLAIN_HELPER}"
    "train, val = random_split(Rows(), [8, 8])\nloader = make(train)\nif args.other: make(val)",
    "a dict that is written out": "more = dict(batch_size=4)\nloader = DataLoader(Rows(), **more)\n"
    "other = DataLoader(Rows(), collate_fn=pad)",
    "a member": "class Job:\n    def __init__(self): self.data = Rows(root=args.root)\n"
    "    def make(self): return DataLoader(self.data)\nloader = Job().make()",
}


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setattr("threadpoolctl.threadpool_limits", lambda count: None)
    return enter_empty_project(tmp_path, monkeypatch)


def apply(result):
    """Writes a result's change and returns it, after checking that a second `apply` would change nothing."""
    change = change_for(result, Path.cwd())
    files.write_together(change.files)
    assert not change_for(result, Path.cwd()).files
    return change


def paste(result):
    """Does what the screen says, for an answer that goes around its call."""
    (instruction,) = next_steps.where_to_paste(result)
    wrapped = re.search(r"write (\w+)\((\w+)\)\(\.\.\.\) there", instruction)
    Path("pasted.py").write_text(result.recommendation.snippet)
    edit("train.py", f"{wrapped[2]}(", f"{wrapped[1]}({wrapped[2]})(")
    edit("train.py", "calls = []", f"calls = []\nfrom pasted import {wrapped[1]}")


def loader_with(*arguments):
    """Runs train.py with these arguments, and returns the last loader that it builds."""
    return names_of("train.py", *arguments)["loader"]


@pytest.mark.parametrize("adopt", [apply, paste])
@pytest.mark.parametrize("body", OTHERS.values(), ids=OTHERS)
def test_only_the_checked_loader_gets_the_answer(body, adopt):
    write_project(body)
    adopt(result_for(FOUR))
    assert loader_with().num_workers == 4
    assert loader_with("--root", "elsewhere").num_workers == 4
    assert loader_with("--other").num_workers == 0


@pytest.mark.parametrize("body", ONLY_ONE.values(), ids=ONLY_ONE)
def test_a_call_that_can_build_nothing_else_gets_plain_keywords(body):
    write_project(body)
    result = result_for(FOUR)
    assert "def " not in result.recommendation.snippet
    assert [path.name for path in apply(result).files] == ["train.py"]
    assert loader_with().num_workers == 4


def test_a_caller_in_another_script_does_not_get_the_answer():
    write_project("from loading import make\nloader = make(Rows())")
    Path("loading.py").write_text(f"from torch.utils.data import DataLoader\n{PLAIN_HELPER}")
    Path("predict.py").write_text("import data, loading\nloader = loading.make(data.Stream())\n")
    apply(result_for(FOUR))
    assert loader_with().num_workers == 4
    assert names_of("predict.py")["loader"].num_workers == 0


def test_an_earlier_releases_result_goes_by_the_datasets_class():
    write_project(OTHERS["a second caller"])
    result = result_for(FOUR)
    site = replace(result.workload.site, checked=None, set_up="", builds_others=False)
    apply(replace(result, workload=result.workload.but(site=site)))
    assert loader_with().num_workers == 4
    assert loader_with("--other").num_workers == 0


def test_the_usual_helper_is_edited_without_a_patch_of_torch():
    write_project(OTHERS["a second caller"])
    apply(result_for(FOUR))
    assert "return loader_settings.tuned(DataLoader)(data, 4)" in Path("train.py").read_text()
    assert "__init__" not in Path("loader_settings.py").read_text()


@pytest.mark.parametrize("adopt", [apply, paste])
@pytest.mark.parametrize(
    "body",
    [
        "loader = DataLoader(Rows(), worker_init_fn=seed if args.other else None)",
        "init = None\nif args.other: init = seed\nloader = DataLoader(Rows(), worker_init_fn=init)",
        f"{HELPER}loader = make(Rows())\nif args.other: loader = make(Rows(), worker_init_fn=seed)",
        "more = {'worker_init_fn': seed} if args.other else {}\nloader = DataLoader(Rows(), **more)",
        "make = functools.partial(DataLoader, worker_init_fn=args.other and seed or None)\n"
        "loader = make(Rows())",
        "def make(data, init=None): return DataLoader(data, worker_init_fn=init)\n"
        "loader = make(Rows())\nif args.other: loader = make(Rows(), seed)",
    ],
)
def test_a_worker_init_fn_that_the_tuning_did_not_see_runs_once(body, adopt):
    write_project(body)
    adopt(result_for(WITH_CODE))
    names = names_of("train.py", "--other")
    assert names["loader"].num_workers == 4
    names["loader"].worker_init_fn(7)
    assert names["calls"] == [7]


@pytest.mark.parametrize("change", HARMLESS_EDITS.values(), ids=HARMLESS_EDITS)
def test_apply_takes_no_notice_of_an_edit_beside_the_sample_code(change):
    write_project(TRAINING)
    result = result_for(FOUR)
    edit(*change)
    files.write_together(change_for(result, Path.cwd()).files)
    assert loader_with().num_workers == 4


EDITS_TO_THE_SCRIPT = {
    "the call": ("train.py", "DataLoader(data, 4)", "DataLoader(data, 4, collate_fn=pad)"),
    "a change between epochs": ("train.py", "model.rate = rate", "data.size = epoch"),
    "a computed change": ("train.py", "model.rate = rate", "setattr(data, str(rate), epoch)"),
}
REFUSED = EDITS_TO_THE_SAMPLE_CODE | EDITS_TO_THE_SCRIPT


@pytest.mark.parametrize("change", REFUSED.values(), ids=REFUSED)
def test_apply_refuses_once_other_code_makes_the_samples(change):
    write_project(TRAINING)
    result = result_for(FOUR)
    edit(*change)
    with pytest.raises(LoadertuneError, match="has changed since the tuning"):
        change_for(result, Path.cwd())


WITH_A_COUNT = "def make(data): return DataLoader(data, num_workers=args.workers)\nloader = make(Rows())\n"


@pytest.mark.parametrize(
    ("more", "is_unseen"),
    [
        ("", False),
        ("val = make(Rows(Flip()))", False),
        ("val = make(Stream() if args.other else Rows())", True),
        ("def test(): return make(Stream())", True),
        ("def test(): return DataLoader(Stream(), num_workers=args.workers)", True),
        ("def test(**more): return DataLoader(Stream(), **more)", True),
        ("def test(): return DataLoader(Stream(), num_workers=0)", False),
        ("def test(): return DataLoader(Stream())", False),
    ],
)
def test_a_loader_that_a_flag_may_reach_later_is_found(more, is_unseen):
    write_project(WITH_A_COUNT + more)
    result = result_for(FOUR, FOUR)
    sites = [loader.workload.site for loader in (result, *result.other_loaders)]
    survey = Survey(sites[0], Path.cwd())
    other_calls = list(survey.unseen_calls_with_a_count([site.place for site in sites]))
    assert (survey.has_unseen_uses(sites) or bool(other_calls)) == is_unseen


@pytest.mark.parametrize(
    "body",
    [
        "loader_settings = {}\nloader = DataLoader(Rows())",
        "def make(loader_settings): return DataLoader(Rows(), loader_settings)\nloader = make(4)",
    ],
)
def test_the_new_module_takes_no_name_of_a_variable(body):
    write_project(body)
    apply(result_for(WITH_CODE))
    assert loader_with().num_workers == 4


@pytest.mark.parametrize(
    "other_way",
    [
        "import sys\nsys.path.append('pkg')\nfrom loading import make",
        "import runpy\nmake = runpy.run_path('pkg/loading.py')['make']",
    ],
)
def test_an_edited_module_can_still_be_loaded_in_another_way(other_way):
    Path("pkg").mkdir()
    Path("pkg/loading.py").write_text("import torch\ndef make(): return torch.utils.data.DataLoader([1])\n")
    Path("other.py").write_text(f"{other_way}\nloader = make()\n")
    write_project("from pkg.loading import make\nloader = make()")
    apply(result_for(WITH_CODE))
    assert loader_with().num_workers == 4
    assert names_of("other.py")["loader"].num_workers == 4
