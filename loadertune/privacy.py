"""Keeps credentials out of what is saved or printed, since people share results and commit snippets.

Any text among a TARGET's arguments may be a credential, and so may any argument of a script. Their public
form has "..." in those places. Error messages from the user's code may repeat a credential, so they are
searched for the values that might be one.
"""

import ast
import hashlib
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace

from loadertune.options import OPTIONS, Options, flag_of
from loadertune.results import Failure, Finding
from loadertune.target import Script, Source, Target

HIDDEN = "..."
HASH_DIGITS = 4
_HASH_ROUNDS = 100_000
# This finds a key or a file name in the path of an attribute, as in `dataset.clients['secret']`.
_QUOTED_KEY = re.compile(r"(?<=[\[(])'[^']*'")
_SECRET_NAME = re.compile(r"secret|passw|pwd$|credential|auth(?!or)|(token|key|pin)$", re.IGNORECASE)
# This finds the `user:password` of a URL, and each `name=value` of its query.
_URL_SECRET = re.compile(r"(?<=://)[^/\s@]+(?=@)|(?<=[?&])[\w-]+=[^\s&'\"]+")
# Shorter text than this is often a part of other words, so it is hidden only where it is a whole word.
_SHORTEST_UNIQUE_TEXT = 6
# An option such as `--use-auth 1` has one of these values. Hiding them in messages would garble those.
_SWITCH_VALUES = {"", "0", "1", "true", "false", "yes", "no", "on", "off", "none"}
# This matches `--epochs` and `-j`, which are not the value of the option before them.
_OPTION = re.compile(r"--.*|-[A-Za-z]")
# A path leads out of the project if it is absolute, goes upwards, or passes through the folder of homes.
_OUTSIDE_PATH = re.compile(r"^([/\\]|[A-Za-z]:[/\\]|~\w)|(^|[/\\])(\.\.|home|Users)[/\\]")


def _under_a_secret_name(expression: ast.AST) -> set[ast.AST]:
    """Returns all nodes inside values whose name suggests a credential, as in `token=` or `{"key": ...}`."""
    nodes: set[ast.AST] = set()
    for node in ast.walk(expression):
        if isinstance(node, ast.keyword) and _SECRET_NAME.search(node.arg or ""):
            nodes.update(ast.walk(node))
        elif isinstance(node, ast.Dict):
            for key, value in zip(node.keys, node.values, strict=True):
                if isinstance(key, ast.Constant) and _SECRET_NAME.search(str(key.value)):
                    nodes.update(ast.walk(value))
    return nodes


def _private_constants(expression: ast.AST) -> list[ast.Constant]:
    """Returns the literals in a Python expression that must be hidden, since they may be credentials.

    These are all strings and bytes, and any other literal given under a name such as `token=` or `pin=`.
    """
    under_a_secret_name = _under_a_secret_name(expression)
    private = []
    for node in ast.walk(expression):
        if not isinstance(node, ast.Constant):
            continue
        if isinstance(node.value, str | bytes) or node in under_a_secret_name:
            private.append(node)
    return private


def _likely_secrets(expression: ast.AST) -> list[ast.Constant]:
    """Returns the literals in a Python expression that are most likely to be credentials.

    These are the strings and bytes of some length, and any literal given under a name such as `token=`. Short
    text such as `"train"` is otherwise left out, since hiding it everywhere would garble messages.
    """
    under_a_secret_name = _under_a_secret_name(expression)
    likely = []
    for constant in _private_constants(expression):
        is_long = len(_text_of(constant)) >= _SHORTEST_UNIQUE_TEXT
        if is_long or constant in under_a_secret_name:
            likely.append(constant)
    return likely


def _text_of(constant: ast.Constant) -> str:
    """Returns a constant's value as a message would show it."""
    if isinstance(constant.value, bytes):
        return constant.value.decode(errors="replace")
    return str(constant.value)


def scrubbed_expression(expression: str, secrets: list[str]) -> str:
    """Returns a call such as `Rows("train", token="abc")` with "..." in place of likely credentials.

    Long strings are hidden, as are values under a name such as `token=`, and each text in `secrets`.
    """
    tree = ast.parse(expression, mode="eval")
    constants = _likely_secrets(tree)
    for constant in constants:
        constant.value = HIDDEN
    if constants:
        expression = ast.unparse(tree)
    return scrub(expression, secrets)


def scrubbed_arguments(script: Script, environment: Mapping[str, str]) -> list[str]:
    """Returns a script's command-line arguments with "..." in place of possible credentials.

    The value of an option that is named like a secret is hidden whatever it is.
    """
    secrets = secrets_of([script], environment)
    secret_values = _secret_values(script.arguments)
    scrubbed = []
    for position, argument in enumerate(script.arguments):
        if position in secret_values:
            argument = argument.removesuffix(secret_values[position]) + HIDDEN
        scrubbed.append(scrub(argument, secrets))
    return scrubbed


def public_name(target: Source) -> str:
    """Returns the name of what is being tuned, in a form that is safe to save and to print.

    In a TARGET such as `data:Rows("s3://bucket")`, "..." replaces every string, and any value given under a
    name such as `token=`. For a script, it replaces all the arguments.
    """
    if isinstance(target, Script) and target.arguments:
        return f"{target.name} {HIDDEN}"
    if not isinstance(target, Target):
        return target.name
    expression = ast.parse(target.expression, mode="eval")
    for constant in _private_constants(expression):
        constant.value = HIDDEN
    return f"{target.where}:{ast.unparse(expression)}"


def without_private_folders(word: str) -> str:
    """Hides the folders of a path that leads out of the project, since they may name the user.

    `word` is a word of a command line. `/home/ada/data.py:Rows` becomes `.../data.py:Rows`.
    """
    path, separator, expression = word.partition(".py:")
    if not _OUTSIDE_PATH.search(path):
        return word
    if not separator and not path.endswith(".py"):
        return HIDDEN  # This may be a folder, whose own name may be the user's.
    file_name = re.split(r"[/\\]", path)[-1]
    return f"{HIDDEN}/{file_name}{separator}{expression}"


def public_options(options: Options) -> tuple[str, ...]:
    """Returns the loadertune options that the user gave, as command-line words that are safe to save."""
    given = dict(options.given)
    words = []
    script = options.target
    if isinstance(script, Script):
        # For a script, even the default value of these two takes the place of what the script does.
        if not script.reads_epochs:
            given.setdefault("epochs", options.epochs)
        if not script.measures_step:
            given.setdefault("step_time", options.step_time)
        if script.loader is not None:
            words += ["--loader", script.loader]
    for name in OPTIONS:
        if name in given:
            words.append(flag_of(name))
            words += _public_value(name, given[name], options)
    if isinstance(script, Script) and script.is_module:
        words.append("-m")
    return tuple(words)


def _public_value(name: str, written: object, options: Options) -> list[str]:
    """Returns a list with the word that follows an option's flag. It is empty for an on/off switch.

    `written` is the value that the user gave. The word will be saved, so values that could hold a credential
    or the user's home folder are shortened.
    """
    if isinstance(OPTIONS[name].default, bool):
        return []
    if name == "collate_fn" and options.collate_fn is not None:
        return [public_name(options.collate_fn)]
    if name == "study" and options.study is not None:
        return [options.study.name]
    if name == "cache_dir" and options.cache_dir is not None:
        return [options.cache_dir]  # This form does not name the user's home.
    if isinstance(written, list | tuple):
        return [",".join(map(str, written))]
    if written is None:
        return ["none"]
    return [str(written)]


def arguments_hash(target: Source) -> str:
    """Returns a hash that tells apart targets whose arguments `public_name` hides, or "" if it hides none.

    The hash is slow to compute and very short, so that it cannot confirm a guessed password.
    """
    if public_name(target) == str(target):
        return ""
    text = str(target).encode(errors="backslashreplace")
    digest = hashlib.pbkdf2_hmac("sha256", text, salt=b"study", iterations=_HASH_ROUNDS)
    return digest.hex()[:HASH_DIGITS]


def secrets_of(targets: list[Source], environment: Mapping[str, str]) -> list[str]:
    """Returns the possible credentials in these scripts' or datasets' arguments and in the environment.

    The longest comes first, so that hiding a shorter one inside it cannot leave the rest of it visible.
    """
    found = set()
    for name, value in environment.items():
        # PWD and OLDPWD are folders, and no passwords.
        if _SECRET_NAME.search(name) and "PWD" not in name:
            found.add(value)
    for target in targets:
        if isinstance(target, Script):
            found.update(_secret_values(target.arguments).values())
        elif isinstance(target, Target):
            tree = ast.parse(target.expression, mode="eval")
            found.update(_text_of(constant) for constant in _likely_secrets(tree))
    secrets = [text for text in found if text.lower() not in _SWITCH_VALUES]
    return sorted(secrets, key=len, reverse=True)


def _secret_values(arguments: Sequence[str]) -> dict[int, str]:
    """Finds the X of each `--token X` or `db.password=X`, and returns it under its argument's position."""
    values = {}
    previous = ""
    for position, argument in enumerate(arguments):
        follows_a_secret_name = "=" not in previous and _SECRET_NAME.search(previous)
        if follows_a_secret_name and not _OPTION.fullmatch(argument):
            values[position] = argument
        elif value := _value_after_a_secret_name(argument):
            values[position] = value
        previous = argument
    return values


def _value_after_a_secret_name(argument: str) -> str:
    """Returns the X of `--token=X` or `--set=db.password=X`, or "" if no name suggests a credential."""
    rest = argument
    while "=" in rest:
        name, _, rest = rest.partition("=")
        if _SECRET_NAME.search(name):
            return rest
    return ""


def scrub(text: str, secrets: list[str]) -> str:
    """Returns the text with these secrets hidden, and with the password and the query of any URL hidden."""
    for secret in secrets:
        if len(secret) >= _SHORTEST_UNIQUE_TEXT:
            text = text.replace(secret, HIDDEN)
        else:
            text = re.sub(rf"(?<![\w-]){re.escape(secret)}(?![\w-])", HIDDEN, text)
    return _URL_SECRET.sub(HIDDEN, text)


def scrubbed_finding(finding: Finding, failures: list[Failure], secrets: list[str]) -> Finding:
    """Returns a finding (a message of the report) with secrets hidden where it quotes the user's code.

    It may quote the dict keys in an attribute's path, or the message or traceback of one of the `failures`.
    loadertune's own sentences are left alone, since they may share an ordinary word with a secret.
    """
    quoted_parts = [failure.message.rstrip(".") for failure in failures]
    quoted_parts += _QUOTED_KEY.findall(finding.message)
    message = finding.message
    for part in quoted_parts:
        message = message.replace(part, scrub(part, secrets))

    fix = finding.fix
    if any(fix == failure.traceback for failure in failures):
        fix = scrub(fix, secrets)
    return replace(finding, message=message, fix=fix)
