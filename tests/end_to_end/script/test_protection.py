"""Both protections of a script's files, each against the ways in which scripts write."""

import os
import subprocess
import sys

import pytest
from helpers import cli, contents, first_run, linux_only, long
from users_files import enter_folder_of_files

from loadertune import LoadertuneError
from loadertune.script.files import folders
from loadertune.script.files.plan import Plan

TRAINS = """
for batch in torch.utils.data.DataLoader(range(64)):
    (torch.ones(1, requires_grad=True) * batch).sum().backward()
"""
HEAD = "import gzip, os, pathlib, pickle, shutil, sqlite3, subprocess, sys, tarfile, numpy, torch\n"
DIVERTED = """
assert pickle.loads(pickle.dumps([open, torch.save])) == [open, torch.save]
open("a.pt", "r+").write("A")
open("a.pt", "a").write("!")
assert open("a.pt").read() == "A month!"
pathlib.Path("b.csv").touch()
pathlib.Path("b.csv").write_text("new")
assert open("b.csv").read() == "new"
torch.save(1, f="a.pt")
torch.save(1, "new.pt")
for _ in range(2):
    shutil.copy2("new.pt", "my runs/c.pt")
with tarfile.open("d.tar", "a") as archive:
    archive.add("new.pt")
numpy.savetxt("e.txt", [1])
open("link", "w").write("through it")
os.write(os.open("empty", os.O_WRONLY), b"filled")
gzip.open("e.txt", "wb").close()
with sqlite3.connect("f.db") as database:
    database.execute("create table runs (loss)")
os.link("a.pt", "hard")
open("hard", "w").close()
shutil.rmtree("unused")
os.makedirs("unused/logs")
os.rename("new.pt", "unused/logs/new.pt")
"""
STOPPED = [
    "shutil.rmtree('.')",
    "subprocess.run('cd old && rm -f *.pt', shell=True)",
    "subprocess.run(['rm', '-rf', 'my runs'])",
    "os.remove('link'); os.symlink('e.txt', 'link')",
    "torch.save(1, 'draft'); os.replace('draft', 'a.pt')",
    "os.system('echo > b.csv')",
    "os.rename('old', 'older')",
]


@pytest.fixture
def folder(tmp_path, monkeypatch):
    return enter_folder_of_files(tmp_path, monkeypatch)


def script(folder, body):
    (folder / "train.py").write_text(HEAD + body + TRAINS)
    return contents(folder)


def test_the_guard_diverts_writes_and_undoes_new_files(folder):
    before = script(folder, DIVERTED)
    assert (first_run(isolates=False).training.number, contents(folder)) == (1, before)


@pytest.mark.parametrize("body", [STOPPED[1], *map(long, STOPPED[:1] + STOPPED[2:])])
def test_the_guard_stops_what_it_cannot_divert(body, folder):
    before = script(folder, body)
    with pytest.raises(LoadertuneError, match="was stopped before it could"):
        first_run(isolates=False)
    assert contents(folder) == before


def test_isolation_holds_whatever_writes_and_wherever_it_was_told_to(folder, isolation, tmp_path_factory):
    output = tmp_path_factory.mktemp("output")
    (output / "best.pt").write_text("a month")
    native = f"subprocess.run([sys.executable, '-c', 'open(\"{output}/best.pt\", \"w\")'], check=True)"
    before = script(
        folder, "\n".join([DIVERTED, native, *STOPPED[1:], "assert not os.path.exists('my runs')"])
    )
    first_run(arguments=(f"--out={output}",))
    assert (contents(folder), (output / "best.pt").read_text()) == (before, "a month")


@pytest.mark.windows
@pytest.mark.long
def test_spawned_workers_are_guarded_as_they_import_the_script(folder):
    loader = "torch.utils.data.DataLoader(range(64), num_workers=1, multiprocessing_context='spawn')"
    step = "(torch.ones(1, requires_grad=True) * batch).sum().backward()"
    body = f"open('a.pt', 'w').close()\nif __name__ == '__main__':\n    for batch in {loader}: {step}"
    (folder / "train.py").write_text(HEAD + body)
    before = contents(folder)
    assert (first_run(isolates=False).training.step.batches > 0, contents(folder)) == (True, before)


@linux_only
@pytest.mark.long
def test_a_cache_under_hf_home_is_written_for_real(folder, tmp_path_factory, monkeypatch):
    cache = tmp_path_factory.mktemp("hf") / "datasets" / "info.json"
    cache.parent.mkdir()
    cache.write_text("older")
    monkeypatch.setenv("HF_HOME", str(cache.parents[1]))
    script(folder, f"open('{cache}.tmp', 'w').write('newer'); os.replace('{cache}.tmp', '{cache}')")
    first_run(isolates=False)
    assert cache.read_text() == "newer"


@linux_only
@pytest.mark.long
def test_what_the_guard_misses_is_reported_and_not_called_unchanged(folder):
    script(folder, "subprocess.run([sys.executable, '-c', 'open(\"a.pt\", \"w\")'])\nsys.exit(1)")
    said = " ".join(cli("run", "--no-isolation", "train.py").stderr.split())
    assert ("by the script or by another program: a.pt." in said, "unchanged" in said) == (True, False)


@pytest.mark.skipif(sys.platform != "linux" or os.geteuid(), reason="only root can become another user")
def test_an_ordinary_user_is_isolated_as_themselves(isolation, scratch):
    for name in ("project", "run"):
        (scratch / name).mkdir()
    (scratch / "project" / "a.pt").write_text("a month")
    plan = Plan(str(scratch / "run"), "", [str(scratch / "project")])
    plan.save()
    subprocess.run(["chown", "-R", "4321:4321", scratch], check=True)
    # Imported first, since root's Python may be out of that user's reach.
    code = (
        "import ctypes, os, runpy, sys; overlay = runpy.run_path(sys.argv[1]);"
        "os.setgid(4321); os.setuid(4321);"
        "ctypes.CDLL(None).prctl(4, 1); overlay['main'](sys.argv[2], '/bin/sh', '-c', 'rm a.pt && id -u')"
    )
    command = [sys.executable, "-c", code, *folders.command_prefix(plan)[-2:]]
    done = subprocess.run(command, cwd=scratch / "project", capture_output=True, text=True)
    if done.stderr.startswith(("unshare", "mount", "Permission", "Operation")):
        pytest.skip("only root may have namespaces here")
    assert (done.stdout, (scratch / "project" / "a.pt").read_text()) == ("4321\n", "a month"), done.stderr
