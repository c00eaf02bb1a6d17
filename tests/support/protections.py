"""Lets a test choose how `loadertune run` protects the user's files from a script."""

import functools
import sys
import tempfile
from dataclasses import replace

import pytest
from helpers import SUPPORT

from loadertune.script.files import protection
from loadertune.script.files.plan import Plan
from loadertune.target import Script

WITHOUT_NAMESPACES = [sys.executable, str(SUPPORT / "without_namespaces.py")]
_choose = protection.choose


@functools.cache
def _plan_of_this_system(why_no_overlay):
    """Returns the protection that loadertune would choose here. Any `why_no_overlay` rules out overlays."""
    with tempfile.TemporaryDirectory() as folder:
        return _choose(Script("train.py"), [folder], why_no_overlay).plan


def require(name):
    """Skips the test if this system cannot give the named protection of files."""
    if name != "guard" and sys.platform != "linux":
        pytest.skip("Only Linux has that protection.")
    if name == "overlays" and "/" not in _plan_of_this_system("").isolated:
        pytest.skip("Only root gets an overlay on every mount, and only with namespaces.")
    if name == "read-only" and _plan_of_this_system("").fence != "mounts":
        pytest.skip("This system refuses namespaces.")
    if name.startswith("landlock") and not _plan_of_this_system("a test").is_brokered:
        pytest.skip("This system has no Landlock, or allows no broker.")


def use(name, monkeypatch):
    """Makes scripts that this test launches get the named protection of files, or else skips the test.

    `overlays` diverts every write. `read-only` is what an ordinary user gets outside their overlays.
    `landlock` denies writes, and has a broker that makes new files for the script; `landlock-alone` has no
    broker. `guard` only patches Python's own file functions.
    """
    require(name)

    def choose(script, run_folders, why_no_overlay=""):
        plans = {
            "overlays": lambda: _plan_of_this_system(""),
            "read-only": lambda: Plan("", "", "mounts", is_brokered=True),
            "landlock": lambda: Plan("", "", "landlock", is_brokered=True),
            "landlock-alone": lambda: Plan("", "", "landlock"),
            "guard": lambda: Plan("", ""),
        }
        writable = [*run_folders, *protection.writable_paths()]
        plan = replace(plans[name](), shared_folder=run_folders[0], writable=writable)
        named = protection.named_by(script)
        if name != "overlays":  # That plan's overlays include those in /dev/shm.
            plan.data_in_memory = protection.data_in_memory(named, writable)
        return protection.Protection(plan, named)

    monkeypatch.setattr(protection, "choose", choose)
