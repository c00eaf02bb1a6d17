"""A script that changes existing files as training scripts do, and prints what Python then sees.

With an argument, it runs under loadertune's file guard. It should print the same with the guard as without.
"""

import glob
import logging.handlers
import os
import shelve
import shutil
import subprocess
import sys
from pathlib import Path

FILES = ["best.pt", "model.pt", "train.log", "train.log.1", "cut", "settings.py", "runs/1/config"]
FILES += ["ck/1.pt", "ck/2.pt", "ck/3.pt", "out/deep/old", "moved/deep/old", "swapped/old", "full/old"]


def make_older_files():
    """Creates the files, links and shelf that must exist in the current folder before this script runs."""
    for path in map(Path, FILES):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(f"NAME = '{path}'")
    os.symlink("1", "runs/latest")
    os.symlink("ck/1.pt", "first")
    with shelve.open("shelf") as shelf:
        shelf["old"] = 1


def attempt(action, *arguments):
    """Calls the function, and prints either its result or the OSError that it raised."""
    try:
        print(action.__name__, arguments, action(*arguments))
    except OSError as error:
        print(action.__name__, arguments, error.strerror)


def change_files():
    """Deletes, links, renames, rotates, truncates and overwrites existing files, and prints what it sees."""
    # The folder is listed again after each removal, so the loop ends only if deleted files vanish from it.
    while len(glob.glob("ck/*.pt")) > 1:
        oldest = min(glob.glob("ck/*.pt"))
        os.remove(oldest)
    for action in (os.remove, os.stat, open, os.path.lexists, os.path.exists):
        attempt(action, "ck/1.pt")
    attempt(os.path.exists, "first")
    Path("new.pt").write_text("new")
    os.remove("best.pt")
    os.link("new.pt", "best.pt")
    os.replace("model.pt", "model.pt.bak")
    with open("model.pt", "x") as file:
        file.write("again")
    handler = logging.handlers.RotatingFileHandler("train.log", backupCount=2)
    handler.doRollover()
    handler.close()
    os.truncate("cut", 2)
    Path("settings.py").write_text("NAME = 'generated'")
    sys.path.insert(0, os.getcwd())
    print(__import__("settings").NAME)
    with shelve.open("shelf") as shelf:
        shelf["new"] = 2
    with shelve.open("shelf") as shelf:
        print(sorted(shelf))


def change_folders():
    """Deletes, recreates and renames existing folders, and points a link at a new folder."""
    shutil.rmtree("out")
    attempt(open, "out/new", "w")
    os.makedirs("out")
    with open("out/train.log", "a") as log:
        log.write("step")
    os.rename("out", "out-1")
    os.rename("moved", "moved.old")
    attempt(os.rename, "moved.old", "full")
    shutil.rmtree("swapped")
    shutil.copytree("runs/1", "draft")
    os.rename("draft", "swapped")
    os.mkdir("runs/2")
    os.remove("runs/latest")
    os.symlink("2", "runs/latest")
    Path("runs/latest/config").write_text("second")
    print(Path("runs/latest").resolve().name, glob.glob("runs/latest/*"))


def make_new_files():
    """Creates files and folders under two umasks, and lets a child process write to a new file."""
    for umask in (0o077, 0):
        usual = os.umask(umask)
        Path(f"key-{umask}").touch()
        os.mkdir(f"keys-{umask}")
        os.umask(usual)
    with open("child.out", "w") as output:
        subprocess.run("echo said > /dev/stderr", shell=True, stderr=output)


def print_everything():
    """Prints every path under the current folder, with its link target or its mode, size and text."""
    for path in sorted(Path().rglob("*")):
        if path.is_symlink():
            print(path, os.readlink(path))
        elif not path.name.startswith("shelf"):
            status = path.stat()
            content = False
            if path.is_file():
                content = (status.st_size, path.read_text())
            print(path, oct(status.st_mode), content)


if __name__ == "__main__":
    from loadertune.script.files.file_guard import guard_a_child

    if sys.argv[1:]:
        guard_a_child(Path(sys.argv[1]))
    change_files()
    change_folders()
    make_new_files()
    print_everything()
