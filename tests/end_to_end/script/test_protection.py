"""Tests each way of protecting the user's files against the ways in which Python scripts write."""

import functools
import http.server
import os
import subprocess
import sys
import threading

import protections
import pytest
from helpers import SUPPORT, cli, contents, first_run, linux_only, long
from users_files import enter_folder_of_files

from loadertune import LoadertuneError
from loadertune.checkup.script import check_script
from loadertune.options import Options
from loadertune.report.progress import Progress
from loadertune.script import command
from loadertune.script.files import protection
from loadertune.script.files.fences import seatbelt
from loadertune.script.files.plan import Plan
from loadertune.script.files.stand_ins import LARGEST_COPY
from loadertune.target import Script

TRAINS = """
for batch in torch.utils.data.DataLoader(range(64)):
    (torch.ones(1, requires_grad=True) * batch).sum().backward()
"""
HEAD = "import gzip, os, pathlib, pickle, shutil, sqlite3, subprocess, sys, tarfile, tempfile, numpy, torch\n"
WRITES_TO_DIVERT = """
assert pickle.loads(pickle.dumps([open, torch.save])) == [open, torch.save]
open("a.pt", "r+").write("A")
open("a.pt", "a").write("!")
assert open("a.pt").read() == "A month!"
pathlib.Path("b.csv").touch()
pathlib.Path("b.csv").write_text("new")
assert open("b.csv").read() == "new"
torch.save(1, f="a.pt")
assert torch.load("a.pt", mmap=True) == 1
torch.save(1, "new.pt")
for _ in range(2):
    shutil.copy2("new.pt", "my runs/c.pt")
with tarfile.open("d.tar", "a") as archive:
    archive.add("b.csv")
    archive.add("new.pt")
numpy.savetxt("e.txt", [1])
open("link", "w").write("through it")
os.write(os.open("empty", os.O_WRONLY), b"filled")
gzip.open("e.txt", "wb").close()
with sqlite3.connect("f.db") as database:
    database.execute("create table runs (loss)")
open("draft", "w").write("replaced")
os.replace("draft", "old/g.pt")
assert open("old/g.pt").read() == "replaced"
os.makedirs("runs/1/logs")
os.makedirs("runs/1/logs", exist_ok=True)
print("step 1", file=open("runs/1/logs/train.log", "a"))
assert os.path.getsize("runs/1/logs/train.log") > 0
os.rename("new.pt", "runs/1/new.pt")
assert torch.load("runs/1/new.pt") == 1
os.remove("runs/1/new.pt")
assert not os.path.exists("runs/1/new.pt")
with tempfile.NamedTemporaryFile("w") as temporary:
    temporary.write("scratch")
"""
REARRANGES = """
os.link("a.pt", "hard")
open("hard", "w").close()
shutil.rmtree("unused")
os.makedirs("unused/logs")
"""
# The guard inside Python cannot divert any of the following, so it has to stop the script.
DELETES_EVERYTHING = "shutil.rmtree('.')"
DELETES_IN_A_SHELL = "subprocess.run('cd old && rm -f *.pt', shell=True)"
OTHER_HARMS = [
    "subprocess.run(['rm', '-rf', 'my runs'])",
    "os.remove('link'); os.symlink('e.txt', 'link')",
    "os.system('echo > b.csv')",
    "os.rename('old', 'older')",
]


@pytest.fixture
def folder(tmp_path, monkeypatch):
    return enter_folder_of_files(tmp_path, monkeypatch)


def write_script(folder, body):
    """Writes a train.py that runs `body` and then trains. Returns a snapshot of the folder with it."""
    (folder / "train.py").write_text(HEAD + body + TRAINS)
    return contents(folder)


@pytest.mark.parametrize("name", ["guard", long("overlays"), long("read-only"), long("landlock")])
def test_writes_are_diverted_and_new_files_undone(name, folder, monkeypatch):
    protections.use(name, monkeypatch)
    before = write_script(folder, WRITES_TO_DIVERT + REARRANGES)
    assert first_run().training.number == 1
    assert contents(folder) == before


@pytest.mark.long
def test_without_a_broker_the_guard_diverts_new_files_too(folder, monkeypatch):
    protections.use("landlock-alone", monkeypatch)
    before = write_script(folder, WRITES_TO_DIVERT)
    assert first_run().training.number == 1
    assert contents(folder) == before


@pytest.mark.parametrize("body", [DELETES_IN_A_SHELL, long(DELETES_EVERYTHING), *map(long, OTHER_HARMS)])
def test_the_guard_stops_what_it_cannot_divert(body, folder, monkeypatch):
    protections.use("guard", monkeypatch)
    before = write_script(folder, body)
    with pytest.raises(LoadertuneError, match="was stopped before it could"):
        first_run()
    assert contents(folder) == before


@pytest.mark.long
def test_in_an_overlay_a_script_may_delete_and_move_older_files(folder, isolation):
    lines = [DELETES_IN_A_SHELL, *OTHER_HARMS, "assert not os.path.exists('my runs')"]
    before = write_script(folder, "\n".join(lines))
    first_run()
    assert contents(folder) == before


@pytest.mark.long
@pytest.mark.parametrize("name", ["overlays", "landlock"])
def test_a_large_dataset_is_not_copied(name, folder, monkeypatch):
    pytest.importorskip("h5py")
    protections.use(name, monkeypatch)
    subprocess.run([sys.executable, "-c", "import h5py; h5py.File('data.h5', 'w')['x'] = 7"], check=True)
    for large in ("data.h5", "a.pt"):
        os.truncate(folder / large, LARGEST_COPY + 1)
    body = """
import h5py
data = h5py.File("data.h5", "r+")
assert data.mode == "r"
assert data["x"][()] == 7
assert numpy.memmap("a.pt").mode == "c"
"""
    (folder / "train.py").write_text(HEAD + body + TRAINS)
    assert first_run().training.number == 1


@pytest.mark.windows
@pytest.mark.long
@pytest.mark.parametrize("method", ["spawn", pytest.param("forkserver", marks=linux_only)])
def test_workers_are_guarded_as_they_import_the_script(method, folder, monkeypatch):
    """Python 3.14's forkserver imports the script by itself. An earlier one does so if it is asked to."""
    protections.use("guard", monkeypatch)
    monkeypatch.setenv("PYTHONPATH", str(folder))
    body = f"""
open("a.pt", "w").close()
if __name__ == "__main__":
    if "{method}" == "forkserver":
        torch.multiprocessing.set_forkserver_preload(["train"])
    for batch in torch.utils.data.DataLoader(range(64), num_workers=1, multiprocessing_context="{method}"):
        (torch.ones(1, requires_grad=True) * batch).sum().backward()
"""
    (folder / "train.py").write_text(HEAD + body)
    before = contents(folder)
    assert first_run().training.step.batches > 0
    assert contents(folder) == before


@linux_only
@pytest.mark.long
def test_a_failure_over_a_refused_change_is_blamed_on_loadertune(folder):
    protections.require("landlock")
    before = write_script(folder, "os.remove('a.pt'); os.mkdir('a.pt')")
    done = cli("run", "train.py", prefix=protections.WITHOUT_NAMESPACES)
    said = " ".join(done.stderr.split())
    assert "the cause is loadertune's: it did not let the script change a.pt." in said
    assert "LOADERTUNE_WRITABLE" in said
    assert contents(folder) == before


@pytest.mark.long
def test_a_program_that_waits_for_a_pretended_deletion_is_stopped(folder, monkeypatch):
    protections.use("landlock", monkeypatch)
    before = write_script(folder, "os.system('while [ -e a.pt ]; do rm a.pt; done')")
    with pytest.raises(LoadertuneError, match="loadertune only pretends to delete"):
        first_run()
    assert contents(folder) == before


@pytest.mark.long
def test_what_the_guard_misses_is_reported_and_not_called_unchanged(folder, monkeypatch):
    protections.use("guard", monkeypatch)
    write_script(folder, "subprocess.run([sys.executable, '-c', 'open(\"a.pt\", \"w\")'])\nsys.exit(1)")
    with pytest.raises(LoadertuneError, match=r"by the script or by another program: a\.pt\.") as raised:
        command.run(Options(Script("train.py", isolates=False)), Progress(None), None, None)
    assert "unchanged" not in str(raised.value)


@pytest.mark.parametrize("job", [command.run, check_script])
def test_without_a_fence_a_script_runs_only_by_consent(job, folder, monkeypatch):
    protections.use("guard", monkeypatch)
    write_script(folder, "")
    with pytest.raises(LoadertuneError, match="give --no-isolation"):
        job(Options(Script("train.py")), Progress(None), None, None)


@pytest.mark.long
@pytest.mark.parametrize("name", ["overlays", "landlock", "guard"])
def test_only_a_download_from_before_training_is_kept(name, folder, tmp_path_factory, monkeypatch):
    protections.use(name, monkeypatch)
    cache = tmp_path_factory.mktemp("cache")
    monkeypatch.setenv("XDG_CACHE_HOME", str(cache))
    (folder / "served").write_bytes(bytes(5000))
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=folder)
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        body = f"""
import urllib.request
os.makedirs("{cache.as_posix()}/project")
for name in ("weights.bin", "changed.bin"):
    url = "http://127.0.0.1:{server.server_port}/served"
    urllib.request.urlretrieve(url, "{cache.as_posix()}/project/" + name)
# A computed file in the download's own folder might be derived from it, and both would be discarded.
torch.save(1, "{cache.as_posix()}/computed.pt")
for batch in torch.utils.data.DataLoader(range(64)):
    (torch.ones(1, requires_grad=True) * batch).sum().backward()
    open("{cache.as_posix()}/project/changed.bin", "r+b").write(b"statistics")
"""
        (folder / "train.py").write_text(HEAD + body)
        first_run()
        server.shutdown()
    assert contents(cache / "project") == {cache / "project" / "weights.bin": bytes(5000)}
    assert not (cache / "computed.pt").exists()


@linux_only
@pytest.mark.long
def test_a_script_runs_through_a_stand_in_for_the_macos_sandbox(folder, tmp_path_factory, monkeypatch):
    program = tmp_path_factory.mktemp("bin") / "sandbox-exec"
    stand_in = SUPPORT / "sandbox_exec.py"
    program.write_text(f'#!/bin/sh\nexec "{sys.executable}" "{stand_in}" "$@"\n')
    program.chmod(0o700)
    monkeypatch.setattr(seatbelt, "PROGRAM", str(program))

    def choose(script, run_folders, why_no_overlay):
        unfenced = Plan("", run_folders[0], writable=run_folders)
        return protection.Protection(protection.with_seatbelt(unfenced, [str(folder)]), [])

    monkeypatch.setattr(protection, "choose", choose)
    before = write_script(folder, WRITES_TO_DIVERT)
    assert first_run().training.number == 1
    assert contents(folder) == before
