"""Checks a TARGET, and puts a check's result together."""

from collections.abc import Sequence

from loadertune.checkup import verdict
from loadertune.checkup.loader import check_loader
from loadertune.findings.data import UNVERIFIED
from loadertune.options import Options
from loadertune.privacy import public_name
from loadertune.results.checkup import CHECK_SCHEMA, CheckedLoader, CheckResult, Outcome
from loadertune.search.backend import Listener
from loadertune.supervisor.environment import Environment
from loadertune.target import Script
from loadertune.version import VERSION

_BEST_FIRST: tuple[Outcome, ...] = ("passed", "unverified", "problem")


def check_target(options: Options, listener: Listener, environment: Environment) -> CheckResult:
    """Checks the one loader or dataset that the options name, and returns the result."""
    return result_of([check_loader(options, listener, environment)], options)


def result_of(loaders: Sequence[CheckedLoader], options: Options) -> CheckResult:
    """Returns the result of a whole check, whose outcome is the worst of its loaders' outcomes."""
    outcomes = [loader.outcome for loader in loaders]
    return CheckResult(
        schema=CHECK_SCHEMA,
        kind="check",
        version=VERSION,
        target=public_name(options.target),
        outcome=max(outcomes, key=_BEST_FIRST.index),
        loaders=tuple(loaders),
        is_a_script=isinstance(options.target, Script),
        like=options.like,
        ranks=options.ranks,
        allowed=_allowed_and_found(loaders, options.allow),
    )


def _allowed_and_found(loaders: Sequence[CheckedLoader], allowed: tuple[str, ...]) -> tuple[str, ...]:
    """Returns the codes given to --allow that were really needed to accept something, each once.

    The verdict names them, so that a pass does not hide what was let through.
    """
    codes = []
    for loader in loaders:
        for note in loader.notes:
            if note.code in allowed:
                codes.append(note.code)
            elif verdict.was_allowed(note):
                codes.append(UNVERIFIED.code)
    return tuple(dict.fromkeys(codes))
