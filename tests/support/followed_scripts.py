"""Runs a small script in the test's own process, as `loadertune run` first does to find a script's loaders.

None of the guards on files or processes is installed.
"""

import os
import runpy
import sys
import textwrap
from unittest import mock

import pytest

from loadertune.script.inside import loops, outlook
from loadertune.script.inside.changes import sample_reads, training_code
from loadertune.script.inside.first_run import FindLoader
from loadertune.script.inside.host import ScriptHost
from loadertune.script.inside.instruments import Instruments
from loadertune.script.inside.runner import ScriptRunner
from loadertune.script.inside.stops import Stop
from loadertune.target import Script
from loadertune.trial.changes.blocks import users_modules

HEAD = """\
import argparse, itertools, sys, time, torch
from torch.utils.data import DataLoader
model = torch.nn.Linear(1, 1)
optimizer = torch.optim.SGD(model.parameters(), 0.0)
def rows(batches):
    return torch.ones(batches * 2, 1)
def update(batch):
    model(batch).sum().backward()
    optimizer.step()
def evaluate(loader):
    with torch.no_grad():
        return sum(model(batch).sum() for batch in loader)
"""


class Stopped(BaseException):
    """Unwinds the script at the point where loadertune would end the script's process."""


class UnguardedHost(ScriptHost):
    """A ScriptHost with no guard on files and no supervisor, which keeps its answer for the test."""

    def __init__(self, script):
        self.script = script
        self.folder = os.getcwd()
        self.guard = mock.MagicMock()
        self.channel = None
        self.answer = None
        self._pid = os.getpid()

    def end(self, stop):
        """Keeps the first answer that would be sent to the supervisor, and stops the script by raising."""
        sys.settrace(None)
        with self.follower.leaving():
            self.answer = self.answer or self.follower.last_answer(stop)
        raise Stopped


def follow(body, folder, **fields):
    """Runs HEAD and `body` as train.py, while loadertune looks for the script's loaders.

    Returns what loadertune found, and the list `done`. The script has that list as a global, and may add to
    it to show how far it got. `fields` go to the Script.
    """
    path = folder / "train.py"
    path.write_text(HEAD + textwrap.dedent(body))
    whole_stack = loops.current_stack
    done = []

    def stack_of_the_script():
        """Returns the current stack without the frames of `follow` and of the test that called it."""
        stack = []
        for entry in whole_stack():
            frame = entry[0]
            if frame.f_code is follow.__code__:
                break
            stack.append(entry)
        return stack

    def modules_of_the_script():
        """Returns only the script's module, because the tests' own modules would count as the user's too."""
        return {file: variables for file, variables in users_modules().items() if file == str(path)}

    with pytest.MonkeyPatch.context() as patch:
        for module in (outlook, sample_reads, training_code):
            patch.setattr(module, "users_modules", modules_of_the_script)
        patch.chdir(folder)
        patch.setattr(loops, "current_stack", stack_of_the_script)
        host = UnguardedHost(Script("train.py", **fields))
        runner = ScriptRunner(host)
        notes = mock.MagicMock(parsers=[])
        notes.top_level.against_spawning.return_value = None
        instruments = Instruments(runner, notes)
        runner.events.install()
        instruments.install()
        runner.follow(FindLoader(runner, instruments))
        try:
            runpy.run_path(str(path), {"done": done}, "__main__")
            host.end(Stop("it ended", Stop.planned("It ended.").error, has_finished=True))
        except Stopped:
            pass
        except Exception as error:
            if not isinstance(error, AssertionError | StopIteration):  # Scripts fail only in these ways.
                raise
            with pytest.raises(Stopped):
                host.end(Stop.crash("train.py", repr(error)))
        finally:
            sys.settrace(None)
            runner.events.uninstall()
    return host.answer, done


def plans_of(body, folder, **fields):
    """Runs the script, and returns (passes, batches in each pass) for each loader that would be tuned."""
    found, _ = follow(body, folder, is_checked=True, **fields)
    loaders = sorted(found.tuned, key=lambda loader: loader.number)
    return [(loader.passes, loader.batches) for loader in loaders]
