"""Tests the ways in which Linux keeps a script from the user's files, which are called fences.

Most tests write with shell commands, because loadertune's guard inside Python cannot help those.
"""

import contextlib
import os
import shutil
import socket
import subprocess
import sys

import file_habits
import protections
import pytest
from helpers import contents, linux_only
from users_files import enter_folder_of_files

from loadertune.script.files import protection
from loadertune.script.files.protector import FileProtector
from loadertune.script.files.stand_ins import LARGEST_COPY
from loadertune.target import Script

pytestmark = linux_only
FENCES_THAT_ALLOW_NEW_FILES = ["overlays", "read-only", "landlock"]
MAKES_OUTPUTS = """
mkdir -p out/logs; echo one > out/logs/a.log; echo two >> out/logs/a.log
cp -p a.pt out/copy.pt; mv out/logs out/older; ln -s older out/latest; ln out/copy.pt out/hard.pt
test "$(cat out/latest/a.log | wc -l)" = 2
tar cf out.tar out; rm -r out; tar xf out.tar; cmp a.pt out/hard.pt
echo new > draft; mv draft b.csv; echo new >> e.txt; rm -r old; mkdir old
rm "$(mktemp)"; echo shared > /dev/shm/loadertune-test-$$; rm /dev/shm/loadertune-test-$$
"""
DOES_HARM = """
echo new > a.pt; echo new > link; truncate -s 0 b.csv; sed -i s/month/day/ e.txt;
ln a.pt hard; echo new > hard; ln -s b.csv soft; echo new > soft; mv old older; rm -rf "my runs" unused
dd if=/dev/zero of=d.tar bs=1 count=1 conv=notrunc; echo new > "$HOME/notes"; echo new > "$HOME/more"; true
"""


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """Returns the current folder, which holds files that must not change and the home folder."""
    (tmp_path / "home").mkdir()
    (tmp_path / "home" / "notes").write_text("a month")
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    return enter_folder_of_files(tmp_path, monkeypatch)


@pytest.fixture
def fenced(scratch, monkeypatch):
    """Returns a context manager that sets up the named fence, and yields a function to run commands in it.

    Whatever the commands leave behind is undone as the block ends.
    """

    @contextlib.contextmanager
    def behind(name):
        protections.use(name, monkeypatch)
        chosen = protection.choose(Script("train.py"), [str(scratch)])
        with contextlib.closing(FileProtector(chosen, str(scratch))) as protector:
            (scratch / "1").mkdir()
            prefix = protector.prepare(scratch / "1", still_running=[])

            def run(*command):
                return subprocess.run([*prefix, *command], capture_output=True, text=True)

            yield run

    return behind


@pytest.mark.parametrize("name", FENCES_THAT_ALLOW_NEW_FILES)
def test_programs_make_their_outputs_and_leave_none(name, fenced, folder):
    before = contents(folder)
    with fenced(name) as run:
        done = run("/bin/sh", "-ec", MAKES_OUTPUTS)
    assert done.returncode == 0, done.stderr
    assert contents(folder) == before


@pytest.mark.parametrize("name", [*FENCES_THAT_ALLOW_NEW_FILES, "landlock-alone"])
def test_no_program_changes_an_existing_file(name, fenced, folder):
    before = contents(folder)
    with fenced(name) as run:
        done = run("/bin/sh", "-c", DOES_HARM)
    assert done.returncode == 0, done.stderr
    assert contents(folder) == before


@pytest.mark.parametrize("name", FENCES_THAT_ALLOW_NEW_FILES)
def test_an_existing_file_keeps_its_mode_and_its_time(name, fenced, folder):
    before = (folder / "a.pt").stat()
    with fenced(name) as run:
        run("/bin/sh", "-c", "chmod 0 a.pt; touch a.pt")
    assert (folder / "a.pt").stat().st_mode == before.st_mode
    assert (folder / "a.pt").stat().st_mtime_ns == before.st_mtime_ns


@pytest.mark.parametrize("name", FENCES_THAT_ALLOW_NEW_FILES)
def test_a_writable_path_is_written_for_real(name, fenced, folder, monkeypatch):
    monkeypatch.setenv("LOADERTUNE_WRITABLE", str(folder / "old"))
    with fenced(name) as run:
        run("/bin/sh", "-c", "echo new > old/g.pt; echo new > a.pt")
    assert (folder / "old" / "g.pt").read_text() == "new\n"
    assert (folder / "a.pt").read_text() == "a month"


def test_with_a_broker_python_sees_what_it_would_see_without_loadertune(
    fenced, scratch, tmp_path, monkeypatch
):
    project = tmp_path / "project"
    project.mkdir()
    monkeypatch.chdir(project)
    file_habits.make_older_files()
    copy = shutil.copytree(project, tmp_path / "copy", symlinks=True)
    before = contents(project)
    command = [sys.executable, "-B", file_habits.__file__]
    expected = subprocess.check_output(command, cwd=copy, text=True)
    with fenced("landlock") as run:
        done = run(*command, scratch / "1")
    assert done.returncode == 0, done.stderr
    assert done.stdout.splitlines() == expected.splitlines()
    assert contents(project) == before


def test_a_new_file_that_is_written_through_a_hard_link_is_removed(fenced, folder):
    before = contents(folder)
    with fenced("landlock") as run:
        run(
            "/bin/sh",
            "-c",
            ": > 1.pt; ln 1.pt last.pt; : > last.pt; ln 1.pt best.pt; rm last.pt; : > best.pt",
        )
    assert contents(folder) == before


def test_a_hard_link_that_another_process_replaced_is_kept(fenced, folder):
    with fenced("landlock") as run:
        run("/bin/sh", "-c", "mkdir out; : > out/1.pt; ln out/1.pt out/last.pt")
        replace(folder / "out" / "last.pt")
    assert contents(folder / "out") == {folder / "out" / "last.pt": b"theirs"}


def append(path):
    """Adds to the file as another job would, from outside the fence."""
    with path.open("a") as file:
        file.write("theirs")


def replace(path):
    """Renames a new file over this one as another job would, from outside the fence."""
    path.with_name("draft").write_text("theirs")
    path.with_name("draft").replace(path)


@pytest.mark.parametrize("other_job", [append, replace])
def test_a_file_that_another_process_wrote_to_is_kept(other_job, fenced, folder):
    with fenced("landlock") as run:
        run("/bin/sh", "-c", "mkdir out; touch out/train.log out/ours; : >> out/train.log; : >> out/ours")
        other_job(folder / "out" / "train.log")
    assert contents(folder / "out") == {folder / "out" / "train.log": b"theirs"}


def test_a_file_that_changed_unnoticed_as_from_another_machine_is_kept(fenced, folder):
    with fenced("landlock") as run:
        run("/bin/sh", "-c", "mkdir out; echo ours > out/train.log; : > out/ours; rm out/ours")
        os.truncate(folder / "out" / "train.log", 3)  # This opens no file, so inotify reports no close.
    assert contents(folder / "out") == {folder / "out" / "train.log": b"our"}


def test_a_new_file_whose_time_the_script_sets_is_removed(fenced, folder):
    before = contents(folder)
    with fenced("landlock") as run:
        run("/bin/sh", "-c", "echo ours > 1.pt; touch --no-dereference -m -d 2001-01-01 1.pt")
    assert contents(folder) == before


def test_a_file_that_another_process_still_writes_is_kept(fenced, folder):
    with contextlib.ExitStack() as afterwards, fenced("landlock") as run:
        run("/bin/sh", "-c", "touch train.log")
        afterwards.enter_context((folder / "train.log").open("a"))
    assert (folder / "train.log").exists()


def test_a_large_dataset_that_is_opened_for_writing_is_read_and_not_copied(fenced, folder, scratch):
    os.truncate(folder / "a.pt", LARGEST_COPY + 1)
    with fenced("landlock") as run:
        done = run("/bin/sh", "-c", "head -c 7 <> a.pt")
    assert done.stdout == "a month"
    assert list(scratch.rglob("a.pt")) == []


@pytest.mark.parametrize("name", ["overlays", "landlock"])
def test_a_server_is_reached_through_its_socket(name, fenced, folder, scratch):
    path = f"{scratch}.socket"
    client = f"import socket; socket.socket(socket.AF_UNIX).connect({path!r})"
    with contextlib.ExitStack() as stack:
        server = stack.enter_context(socket.socket(socket.AF_UNIX))
        server.bind(path)
        stack.callback(os.remove, path)
        server.listen()
        run = stack.enter_context(fenced(name))
        done = run(sys.executable, "-S", "-c", client)
    assert done.returncode == 0, done.stderr


def test_another_mount_is_isolated_too(folder, scratch):
    protections.require("overlays")
    code = """
import subprocess, sys
from pathlib import Path
from loadertune.target import Script
from loadertune.script.files import protector, protection
folder = sys.argv[1]
chosen = protection.choose(Script('train.py'), [folder])
Path(folder, '1').mkdir()
prefix = protector.FileProtector(chosen, folder).prepare(Path(folder, '1'), [])
subprocess.run([*prefix, '/bin/sh', '-c', 'echo new > "my runs/c.pt"; cat "my runs/c.pt"'])
"""
    # These steps put a file on a new mount, run the code above, and then print the file from outside the
    # fence.
    steps = 'mount -t tmpfs none "my runs"; echo old > "my runs/c.pt"; "$@"; cat "my runs/c.pt"'
    command = ["unshare", "--mount", "sh", "-ec", steps, "sh", sys.executable, "-c", code, scratch]
    assert subprocess.check_output(command, text=True).split() == ["new", "old"]


# This runs a shell command behind the fence that the system gives, and then undoes what it wrote.
BEHIND_THE_FENCE = """
import contextlib, subprocess, sys
from pathlib import Path
from loadertune.script.files import protector, protection
from loadertune.target import Script

folder, why_no_overlay, command = sys.argv[1:]
script = Script("train.py", arguments=("--data", "/dev/shm/named"))
chosen = protection.choose(script, [folder], why_no_overlay)
Path(folder, "1").mkdir()
with contextlib.closing(protector.FileProtector(chosen, folder)) as keeper:
    subprocess.run([*keeper.prepare(Path(folder, "1"), []), "/bin/sh", "-c", command])
"""


def output_with_own_mounts(steps, *arguments):
    """Runs shell commands in a new mount namespace, where "$@" is Python with these arguments."""
    command = ["unshare", "--mount", "sh", "-ec", steps, "sh", sys.executable, "-c", *arguments]
    return subprocess.check_output(command, text=True).split()


@pytest.mark.parametrize("why_no_overlay", ["", "a test"], ids=["overlays", "landlock"])
def test_data_in_shared_memory_is_protected_and_a_shared_block_is_not(why_no_overlay, folder, scratch):
    protections.require("overlays")
    protections.require("landlock")
    files = "/dev/shm/set/1.jpg /dev/shm/train.h5 /dev/shm/named /dev/shm/psm_1"
    overwrite = f"for file in {files}; do echo $0 | tee $file > /dev/null || true; done"
    steps = f"""
        mount -t tmpfs none /dev/shm; mkdir /dev/shm/set; sh -c '{overwrite}' old
        "$@"; cat {files}"""
    harm = f"sh -c '{overwrite}' new; rm -rf /dev/shm/set /dev/shm/train.h5"
    found = output_with_own_mounts(steps, BEHIND_THE_FENCE, scratch, why_no_overlay, harm)
    assert found == ["old", "old", "old", "new"]


def test_a_disk_that_an_automounter_mounts_later_is_protected(folder, scratch):
    protections.require("overlays")
    protections.require("landlock")
    # A read-only mount stands in for autofs. The disk is mounted on it once the script has made `started`.
    code = "import loadertune.script.files.fences.mounts as m; m.has_an_automounter = lambda: True"
    started = scratch / "started"
    steps = f"""
        mkdir auto; mount -t tmpfs none auto; mkdir auto/data; mount -o remount,ro auto
        mount --make-shared auto
        mkfifo {started}; "$@" &
        read line < {started}; mount -t tmpfs none auto/data; echo old > auto/data/a.pt; echo > {started}
        wait; cat auto/data/a.pt"""
    harm = f"echo > {started}; read line < {started}; cat auto/data/a.pt; echo new > auto/data/a.pt"
    assert output_with_own_mounts(steps, code + BEHIND_THE_FENCE, scratch, "", harm) == ["old", "old"]


@pytest.mark.skipif(sys.platform != "linux" or os.geteuid(), reason="only root can become another user")
def test_an_ordinary_user_is_isolated_as_themselves(scratch):
    protections.require("read-only")
    for name in ("project", "elsewhere", "run"):
        (scratch / name).mkdir()
        (scratch / name / "a.pt").write_text("a month")
    plan = protection.Plan(str(scratch / "run"), "", "mounts", [str(scratch / "run")])
    plan.isolated = [str(scratch / "project")]
    plan.save()
    subprocess.run(["chown", "-R", "4321:4321", scratch], check=True)
    # The import comes first, since root's Python may be out of that user's reach.
    code = """
import ctypes, os, sys
from loadertune.script.files.fences import enter
os.setgid(4321)
os.setuid(4321)
PR_SET_DUMPABLE = 4
ctypes.CDLL(None).prctl(PR_SET_DUMPABLE, 1)
enter.main(sys.argv[1], '/bin/sh', '-c', 'rm -f ../elsewhere/a.pt; rm a.pt && id -u')
"""
    command = [sys.executable, "-c", code, plan.folder]
    done = subprocess.run(command, cwd=scratch / "project", capture_output=True, text=True)
    if done.stderr.startswith(("unshare", "mount", "Permission", "Operation")):
        pytest.skip("only root may have namespaces here")
    assert done.stdout == "4321\n", done.stderr
    assert (scratch / "project" / "a.pt").exists()
    assert (scratch / "elsewhere" / "a.pt").exists()
