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
    """Return the name of the command's first program that could upload, or None if it has none."""
    for program in command.may_run(_RULES):
        could_upload = _RULES[program.name]
        if could_upload(program):
            return program.name
    return None


def _git_uploads(git: Program) -> bool:
    """Return True if a git command pushes or mails anything, also through an extension such as `lfs`."""
    operands = git.operands(_GIT_OPTIONS_WITH_VALUES)
    if not operands:
        return False
    if operands[0] in _GIT_EXTENSIONS:
        return "push" in git.tokens or "dcommit" in git.tokens
    return operands[0] in ("push", "send-pack", "send-email")


def _may_be_remote(operand: str) -> bool:
    """Return True if an operand looks like `host:path` or `s3://bucket`, or is an unknown variable."""
    operand = os.path.expandvars(operand)
    return operand.startswith(("$", "`", "%")) or _REMOTE.match(operand) is not None


def _is_a_download(operands: list[str]) -> bool:
    """Return True if remote sources come first, and only local paths follow them."""
    remotes = [operand for operand in operands if _may_be_remote(operand)]
    has_both_kinds = 0 < len(remotes) < len(operands)
    return has_both_kinds and operands[: len(remotes)] == remotes


def _scp_uploads(scp: Program) -> bool:
    """Return True for any `scp` of files that is not clearly a download."""
    operands = scp.operands(_SCP_OPTIONS_WITH_VALUES)
    return bool(operands) and not _is_a_download(operands)


def _rsync_uploads(rsync: Program) -> bool:
    """Return True for an `rsync` that involves another machine, unless it is clearly a download."""
    operands = rsync.operands(_RSYNC_OPTIONS_WITH_VALUES)
    is_local = not any(_may_be_remote(operand) for operand in operands)
    return not is_local and not _is_a_download(operands)


def _has_a_writing_method(program: Program, option_pattern: str) -> bool:
    """Return True if an option that matches the pattern sets an HTTP method other than GET or HEAD."""
    arguments = " ".join(program.arguments)
    methods = re.findall(rf"(?:^| )(?:{option_pattern})[ =]?(\w+)", arguments)
    return any(method.upper() not in _READING_METHODS for method in methods)


def _curl_uploads(curl: Program) -> bool:
    """Return True if `curl` is given an option that sends data, or an HTTP method that writes."""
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
    """Return True if `wget` is given an option that sends data, or an HTTP method that writes."""
    if any(_WGET_SENDING_OPTION.match(argument) for argument in wget.arguments):
        return True
    return _has_a_writing_method(wget, "--method")


def _cloud_client_uploads(client: Program) -> bool:
    """Return True if a cloud client such as `aws` may send data, judging by the first verb that we know.

    The verb is `cp` in `aws s3 cp`, for example. A command with no known verb counts as an upload.
    """
    operands = client.operands(_CLOUD_OPTIONS_WITH_VALUES)
    for position, operand in enumerate(operands):
        if _COPYING_VERB.fullmatch(operand):
            return not _is_a_download(operands[position + 1 :])
        if _READING_VERB.fullmatch(operand):
            return False
        if _WRITING_VERB.fullmatch(operand):
            return True
    return bool(operands)


def _has_a_sending_subcommand(program: Program) -> bool:
    """Return True if a mostly local tool is given a subcommand that uploads, as in `docker push`."""
    return not _SENDING_SUBCOMMANDS[program.name].isdisjoint(program.operands())


def _names_a_host(program: Program) -> bool:
    """Return True if a program like `ssh` has any operand, since it can then send its input to that host."""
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
