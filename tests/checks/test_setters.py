"""Tests which methods and models in a dataset's source are taken to change its samples in training."""

import sys
import types

import pytest
from torch.utils.data import DataLoader

from loadertune.checks.setters.judge import Setters
from loadertune.protocol.probing import ProbedLoader
from loadertune.results import Settings

SOURCE = """\
import copy, multiprocessing, random, torch
GAIN = 1
class Resize:
    def __init__(self): self.side = 8
    def __call__(self, row): return row * self.side
    {in_transform}
class Padding:
    length = 4
    def __call__(self, rows): return rows[: self.length]
    {in_collate}
class Crops(torch.utils.data.Dataset):
    def __init__(self):
        self.size, self.name, self.file, self.cache = 8, "crops", None, dict()
        self.rows, self.steps, self.rng = [1, 2], [Resize()], random.Random(0)
        self.level, self.stage = torch.zeros(()).share_memory_(), multiprocessing.RawValue("i")
        self.net = {net}
        {in_init}
    def __len__(self): return 2
    def __getitem__(self, i):
        self.file = self.file or open(__file__)
        self.cache[i] = self.net(self.rows[i]) * GAIN + self.rng.random()
        {in_read}
        return self.steps[0](self.size), self.level, self.stage.value
    {in_dataset}
{beside}
"""
RESTARTING = Settings(2, "fork")
PERSISTENT = Settings(2, "fork", persistent_workers=True)
SET_SIZE = "def set_size(self, size): self.size = size"
LOAD = "def load(self, size): self.size = size"


@pytest.fixture
def findings_with(tmp_path, monkeypatch):
    """Gives a function that fills the gaps of `SOURCE` with its keywords, and returns the findings."""

    def findings(loader_options=None, has_source=True, **parts):
        places = ("in_transform", "in_collate", "in_init", "in_read", "in_dataset", "beside")
        contents = dict.fromkeys(places, "")
        contents["net"] = "float"
        contents.update(parts)
        text = SOURCE.format(**contents)
        path = tmp_path / "crops.py"
        if has_source:
            path.write_text(text)
        module = types.ModuleType("crops")
        module.__file__ = str(path)
        monkeypatch.setitem(sys.modules, "crops", module)
        monkeypatch.chdir(tmp_path)
        exec(compile(text, str(path), "exec"), vars(module))
        options = {"worker_init_fn": vars(module).get("start_worker")}
        options.update(loader_options or {})
        return findings_about(DataLoader(module.Crops(), collate_fn=module.Padding(), **options))

    return findings


def findings_about(loader):
    """Runs the check for setters on a loader, and returns its findings."""
    check = Setters()
    probed = ProbedLoader(loader, indices=lambda: iter([0]))
    hazard = check.make_probe().find_hazard(probed)
    if not hazard:
        return []
    return list(check.judge_hazard(hazard))


def in_dataset(*lines, **parts):
    """Returns the keywords for `findings_with` that add these lines to the dataset's class."""
    return {"in_dataset": "\n    ".join(lines), **parts}


def test_the_finding_names_the_method_its_line_and_the_attribute(findings_with):
    (finding,) = findings_with(in_dataset=SET_SIZE)
    assert finding.code == "dataset-changes"
    assert finding.message.startswith("`set_size` at crops.py:24 changes `size`")


@pytest.mark.parametrize(
    ("parts", "method"),
    [
        (in_dataset(SET_SIZE, in_init="self.set_size(8)"), "set_size"),
        (in_dataset(SET_SIZE, has_source=False), "set_size"),
        (in_dataset("def add(self, row): self.rows.append(row)", has_source=False), "add"),
        (in_dataset(LOAD), "load"),
        (in_dataset("def harden(self): self._grow()", "def _grow(self): self.size *= 2"), "harden"),
        (in_dataset("def mix(self): random.shuffle(self.rows)"), "mix"),
        (in_dataset("def relabel(self, i, label): self.rows[i] = label"), "relabel"),
        (in_dataset("def close_mosaic(self): self.size = 1"), "close_mosaic"),
        (in_dataset("def configure(self, **values): vars(self).update(values)"), "configure"),
        (in_dataset("def scale(self, side):", "    for step in self.steps: step.side = side"), "scale"),
        (in_dataset("def new_seed(self, seed): self.rng.seed(seed)"), "new_seed"),
        (in_dataset("def set_level(self, level): self.level = torch.tensor(level)"), "set_level"),
        (in_dataset("def amplify(self):", "    global GAIN", "    GAIN = 2"), "amplify"),
        (in_dataset("side = property(None, lambda self, side: setattr(self, 'size', side))"), "side"),
        ({"in_transform": "def grow(self): self.side += 1"}, "grow"),
        ({"in_collate": "def pad_to(self, length): self.length = length"}, "pad_to"),
        ({"in_collate": "@classmethod\n    def pad_to(cls, length): cls.length = length"}, "pad_to"),
        ({"beside": "def set_gain(gain):\n    global GAIN\n    GAIN = gain"}, "set_gain"),
    ],
)
def test_a_setter_rules_out_persistence_alone(parts, method, findings_with):
    (finding,) = findings_with(**parts)
    assert finding.message.startswith(f"`{method}`")
    assert finding.rules_out(PERSISTENT)
    assert not finding.rules_out(RESTARTING)


@pytest.mark.parametrize(
    "parts",
    [
        {},
        in_dataset(LOAD, in_init="self.load(8)"),
        in_dataset(LOAD, "def build(self): self.load(8)", in_init="self.build()"),
        in_dataset(LOAD, in_read="self.load(i)"),
        in_dataset(LOAD, beside="def start_worker(_): torch.utils.data.get_worker_info().dataset.load(8)"),
        in_dataset("def __setstate__(self, state): vars(self).update(state)"),
        in_dataset("def load_state_dict(self, state): self.size = state"),
        in_dataset("def set_epoch(self, epoch): self.size = epoch"),
        in_dataset("def close(self): self.file = None"),
        in_dataset("def close_files(self): self.file = None"),
        in_dataset("def forget(self): self.cache.clear()"),
        in_dataset("def rename(self, name): self.name = name"),
        in_dataset("def set_level(self, level): self.level.fill_(level)"),
        in_dataset("def set_level(self, level): self.level[...] = level"),
        in_dataset("def set_stage(self, stage): self.stage.value = stage"),
        in_dataset("def copy_to(self, other): other.size = self.size"),
        in_dataset("def small(self):", "    twin = copy.copy(self)", "    twin.size = 1", "    return twin"),
        in_dataset("def ranked(self):", "    rows = list(self.rows)", "    rows.sort()", "    return rows"),
        {"net": "torch.nn.Linear(1, 1).eval()"},
        {"net": "torch.nn.Linear(1, 1).requires_grad_(False)"},
        {"net": "torch.nn.Linear(1, 1).share_memory()"},
        {"net": "torch.nn.Dropout()"},
        {"in_init": "self.unused = torch.nn.Linear(1, 1)"},
    ],
)
def test_code_that_only_resembles_a_setter_gives_no_finding(parts, findings_with):
    assert findings_with(**parts) == []


def test_a_model_that_is_ready_to_train_rules_out_workers(findings_with):
    (finding,) = findings_with(net="torch.nn.Linear(1, 1)")
    assert finding.message.startswith("Samples depend at crops.py:21 on `net`")
    assert finding.rules_out(RESTARTING)


def test_a_model_rules_out_only_persistence_if_the_user_has_workers(findings_with):
    (finding,) = findings_with({"num_workers": 2}, net="torch.nn.Linear(1, 1)")
    assert finding.rules_out(PERSISTENT)
    assert not finding.rules_out(RESTARTING)


def test_a_setter_does_not_overrule_workers_that_persist_already(findings_with):
    (finding,) = findings_with({"num_workers": 2, "persistent_workers": True}, in_dataset=SET_SIZE)
    assert finding.bans == ()


SWITCH = "def close_mosaic():\n    global GAIN\n    GAIN = 2\n"
HELPER = """\
class Schedule:
    mosaic = True
    @classmethod
    def close_mosaic(cls): cls.mosaic = False
"""
CLOSURES = """\
def schedule():
    options = {"gain": 1}
    def gain(): return options["gain"]
    def configure(**changes): options.update(changes)
    return gain, configure
"""


@pytest.mark.parametrize(
    "parts",
    [
        {"beside": SWITCH},
        {"beside": f"{SWITCH}def train():\n    for epoch in range(9): close_mosaic()"},
        {"beside": SWITCH.replace("close_mosaic()", "set_epoch(epoch)")},
        {"beside": HELPER, "in_read": "i *= Schedule.mosaic"},
        {
            "beside": CLOSURES,
            "in_init": "self.gain, self.close_mosaic = schedule()",
            "in_read": "self.gain()",
        },
    ],
)
def test_a_setter_outside_the_datasets_own_classes_is_found(parts, findings_with):
    (finding,) = findings_with(**parts)
    assert finding.rules_out(PERSISTENT)


@pytest.mark.parametrize(
    "beside", [f"{SWITCH}close_mosaic()", "def make():\n    global GAIN\n    GAIN = 2\n    return Crops()"]
)
def test_a_function_that_sets_a_global_once_is_no_setter(beside, findings_with):
    assert findings_with(beside=beside) == []
