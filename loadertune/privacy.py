"""Keeps credentials out of what is saved. Any text among a TARGET's arguments may be one."""

import ast
import hashlib
import itertools
import re
from collections.abc import Mapping
from dataclasses import replace

from loadertune.options import OPTIONS, Options, flag_of
from loadertune.results import Failure, Finding
from loadertune.target import Script, Source, Target

HIDDEN = "..."
HASH_DIGITS = 4
_STRING = re.compile(r"(?<=[\[(])'[^']*'")  # a key or a file name in an attribute's path
_SECRET_NAME = re.compile(r"secret|passw|pwd$|credential|auth(?!or)|(token|key|pin)$", re.IGNORECASE)
_URL_SECRET = re.compile(r"(?<=://)[^/\s@]+(?=@)|(?<=[?&])[\w-]+=[^\s&'\"]+")
_SHORTEST_SECRET = 6  # hiding shorter words would garble every message


def _private_constants(tree: ast.AST) -> list[ast.Constant]:
    keywords = (node for node in ast.walk(tree) if isinstance(node, ast.keyword))
    named = [inner for node in keywords if _SECRET_NAME.search(node.arg or "") for inner in ast.walk(node)]
    constants = (node for node in ast.walk(tree) if isinstance(node, ast.Constant))
    return [node for node in constants if isinstance(node.value, str | bytes) or node in named]


def public_name(target: Source) -> str:
    """The TARGET with its text arguments hidden."""
    if not isinstance(target, Target):
        return f"{target.name} {HIDDEN}" if isinstance(target, Script) and target.arguments else target.name
    tree = ast.parse(target.expression, mode="eval")
    for constant in _private_constants(tree):
        constant.value = HIDDEN
    return f"{target.where}:{ast.unparse(tree)}"


def public_options(options: Options) -> tuple[str, ...]:
    """Returns the options that the user gave, as the words of a command line."""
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
    """Returns the word that follows an option's flag, or none for a switch."""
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
    """Tells hidden arguments apart. It is slow, and too short to confirm a guessed password."""
    if public_name(target) == str(target):
        return ""
    text = str(target).encode(errors="backslashreplace")
    return hashlib.pbkdf2_hmac("sha256", text, b"study", 100_000).hex()[:HASH_DIGITS]


def secrets_of(targets: list[Source], environment: Mapping[str, str]) -> list[str]:
    """Text that an error message might repeat, longest first."""
    found = {value for name, value in environment.items() if _SECRET_NAME.search(name) and "PWD" not in name}
    for target in targets:
        if isinstance(target, Script):
            words = [word for argument in target.arguments for word in argument.split("=", 1)]
            found |= {value for name, value in itertools.pairwise(words) if _SECRET_NAME.search(name)}
        elif isinstance(target, Target):
            for constant in _private_constants(ast.parse(target.expression, mode="eval")):
                value = constant.value
                found.add(value.decode(errors="replace") if isinstance(value, bytes) else str(value))
    return sorted((text for text in found if len(text) >= _SHORTEST_SECRET), key=len, reverse=True)


def scrub(text: str, secrets: list[str]) -> str:
    for secret in secrets:
        text = text.replace(secret, HIDDEN)
    return _URL_SECRET.sub(HIDDEN, text)


def scrubbed_finding(finding: Finding, failures: list[Failure], secrets: list[str]) -> Finding:
    """Scrubs only text from the user's code: our own sentences and fixes may share a word with a secret."""
    message, fix = finding.message, finding.fix
    for part in (*(failure.message.rstrip(".") for failure in failures), *_STRING.findall(message)):
        message = message.replace(part, scrub(part, secrets))
    is_traceback = any(fix == failure.traceback for failure in failures)
    return replace(finding, message=message, fix=scrub(fix, secrets) if is_traceback else fix)
