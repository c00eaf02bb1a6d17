"""Changes older files as training scripts do, and prints what Python then sees."""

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
    for path in map(Path, FILES):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(f"NAME = '{path}'")
    os.symlink("1", "runs/latest")
    os.symlink("ck/1.pt", "first")
    with shelve.open("shelf") as shelf:
        shelf["old"] = 1


def attempt(action, *arguments):
    try:
        print(action.__name__, arguments, action(*arguments))
    except OSError as error:
        print(action.__name__, arguments, error.strerror)


def change_files():
    while len(checkpoints := sorted(glob.glob("ck/*.pt"))) > 1:
        os.remove(checkpoints[0])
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
    for umask in (0o077, 0):
        usual = os.umask(umask)
        Path(f"key-{umask}").touch()
        os.mkdir(f"keys-{umask}")
        os.umask(usual)
    with open("child.out", "w") as output:
        subprocess.run("echo said > /dev/stderr", shell=True, stderr=output)


def print_everything():
    for path in sorted(Path().rglob("*")):
        if path.is_symlink():
            print(path, os.readlink(path))
        elif not path.name.startswith("shelf"):
            print(path, oct(path.stat().st_mode), path.is_file() and (path.stat().st_size, path.read_text()))


if __name__ == "__main__":
    from loadertune.script.files.file_guard import guard_a_child

    if sys.argv[1:]:
        guard_a_child(Path(sys.argv[1]))
    change_files()
    change_folders()
    make_new_files()
    print_everything()
