"""After `apply`, a program still loads in every way that it did, and still calls its own worker_init_fn."""

import importlib
import importlib.util
import os
import runpy
import sys
from pathlib import Path

import pytest
from edited_scripts import enter_empty_project
from reach_scripts import write_project
from script_results import as_a_script, names_of, result_for

from loadertune import LoadertuneError
from loadertune.answer.apply.change import change_for
from loadertune.report import files
from loadertune.results import Settings

pytestmark = [
    pytest.mark.filterwarnings("ignore:This DataLoader will create"),
    pytest.mark.filterwarnings("ignore::ImportWarning"),
]

WITH_CODE = Settings(4, "spawn", remedies=("one-thread",))
MAKE = "import torch\ndef make(): return torch.utils.data.DataLoader([1])\n"


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setattr("threadpoolctl.threadpool_limits", lambda count: None)
    return enter_empty_project(tmp_path, monkeypatch)


def write_files(contents):
    for name, text in contents.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_bytes(text.encode())


def tune_and_apply(answer=WITH_CODE):
    """Applies an answer for the loader of train.py, and checks that applying it again changes nothing."""
    result = result_for(answer)
    files.write_together(change_for(result, Path.cwd()).files)
    assert not change_for(result, Path.cwd()).files


def with_its_package():
    return vars(importlib.import_module("pkg.loading"))


def with_the_option_m():
    return runpy.run_module("pkg.loading", run_name="__main__")


def as_a_script_from_another_folder():
    sys.path[0] = os.path.abspath("pkg")
    return runpy.run_path(os.path.abspath("pkg/loading.py"), run_name="__main__")


def by_its_bare_name():
    sys.path[0] = os.path.abspath("pkg")
    return vars(importlib.import_module("loading"))


def from_the_folder_above():
    sys.path[0] = os.path.abspath("..")
    return vars(importlib.import_module("project.pkg.loading"))


def by_its_path(name="loading"):
    spec = importlib.util.spec_from_file_location(name, os.path.abspath("pkg/loading.py"))
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return vars(module)


def by_its_path_in_a_made_up_package():
    return by_its_path("made_up.loading")


TUNED_AS = {
    "package": "from pkg.loading import make\nloader = make()\n",
    "bare name": "import sys\nsys.path.append('pkg')\nfrom loading import make\nloader = make()\n",
}
BY_NAME = [with_its_package, with_the_option_m, as_a_script_from_another_folder, by_its_bare_name]
BY_NAME.append(from_the_folder_above)
BY_PATH = [by_its_path, by_its_path_in_a_made_up_package]


@pytest.mark.parametrize("has_an_init", [False, True])
@pytest.mark.parametrize("script", TUNED_AS.values(), ids=TUNED_AS)
@pytest.mark.parametrize("load", [*BY_NAME, *BY_PATH])
def test_the_edited_file_loads_in_a_way_that_the_project_does_not_show(load, script, has_an_init):
    write_files({"pkg/loading.py": MAKE, "train.py": script})
    if has_an_init:
        Path("pkg/__init__.py").touch()
    tune_and_apply()
    with as_a_script("loading.py"):
        assert load()["make"]().num_workers == 4


@pytest.mark.filterwarnings("error::ImportWarning")
def test_the_edited_file_runs_as_a_script_when_warnings_are_errors():
    write_files({"train.py": f"{MAKE}loader = make()\n"})
    tune_and_apply()
    names = {"__name__": "__main__", "__file__": os.path.abspath("train.py")}
    with as_a_script("train.py"):
        exec(Path("train.py").read_text(), names)
    assert names["loader"].num_workers == 4


def test_a_file_that_imports_its_neighbour_gets_a_plain_import():
    write_project("loader = DataLoader(Rows())")
    tune_and_apply()
    assert "from data import Rows, Stream\nimport loader_settings\nparser" in Path("train.py").read_text()


def test_a_file_with_a_relative_import_gets_another():
    write_files(
        {"pkg/loading.py": f"from . import x\n{MAKE}", "pkg/x.py": "", "train.py": TUNED_AS["package"]}
    )
    tune_and_apply()
    assert "import torch\nfrom . import loader_settings\ndef" in Path("pkg/loading.py").read_text()


# In each of these projects, `mine` must stay 1.
CLASHES = {
    "a star import": {
        "config.py": "loader_settings = 1\n",
        "train.py": f"from config import *\n{MAKE}loader = make()\nmine = loader_settings\n",
    },
    "a star import of the edited file": {
        "loading.py": MAKE,
        "train.py": "loader_settings = 1\nfrom loading import *\nloader = make()\nmine = loader_settings\n",
    },
    "an attribute of the package": {
        "pkg/__init__.py": "loader_settings = 1\n",
        "pkg/loading.py": MAKE,
        "train.py": f"import pkg\n{TUNED_AS['package']}mine = pkg.loader_settings\n",
    },
    "a module in another folder": {
        "loader_settings.py": "mine = 1\n",
        "pkg/loading.py": MAKE,
        "train.py": f"mine = __import__('loader_' + 'settings').mine\n{TUNED_AS['bare name']}",
    },
    "an exception": {
        "train.py": f"{MAKE}try: 1 / 0\nexcept Exception as loader_settings: mine = 1\nloader = make()\n"
    },
    "a pattern": {"train.py": f"{MAKE}match 1:\n    case loader_settings: mine = 1\nloader = make()\n"},
}


@pytest.mark.parametrize("project", CLASHES.values(), ids=CLASHES)
def test_the_new_module_takes_no_name_that_the_project_has(project):
    write_files(project)
    tune_and_apply()
    names = names_of()
    assert names["loader"].num_workers == 4
    assert names["mine"] == 1


OPENINGS = {
    "from __future__": '"""Trains."""\nfrom __future__ import annotations\n',
    "a semicolon": "import os; sizes = [\n    1,\n]\n",
    "a decorator": "@print\nclass First: pass\n",
    "a byte order mark and tabs": "\ufeff#!/usr/bin/env python\r\nif True:\r\n\tpass\r\n",
    "a guarded import": "try:\n    import no_such_module\nexcept ImportError:\n    pass\n",
}


@pytest.mark.parametrize("opening", OPENINGS.values(), ids=OPENINGS)
def test_the_import_finds_a_place_in_any_opening(opening):
    body = "loader = __import__('torch').utils.data.DataLoader([1])\n"
    write_files({"train.py": opening + body})
    tune_and_apply()
    assert names_of()["loader"].num_workers == 4


def test_the_import_comes_after_what_must_precede_torchs():
    body = "def make():\n\timport torch\n\treturn torch.utils.data.DataLoader([1])\nloader = make()\n"
    write_files({"train.py": f"import sys\nsys.path.append('vendor')\n{body}"})
    tune_and_apply()
    assert "('vendor')\n\ntry:\n\tfrom . import loader_settings\n" in Path("train.py").read_text()


def subclass(parameters, body):
    return f"class Mine(DataLoader):\n    def __init__(self, dataset, {parameters}):\n        {body}\n"


WITH_A_FALLBACK = subclass(
    "worker_init_fn=None, **more",
    "if worker_init_fn is None: worker_init_fn = seed\n"
    "        super().__init__(dataset, worker_init_fn=worker_init_fn, **more)",
)
WITH_A_DEFAULT = subclass(
    "**more", "more.setdefault('worker_init_fn', seed); super().__init__(dataset, **more)"
)
# With --other, the loader of each of these has `seed` as its worker_init_fn.
OWN_FUNCTIONS = {
    "by position": "loader = DataLoader(Rows(), 1, False, None, None, 0, None, False, False, 0,"
    " seed if args.other else None)",
    "in *args": "more = [1, False, None, None, 0, None, False, False, 0, seed][: 1 + 9 * args.other]\n"
    "loader = DataLoader(Rows(), *more)",
    "in a dict after another": "loader = DataLoader(Rows(), **{'worker_init_fn': None,"
    " **({'worker_init_fn': seed} if args.other else {})})",
    "False without the flag": "loader = DataLoader(Rows(), worker_init_fn=args.other and seed)",
    "a partial function": "loader = DataLoader(Rows(), worker_init_fn=functools.partial(seed))",
    "a partial loader": "make = functools.partial(DataLoader, worker_init_fn=seed)\nloader = make(Rows())",
    "a subclass's default": f"{WITH_A_DEFAULT}loader = Mine(Rows())",
    "a subclass's default beside **kwargs": f"{WITH_A_DEFAULT}loader = Mine(Rows(), **{{}})",
    "a subclass's fallback for None": f"{WITH_A_FALLBACK}loader = Mine(Rows(), worker_init_fn=None)",
    "a subclass's fallback for a variable": f"{WITH_A_FALLBACK}init = None\n"
    "loader = Mine(Rows(), worker_init_fn=init)",
    "a subclass that calls its base by name": subclass(
        "**more", "DataLoader.__init__(self, dataset, worker_init_fn=seed, **more)"
    )
    + "loader = Mine(Rows())",
    "a module that is named like ours": "import types\nloader_settings = types.SimpleNamespace(seed=seed)\n"
    "loader = DataLoader(Rows(), worker_init_fn=loader_settings.seed)",
}


def calls_of_a_worker():
    """Runs train.py with --other, and returns the calls that one worker's start makes to `seed`."""
    names = names_of("train.py", "--other")
    assert names["loader"].num_workers == 4
    names["loader"].worker_init_fn(7)
    return names["calls"]


@pytest.mark.parametrize("body", OWN_FUNCTIONS.values(), ids=OWN_FUNCTIONS)
def test_the_users_worker_init_fn_runs_once(body):
    write_project(body)
    tune_and_apply()
    assert calls_of_a_worker() == [7]


@pytest.mark.parametrize("arguments", ["", ", **{}", ", worker_init_fn=None"])
def test_a_worker_init_fn_that_a_librarys_loader_adds_runs_once(arguments, folder, monkeypatch):
    library = folder.parent / "site-packages"
    library.mkdir()
    adds = "more['worker_init_fn'] = more.get('worker_init_fn') or seed; super().__init__(dataset, **more)"
    head = "from torch.utils.data import DataLoader\ncalls = []\nseed = calls.append\n"
    (library / "medical.py").write_text(head + subclass("**more", adds))
    monkeypatch.syspath_prepend(library)
    monkeypatch.delitem(sys.modules, "medical", raising=False)
    write_project(f"from medical import Mine, calls\nloader = Mine(Rows(){arguments})")
    tune_and_apply()
    assert calls_of_a_worker() == [7]


def test_a_subclass_with_its_own_collate_fn_is_recognised_by_the_guard():
    mine = subclass("**more", "more.setdefault('collate_fn', pad); super().__init__(dataset, **more)")
    write_project(f"{mine}loader = Mine(Rows(Flip() if args.other else None))")
    tune_and_apply()
    assert names_of()["loader"].num_workers == 4
    assert names_of("train.py", "--other")["loader"].num_workers == 0


@pytest.mark.parametrize(
    "body",
    [
        "loader = DataLoader(Rows(), worker_init_fn=seed)",
        "more = dict(worker_init_fn=seed)\nloader = DataLoader(Rows(), **more)",
        "def make(data): return DataLoader(data, worker_init_fn=seed)\nloader = make(Rows())\n"
        "def later(): return make(Stream())",
    ],
)
def test_a_second_tunings_answer_wins_over_the_first(body):
    write_project(body)
    tune_and_apply(WITH_CODE.but(num_workers=2))
    tune_and_apply(Settings(4, "spawn", remedies=("one-thread", "threads-4")))
    assert calls_of_a_worker() == [7]


def test_a_second_answer_that_the_first_would_override_is_refused():
    write_project("loader = DataLoader(*[Rows()])")
    tune_and_apply()
    with pytest.raises(LoadertuneError, match="through an earlier answer"):
        tune_and_apply(Settings(2, "spawn"))


def test_a_call_that_only_hides_a_worker_init_fn_gets_no_check_of_its_makeup():
    write_project("more = dict(worker_init_fn=seed)\nloader = DataLoader(Rows(), **more)")
    tune_and_apply()
    assert "makeup" not in Path("loader_settings.py").read_text()
    assert calls_of_a_worker() == [7]
