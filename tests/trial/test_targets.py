"""Every form of TARGET is built, and each way to get one wrong has a message that names the fix."""

import inspect
import sys

import pytest
from torch.utils.data import DataLoader

from loadertune import LoadertuneError, tune
from loadertune.options import OPTIONS, Options, parse_options
from loadertune.privacy import public_name, scrub, scrubbed_finding, secrets_of
from loadertune.protocol.messages import Build
from loadertune.results import Failure, Finding, Settings
from loadertune.target import parse_target
from loadertune.trial.building.builder import build_target
from loadertune.units import parse_duration, parse_size

MODULE = """\
from torch.utils.data import DataLoader

class Photos:
    def __init__(self, root, size=3):
        self.size = size
    def __len__(self):
        return self.size
    def __getitem__(self, i):
        return i
    @classmethod
    def small(cls):
        return cls("x", 2)

rows = list(range(70))
SIZE = 5
def make(): return Photos("x", 40)
def loader(): return DataLoader(rows, 7, num_workers=1, prefetch_factor=4, multiprocessing_context="spawn")
def fails(): raise KeyError("[red]oops")
def generator(): yield 1
"""


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    """Makes a small project the current folder, and forgets its modules after the test."""
    files = {
        "my_data.py": MODULE,
        "pkg/__init__.py": "",
        "pkg/inner.py": "from .other import rows",
        "pkg/other.py": "rows = [1, 2, 3, 4]",
        "some dir/é-data.py": "rows = [1]",
        "needs_missing.py": "x = 1\nimport not_installed_anywhere",
        "parses.py": "import argparse\np = argparse.ArgumentParser()\np.add_argument('root')\np.parse_args()",
        "random.py": "rows = [1]",
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text, encoding="utf-8")
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "argv", sys.argv)
    yield
    for name in ("my_data", "pkg", "pkg.inner", "pkg.other", "é-data"):
        sys.modules.pop(name, None)


def built(target, **options):
    """Builds a TARGET in this process, as a trial process would."""
    request = Build(Options(parse_target(target), **options), "unused")
    return build_target(request, 0.0)


@pytest.mark.parametrize(
    ("target", "samples"),
    [
        ("my_data:rows", 70),
        ("my_data:make", 40),
        ("my_data:Photos.small", 2),
        ("my_data:Photos('s3://a:b/c.py:d', size=SIZE)", 5),
        ("my_data.py:make()", 40),
        ("pkg.inner:rows", 4),
        ("pkg/inner.py:rows", 4),
        ("some dir/é-data.py:rows", 1),
    ],
)
def test_each_form_of_target_gives_its_dataset(target, samples):
    assert built(target).workload.samples == samples


def test_a_loader_keeps_its_own_settings_as_the_baseline():
    own = built("my_data:loader")
    assert isinstance(own.loader, DataLoader)
    assert own.workload.batches == 10
    assert own.workload.baseline == Settings(1, "spawn", prefetch_factor=4)


def test_a_windows_path_keeps_its_drive():
    assert parse_target(r"C:\data\sets.py:Photos('D:/x')").where == r"C:\data\sets.py"


@pytest.mark.parametrize(
    ("target", "said"),
    [
        ("my_data", "module:name"),
        ("my_dta:rows", "Did you mean 'my_data'?"),
        ("pkg.iner:rows", "Did you mean 'inner'?"),
        ("my_dta.py:rows", "Did you mean 'my_data.py'?"),
        ("my_data:photos", "Did you mean 'Photos'?"),
        ("my_data:Photos", "loadertune 'my_data:Photos(root=...)'"),
        ("my_data:Photos(train)", "quote it"),
        ("my_data:Photos(/a/b)", "Quote the whole"),
        ("my_data:Photos('x', 0)", "is empty"),
        ("my_data:SIZE", "not a Dataset"),
        ("my_data:generator", "IterableDataset"),
        ("my_data:fails", "[red]oops"),
        ("needs_missing:x", 'needs_missing.py", line 2'),
        ("parses:x", "sys.argv"),
        ("random:rows", "Rename it"),
    ],
)
def test_mistakes_name_the_cause_and_the_fix(target, said):
    with pytest.raises(LoadertuneError) as raised:
        built(target)
    assert said in str(raised.value)
    assert raised.value.exit_code == 2
    assert "importlib" not in str(raised.value)
    assert "trial_process" not in str(raised.value)


def test_a_loader_refuses_options_that_it_would_ignore():
    with pytest.raises(LoadertuneError, match="keeps its own batch size"):
        built("my_data:loader", batch_size=4)


@pytest.mark.parametrize(("text", "seconds"), [("50ms", 0.05), ("1.5 min", 90), ("2", 2), (" 1H", 3600)])
def test_a_duration_is_parsed_into_seconds(text, seconds):
    assert parse_duration(text, "") == seconds


@pytest.mark.parametrize(("text", "size"), [("8GB", 8 << 30), ("0.5 GiB", 1 << 29), ("64m", 64 << 20)])
def test_a_size_is_parsed_into_bytes(text, size):
    assert parse_size(text, "") == size


def test_a_flag_without_its_size_is_refused():
    with pytest.raises(LoadertuneError, match="needs a size"):
        parse_size(True, "--cache")


def test_credentials_stay_out_of_names_and_messages():
    target = parse_target("d:Photos('s3://me:hunter22@host/x', token=12345678, size=224)")
    assert public_name(target) == "d:Photos('...', token='...', size=224)"
    secrets = secrets_of([target], {"AWS_SECRET_ACCESS_KEY": "abcdefgh", "HOME": "/home/me"})
    message = "12345678 abcdefgh /home/me https://u:p@h/f?sig=zz"
    assert scrub(message, secrets) == "... ... /home/me https://...@h/f?..."


def test_a_short_secret_is_hidden_in_a_message_where_it_is_a_whole_word():
    secrets = secrets_of([parse_target("d:Photos('val', password='ab')")], {"USE_AUTH": "1"})
    assert scrub("line 1: 'ab' cannot open table val", secrets) == "line 1: '...' cannot open table val"


def test_a_fix_keeps_a_word_that_is_also_an_argument():
    secrets = secrets_of([parse_target("d:Corpus('dataset', 'hunter22')")], {})
    ours = Finding("repeated-randomness", "The dataset's `files['hunter22']`", fix="info.dataset.rng.seed(1)")
    failure = Failure("error", "KeyError: hunter22", "File x\nKeyError: hunter22")
    theirs = Finding("error", "The dataset failed: KeyError: hunter22.", fix=failure.traceback)
    ours = scrubbed_finding(ours, [failure], secrets)
    theirs = scrubbed_finding(theirs, [failure], secrets)
    assert ours.message == "The dataset's `files['...']`"
    assert ours.fix == "info.dataset.rng.seed(1)"
    assert theirs.message == "The dataset failed: KeyError: ...."
    assert theirs.fix == "File x\nKeyError: ..."


def test_tune_takes_every_option_with_the_same_default():
    parameters = inspect.signature(tune).parameters
    defaults = {name: parameters[name].default for name in OPTIONS}
    assert parse_options("a:b", **defaults) == Options(parse_target("a:b"))
