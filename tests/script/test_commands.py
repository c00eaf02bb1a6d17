"""Tests what we read from a command that a script is about to start. No command is ever run here."""

import os
from pathlib import Path

import pytest
import torch

from loadertune.script.files import commands
from loadertune.script.files.command_changes import changed_by
from loadertune.script.files.uploads import uploader_in
from loadertune.script.inside import audit
from loadertune.script.inside.launches import why_it_trains
from loadertune.script.inside.listener import Listener


@pytest.fixture
def folder(tmp_path):
    """Return a folder with some of a user's files, a script that imports torch, and one that does not."""
    for name in ("a.pt", "b.csv", "my runs/c.pt", "d.tar", "old/g.pt", "run[1]/h.pt"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text("a month")
    (tmp_path / "own.py").write_text("import torch")
    (tmp_path / "plot.py").write_text("import matplotlib")
    return tmp_path


def in_a_shell(line, folder="."):
    """Return the parsed command that would run this shell line in a folder."""
    return commands.parse(["sh", "-c", line], str(folder))


@pytest.mark.parametrize(
    ("line", "changed"),
    [
        ("rm -rf 'my runs'", "my runs"),
        ("rm -r run[1]", "run[1]"),
        ("mkdir -p x; cd old && rm -f *.pt", "old/g.pt"),
        ("X=1 /bin/rm a.pt 2>&1", "a.pt"),
        ("python plot.py >> b.csv", "b.csv"),
        ("cp a.pt b.csv", "b.csv"),
        ("mv a.pt old", "a.pt"),
        ("bash -lc 'truncate -s0 a.pt'", "a.pt"),
        ("tar rf d.tar a.pt", "d.tar"),
        ("find old -name '*.pt' -delete", "old"),
        ("ls | xargs rm", "."),
        ("git clean -fd", "."),
        ("sudo -u me rm a.pt", "a.pt"),
        ("/usr/bin/env -C old X=1 rm g.pt", "old/g.pt"),
        ("timeout -k 1 5 nice -n 3 rm a.pt", "a.pt"),
        ("ls # it's a comment\nrm a.pt", "a.pt"),
        ("rm -rf $UNSET/old", None),
        ("rm $(ls)", None),
        ("rm 'a.pt", None),
    ],
)
def test_a_command_is_read_for_what_it_would_change(line, changed, folder):
    found = set()
    for path in changed_by(in_a_shell(line, folder)):
        found.add(path if path == commands.UNKNOWN else os.path.normpath(path))
    expected = commands.UNKNOWN if changed is None else os.path.normpath(folder / changed)
    assert expected in found


@pytest.mark.parametrize(
    "line",
    [
        "git rev-parse HEAD",
        "cp a.pt old/",
        "curl -s x | tar t",
        "nvidia-smi 2>&1",
        "rm -f none",
        "cat < a.pt",
        "timeout 5 grep rm a.pt",
        "echo $(date)",
        "ls # rm a.pt",
    ],
)
def test_a_harmless_command_changes_no_existing_file(line, folder):
    found = list(changed_by(in_a_shell(line, folder)))
    assert commands.UNKNOWN not in found
    existing = [path for path in found if os.path.exists(path)]
    assert existing == []


UPLOADS = [
    "git push",
    "git -C out push origin",
    "git -c user.name=me --git-dir out/.git --no-pager push",
    "git lfs push origin main",
    "/usr/bin/git push",
    "git.exe push",
    "rsync m.pt host:",
    "rsync -avze ssh out me@host:runs --exclude tmp",
    "rsync m.pt rsync://host/module",
    "scp -P 22 m.pt host:m.pt",
    "scp m.pt $DESTINATION",
    "wget --post-file m.pt https://host/",
    "wget --method=PUT https://host/",
    "curl -T m.pt https://host/",
    "curl -sSF file=@m.pt https://host/",
    "curl --data-binary @m.pt https://host/",
    "curl -XPOST https://host/",
    "aws s3 cp m.pt s3://bucket/ --acl private",
    "aws --profile work s3 sync out s3://bucket/",
    "aws s3api put-object --bucket b --key list",
    "aws sagemaker something-new",
    "gsutil -m rsync -r out gs://bucket",
    "gcloud storage cp m.pt gs://bucket",
    "az storage blob upload --name download",
    "azcopy copy m.pt https://host/container",
    "rclone copy out drive:",
    "hf upload me/model out",
    "huggingface-cli upload me/model out",
    "kaggle datasets version -p out",
    "dvc push",
    "ssh host tee m.pt",
]
ONLY_READS = [
    "git status",
    "git -C push status",
    "git log --grep push",
    "git stash push",
    "git clone https://host/repository",
    "git lfs pull",
    "rsync -a -e ssh host:data .",
    "rsync -a out backup/12:00",
    "scp -i key me@host:data.tar .",
    "wget -O data.tar https://host/data.tar",
    "curl -fsSL -odata.tar https://host/data.tar",
    "curl -X GET https://host/",
    "aws s3 cp --region eu s3://bucket/data.tar . --no-sign-request",
    "aws s3 ls s3://bucket",
    "aws --version",
    "gsutil -m cp gs://bucket/a gs://bucket/b data",
    "az storage blob download --name upload",
    "rclone copy drive:data data",
    "hf download me/model",
    "kaggle datasets download me/data",
    "dvc pull",
    "echo git push",
    "which aws scp",
    "g++ -I cache/az kernel.cpp",
    "nvidia-smi",
]
WAYS_TO_RUN = [
    "{}",
    "cd out && {} > log 2>&1",
    "tar c out | {}",
    "true\n{};true",
    "TOKEN=1 {}",
    "/usr/bin/env -u HOME A=1 {}",
    "sudo -E -u me {}",
    "nohup timeout 60 {} &",
    "bash -c '{}'",
    "if {}; then true; fi",
]


@pytest.mark.parametrize("line", UPLOADS)
def test_an_upload_is_seen_however_it_is_run(line):
    assert uploader_in(commands.parse(line.split(), "."))
    missed = [way for way in WAYS_TO_RUN if not uploader_in(in_a_shell(way.format(line)))]
    assert missed == []


def test_the_program_that_uploads_is_named_without_its_arguments():
    assert uploader_in(in_a_shell("tar cf model.tar out && sudo scp model.tar me@backup:")) == "scp"


@pytest.mark.parametrize("line", ONLY_READS)
def test_a_download_or_a_local_command_is_no_upload(line):
    assert not uploader_in(commands.parse(line.split(), "."))
    mistaken = [way for way in WAYS_TO_RUN if uploader_in(in_a_shell(way.format(line)))]
    assert mistaken == []


@pytest.mark.parametrize(
    "line",
    [
        "conda run -n work hf upload me/model",
        "ls *.pt | xargs -I{} scp {} host:",
        "python -c \"import os; os.system('git push')\"",
        'echo "$(git push)"',
        "said=`git push`",
        "git push 'origin",
        "wget https://host/#top && git \\\n push",
    ],
)
def test_an_upload_is_seen_inside_another_command(line):
    assert uploader_in(in_a_shell(line))


@pytest.mark.parametrize(
    ("line", "launched"),
    [
        ("torchrun", "torchrun"),
        ("CUDA_VISIBLE_DEVICES=0 /opt/bin/torchrun train.py", "torchrun"),
        ("python -m torch.distributed.run train.py", "torch.distributed.run"),
        ("conda run -n work accelerate launch train.py", "accelerate launch"),
        ("cd old && python ../own.py", "own.py"),
        ("python plot.py", None),
        ("accelerate env", None),
        ("which srun", None),
    ],
)
def test_a_launch_of_training_is_named(line, launched, folder):
    assert why_it_trains(in_a_shell(line, folder)) == launched


def test_torch_compiles_worker_is_no_launch_of_training(folder):
    worker = Path(torch.__file__).parent / "_inductor" / "compile_worker" / "__main__.py"
    assert why_it_trains(commands.parse(["python", str(worker)], ".")) is None
    assert why_it_trains(commands.parse(["python", str(folder / "own.py")], ".")) == "own.py"


def test_a_child_with_a_rank_of_its_own_is_a_launch():
    assert why_it_trains(commands.parse(["worker"], ".", {"LOCAL_RANK": "7"})) == "another rank"


class CommandRecorder(Listener):
    """A listener that keeps each command that it is told about."""

    def __init__(self):
        self.commands = []

    def command_starting(self, command):
        self.commands.append(command)


@pytest.mark.parametrize(
    ("event", "arguments"),
    [
        ("subprocess.Popen", ("git", [Path("git"), "push"], None, None)),
        ("subprocess.Popen", (None, "git push", None, None)),
        ("os.system", (b"git push",)),
        ("os.exec", ("git", ("git", "push"), None)),
        ("os.posix_spawn", ("git", ["git", "push"], {})),
    ],
)
def test_every_listener_gets_the_same_parsed_command(event, arguments):
    first = CommandRecorder()
    second = CommandRecorder()
    audit.report(event, arguments, [first, second])
    assert first.commands[0] is second.commands[0]
    assert first.commands[0].programs == [commands.Program(("git", "push"), os.path.realpath("."))]
