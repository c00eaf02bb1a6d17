"""What `--debug` shows of a trial process, and that our log and the script's never meet."""

import logging
import shutil
import sys

import pytest
from helpers import ROOT, first_run, linux_only, long

SCRIPT = """
import logging, logging.config, os, sys, torch
from telling import tell

def log_as_we_do(message):
    logging.getLogger("loadertune.imported_late").debug(message)

class Rows(list):
    def __getitem__(self, index):
        log_as_we_do("This comes from a worker.")
        return 1.0

class Telling(logging.Handler):
    def emit(self, record):
        tell(record.name)

logging.config.dictConfig({"version": 1})
logging.basicConfig(level=logging.DEBUG, handlers=[Telling()])

if __name__ == "__main__":
    logging.getLogger("theirs").debug("The script's own log still works.")
    log_as_we_do(f"It got {sys.argv[2:]} and {os.environ['MY_API_KEY']}.")
    loader = torch.utils.data.DataLoader(Rows(range(64)), num_workers=1, multiprocessing_context=sys.argv[1])
    for epoch in range(2):
        for batch in loader:
            batch.requires_grad_().sum().backward()
        logging.disable()
"""


@pytest.fixture
def scripts_log(tmp_path, tmp_path_factory, monkeypatch):
    """The file that gets the name of each logger whose record reaches the script's handler."""
    monkeypatch.chdir(tmp_path)
    shutil.copy(ROOT / "tests" / "scripts" / "telling.py", tmp_path)
    (tmp_path / "train.py").write_text(SCRIPT)
    monkeypatch.setenv("MY_API_KEY", "swordfish")
    path = tmp_path_factory.mktemp("seen") / "log"
    monkeypatch.setenv("SEEN", str(path))
    monkeypatch.setenv("LOADERTUNE_WRITABLE", str(path.parent))
    return path


@linux_only
@pytest.mark.parametrize("context", ["fork", long("spawn")])
def test_the_supervisor_logs_the_records_and_the_script_never_sees_them(context, scripts_log, caplog):
    with caplog.at_level(logging.DEBUG, "loadertune"):
        first_run(arguments=(context, "--token", "hunter2hunter2"))
    assert scripts_log.read_text().split() == ["theirs"]
    assert "Replaced builtins.open to divert writes to older files." in caplog.text
    assert "The phase is FindLoader, because train.py has imported torch." in caplog.text
    assert "The phase is TimeSteps, because it chose loader 1 at train.py:" in caplog.text
    assert "The phase is WatchEpochEnds, because" in caplog.text
    assert "Stopped train.py, because " in caplog.text  # The script has disabled logging by then.
    assert "It got ['--token', '...'] and ...." in caplog.text
    assert "from a worker" not in caplog.text


def test_without_debug_the_script_sees_none_of_our_records_either(scripts_log, caplog):
    caplog.set_level(logging.WARNING, "loadertune")
    first_run(arguments=("fork" if sys.platform == "linux" else "spawn",))
    assert scripts_log.read_text().split() == ["theirs"]
