"""Tells whether a command could send something to another machine, such as a half-trained model.

A needless stop only shortens our look at the script, but an upload cannot be taken back. So a program that
exists to move files counts as uploading unless its arguments show that it only reads.
"""

import os
import re
from collections.abc import Callable

from loadertune.script.files.commands import Command, Program

# This matches `s3://bucket`, `host:` and `user@host:path`, but not a Windows drive.
_REMOTE = re.compile(r"(?![A-Za-z]:[\\/])[^/\\]+:")
_READING_METHODS = ("GET", "HEAD")

_GIT_OPTIONS_WITH_VALUES = {"-C", "-c", "--git-dir", "--work-tree", "--namespace", "--config-env"}
_GIT_EXTENSIONS = {"lfs", "subtree", "submodule", "annex", "svn"}
_SCP_OPTIONS_WITH_VALUES = {"-P", "-i", "-o", "-F", "-J", "-l", "-c", "-S"}
_RSYNC_OPTIONS_WITH_VALUES = {
    "-e",
    "--rsh",
    "-f",
    "--filter",
    "--exclude",
    "--include",
    "--port",
    "--bwlimit",
}
_CLOUD_OPTIONS_WITH_VALUES = {
    "--profile",
    "--region",
    "--endpoint-url",
    "--project",
    "--exclude",
    "--include",
}

_CURL_SENDING_OPTION = re.compile(r"--(upload-file|data|form|json|config)")
_CURL_SENDING_LETTERS = "TdFK"
_CURL_OTHER_LETTERS_WITH_VALUES = "AbcCDeEHmoPQrtuUwxXyYz"
_WGET_SENDING_OPTION = re.compile(r"--(post|body)-(file|data)")

_COPYING_VERB = re.compile(r"cp|copy|copyto|sync|rsync")
_READING_VERB = re.compile(
    r"(download|get|list|describe|head)(-.*)?|ls[dfl]?|cat|du|stat|show|whoami|env|help"
)
_WRITING_VERB = re.compile(r"(upload|put|create|delete)(-.*)?|push|submit|version|mv|move|rm")
# Most of what these programs do is local, so only these subcommands count.
_SENDING_SUBCOMMANDS = {
    "dvc": {"push"},
    "docker": {"push"},
    "gh": {"upload", "create"},
    "wandb": {"sync", "put"},
}


def uploader_in(command: Command) -> str | None:
    """Returns the name of the command's first program that could upload, or None if it has none."""
    for program in command.may_run(_RULES):
        could_upload = _RULES[program.name]
        if could_upload(program):
            return program.name
    return None


def _git_uploads(git: Program) -> bool:
    operands = git.operands(_GIT_OPTIONS_WITH_VALUES)
    if not operands:
        return False
    if operands[0] in _GIT_EXTENSIONS:
        return "push" in git.tokens or "dcommit" in git.tokens
    return operands[0] in ("push", "send-pack", "send-email")


def _may_be_remote(operand: str) -> bool:
    operand = os.path.expandvars(operand)
    return operand.startswith(("$", "`", "%")) or _REMOTE.match(operand) is not None


def _is_a_download(operands: list[str]) -> bool:
    """Returns True if remote sources come first, and only local paths follow them."""
    remotes = [operand for operand in operands if _may_be_remote(operand)]
    return 0 < len(remotes) < len(operands) and operands[: len(remotes)] == remotes


def _scp_uploads(scp: Program) -> bool:
    operands = scp.operands(_SCP_OPTIONS_WITH_VALUES)
    return bool(operands) and not _is_a_download(operands)


def _rsync_uploads(rsync: Program) -> bool:
    operands = rsync.operands(_RSYNC_OPTIONS_WITH_VALUES)
    is_local = not any(_may_be_remote(operand) for operand in operands)
    return not is_local and not _is_a_download(operands)


def _has_a_writing_method(program: Program, option_pattern: str) -> bool:
    methods = re.findall(rf"(?:^| )(?:{option_pattern})[ =]?(\w+)", " ".join(program.arguments))
    return any(method.upper() not in _READING_METHODS for method in methods)


def _curl_uploads(curl: Program) -> bool:
    for argument in curl.arguments:
        if _CURL_SENDING_OPTION.match(argument):
            return True
        if argument.startswith("-") and not argument.startswith("--"):
            for letter in argument[1:]:
                if letter in _CURL_SENDING_LETTERS:
                    return True
                if letter in _CURL_OTHER_LETTERS_WITH_VALUES:
                    break  # The rest of the word is that option's value.
    return _has_a_writing_method(curl, r"--request|-[fsSLkvi]*X")


def _wget_uploads(wget: Program) -> bool:
    if any(_WGET_SENDING_OPTION.match(argument) for argument in wget.arguments):
        return True
    return _has_a_writing_method(wget, "--method")


def _cloud_client_uploads(client: Program) -> bool:
    """Judges by the first verb that we know, as in `aws s3 cp` or `az storage blob download`."""
    operands = client.operands(_CLOUD_OPTIONS_WITH_VALUES)
    for place, operand in enumerate(operands):
        if _COPYING_VERB.fullmatch(operand):
            return not _is_a_download(operands[place + 1 :])
        if _READING_VERB.fullmatch(operand):
            return False
        if _WRITING_VERB.fullmatch(operand):
            return True
    return bool(operands)


def _has_a_sending_subcommand(program: Program) -> bool:
    return not _SENDING_SUBCOMMANDS[program.name].isdisjoint(program.operands())


def _names_a_host(program: Program) -> bool:
    """These programs can send whatever they read on their standard input."""
    return bool(program.operands())


_CLOUD_CLIENTS = ("aws", "awscli", "s3cmd", "s5cmd", "gsutil", "gcloud", "az", "azcopy", "rclone")
_HUB_CLIENTS = ("hf", "huggingface-cli", "kaggle")
_RULES: dict[str, Callable[[Program], bool]] = {
    "git": _git_uploads,
    "scp": _scp_uploads,
    "rsync": _rsync_uploads,
    "curl": _curl_uploads,
    "wget": _wget_uploads,
    **dict.fromkeys(_CLOUD_CLIENTS + _HUB_CLIENTS, _cloud_client_uploads),
    **dict.fromkeys(_SENDING_SUBCOMMANDS, _has_a_sending_subcommand),
    **dict.fromkeys(("ssh", "sftp", "ftp", "lftp"), _names_a_host),
}
