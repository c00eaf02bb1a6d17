"""`exec` against `python`, on real processes."""

import json
import re
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from helpers import COMMAND, FIXTURES, TORCHRUN, cli, contents, environment, linux_only, long
from script_results import result_for

from loadertune.report import files
from loadertune.results import Settings

# The call on line 8 builds the tuned loader, and another with a list as its dataset.
SCRIPT = """\
import json, os, random, sys, time, torch
from torch.utils.data import DataLoader
class Rows(torch.utils.data.Dataset):
    offset = 0
    def __len__(self): return 16
    def __getitem__(self, index): return index + Rows.offset
def set_up(worker_id): Rows.offset = 100
def make(rows): return DataLoader(rows, 4, True, num_workers=1, worker_init_fn=set_up, pin_memory=True)
random.seed(0), torch.manual_seed(0)
loader, same_line, other = make(Rows()), make(list(range(4))), DataLoader(Rows())
def train(rank=0):
    seen = [batch.tolist() for batch in loader]
    built = [(x.num_workers, x.pin_memory, type(x.dataset).__name__) for x in (loader, same_line, other)]
    facts = dict(built=built, seen=seen, random=random.random(), argv=sys.argv, path=sys.path)
    facts["mine"] = os.environ.get("MINE")
    sys.stdout.write(json.dumps(facts) + "\\n")
if __name__ == "__main__":
    if "spawns" in sys.argv:
        torch.multiprocessing.spawn(train)
    else:
        train()
    if "waits" in sys.argv:
        sys.stdout.flush(), time.sleep(60)
    sys.exit(3 * ("fails" in sys.argv))
"""
# These are the worker count, `pin_memory` and the dataset's class of the two loaders that were not tuned.
UNTOUCHED = [[1, True, "list"], [0, False, "Rows"]]
START_METHOD = "spawn" if sys.platform == "win32" else "fork"
FORKED = Settings(2, START_METHOD, remedies=("one-thread", "threads-4"))


@pytest.fixture(autouse=True)
def script(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PYTHONWARNINGS", "ignore")
    Path("train.py").write_text(SCRIPT)
    files.save(result_for(FORKED), Path("r.json"))


def workers_in(output):
    """Returns how many workers the tuned loader had, from one line that SCRIPT has printed."""
    tuned_loader, *_ = json.loads(output)["built"]
    return tuned_loader[0]


@pytest.mark.parametrize("answer", [FORKED, long(FORKED.but(multiprocessing_context="spawn"))])
def test_only_the_tuned_loader_differs_from_pythons_run(answer, tmp_path):
    files.save(result_for(answer), Path("r.json"))
    Path("site").mkdir()
    Path("site/sitecustomize.py").write_text("import os; os.environ['MINE'] = 'ran'")
    files_before = contents(tmp_path)
    arguments = ["train.py", "--help", "-m", "a b", "*", "--", "fails"]
    variables = {"PYTHONPATH": str(tmp_path / "site")}

    plain = subprocess.run([sys.executable, *arguments], env=environment(**variables), capture_output=True)
    ours = cli("exec", "r.json", *arguments, **variables)

    facts = json.loads(ours.stdout)
    plain_facts = json.loads(plain.stdout)
    assert facts.pop("built") == [[2, True, "Threaded"], *UNTOUCHED]
    del plain_facts["built"]
    assert facts == plain_facts
    assert ours.returncode == 3
    assert contents(tmp_path) == files_before
    assert facts["mine"] == "ran"
    smallest_sample = min(map(min, facts["seen"]))
    assert smallest_sample == 100  # The script's own worker_init_fn adds this much.
    assert re.fullmatch(
        r"loadertune: training waited .* for 4 batches. Untuned, .* an estimated 3.0 s longer.\n", ours.stderr
    )


@pytest.mark.long
@pytest.mark.parametrize("arguments", [["-m", "train"], ["-u", "train.py", "spawns"]])
def test_modules_and_spawned_ranks_get_the_answer(arguments):
    done = cli("exec", "r.json", *arguments)
    assert workers_in(done.stdout) == 2
    assert done.stderr.count("training waited") == 1


@linux_only
@pytest.mark.long
@pytest.mark.parametrize(
    "command",
    [
        [*TORCHRUN, "-m", "loadertune", "exec", "r.json", "train.py"],
        [*COMMAND, "exec", "r.json", *TORCHRUN[1:], "train.py"],
    ],
    ids=["inside torchrun", "around torchrun"],
)
def test_under_torchrun_every_rank_gets_the_answer_and_one_reports(command):
    done = subprocess.run(command, env=environment(), capture_output=True, text=True)
    assert [workers_in(line) for line in done.stdout.splitlines()] == [2, 2]
    assert done.stderr.count("training waited") == 1
    assert done.stderr.count("for 1 rank, not 2") == 1


@linux_only
@pytest.mark.parametrize("number", [long(signal.SIGTERM), long(signal.SIGINT)])
def test_a_signal_ends_it_as_it_ends_python(number):
    with subprocess.Popen([*COMMAND, "exec", "r.json", "train.py", "waits"], stdout=subprocess.PIPE) as child:
        child.stdout.readline()
        child.send_signal(number)
    assert child.returncode == -number


@pytest.mark.parametrize(
    ("old", "new", "workers", "said"),
    [
        ("import json", "# A comment.\nimport json", 2, "training waited"),
        long("index + Rows", "index - Rows", 1, "`Rows` in train.py has changed"),
        long("4, True", "8, True", 1, "was not seen"),
    ],
)
def test_a_moved_call_is_recognised_and_a_changed_one_is_left_alone(old, new, workers, said):
    Path("train.py").write_text(SCRIPT.replace(old, new))
    done = cli("exec", "r.json", "train.py")
    assert workers_in(done.stdout) == workers
    assert said in done.stderr


def test_the_script_is_recognised_by_its_name_in_another_case():
    Path("train.py").rename("Train.py")
    done = cli("exec", "r.json", "Train.py")
    assert workers_in(done.stdout) == 2


def test_a_forgotten_result_is_named():
    done = cli("exec", "train.py", "--lr", "3")
    assert done.returncode == 2
    assert "The result comes first" in done.stderr


# The first release tuned this script, and saved result-1-script.json.
RELEASED_SCRIPT = """\
import time, torch
class Rows(torch.utils.data.Dataset):
    def __init__(self, length): self.length = length
    def __len__(self): return self.length
    def __getitem__(self, index): time.sleep(0.01); return index
def make(length): return torch.utils.data.DataLoader(Rows(length), 4, True)
if __name__ == "__main__":
    loader, shorter = make(128), make(8)
    print(loader.num_workers, shorter.num_workers)
    for batch in loader:
        pass
"""


@linux_only
def test_the_first_releases_result_reaches_only_the_loader_of_its_length():
    Path("train.py").write_text(RELEASED_SCRIPT)
    done = cli("exec", FIXTURES / "result-1-script.json", "train.py")
    assert done.stdout == "2 0\n"


# These lines send all logging, and standard error too, to files of the script's own.
LOGGING = """\
import logging, sys
logging.basicConfig(filename="own.log", level=logging.DEBUG)
sys.stderr = open("own.err", "w")
"""


def test_debug_says_which_loader_got_the_answer_and_what_was_patched():
    Path("train.py").write_text(LOGGING + SCRIPT)
    said = cli("exec", "--debug", "r.json", "train.py").stderr
    assert "It is the loader tuned at train.py:8, and gets {'num_workers': 2," in said
    assert "It is not the one tuned at train.py:8, whose dataset was Rows." in said
    assert "It is not the one tuned at train.py:8, since another call builds it" in said
    assert "DataLoader.__setattr__ to" in said
    assert "DataLoader.__iter__ to" in said
    assert Path("own.log").read_text() == ""
    assert Path("own.err").read_text() == ""


def test_without_debug_a_script_that_logs_everything_gets_nothing_of_ours():
    Path("train.py").write_text(LOGGING + SCRIPT)
    done = cli("exec", "r.json", "train.py", "--debug")
    assert workers_in(done.stdout) == 2
    assert "debug:" not in done.stderr
    assert Path("own.log").read_text() == ""
