"""Looks after the user's files for one launcher, from before its first trial process until after its last."""

import contextlib
import os
import tempfile
from collections.abc import Collection
from dataclasses import replace
from pathlib import Path

from loadertune.script.files import statements
from loadertune.script.files.broker.server import Broker
from loadertune.script.files.fences import enter
from loadertune.script.files.leftovers import Leftovers
from loadertune.script.files.plan import Plan
from loadertune.script.files.protection import Protection


class Custodian:
    def __init__(self, protection: Protection, run_folder: str) -> None:
        """A node's ranks share one view of the files, which the rank with the shared folder looks after."""
        self.protection = protection
        self.discarded: set[str] = set()
        self.downloads: list[str] = []
        shared_folder = protection.plan.shared_folder
        self._leads = run_folder == shared_folder
        self._leftovers = Leftovers(run_folder)
        self._broker = Broker(shared_folder) if protection.plan.is_brokered else None
        self._plans: list[Plan] = []

    def prepare(self, folder: Path, still_running: Collection[str]) -> list[str]:
        """Gets the files ready for a new trial process, and returns the words that go before its command."""
        plan = replace(self.protection.plan, folder=os.path.realpath(folder))
        if self._broker:
            self._broker.catch_up()
            self._broker.expect(plan)
        if not self._leads:
            plan.joins = os.path.join(plan.shared_folder, folder.name)
        else:
            self._keep_the_first_runs_caches()
            self._leftovers.prepare_for(plan, still_running)
        self._plans.append(plan)
        plan.save()
        return enter.command_prefix(plan)

    def variables_for(self, folder: Path) -> dict[str, str]:
        """Moves the process's temporary files to its own folder, if the fence would refuse them."""
        plan = self.protection.plan
        usual = os.path.realpath(tempfile.gettempdir())
        if plan.fence == "none" or plan.is_brokered or plan.isolates(usual) or usual in plan.open_folders:
            return {}
        (folder / "tmp").mkdir()
        return {"TMPDIR": str(folder / "tmp")}

    def _keep_the_first_runs_caches(self) -> None:
        if self._leads and len(self._plans) == 1:
            self._leftovers.keep_caches_of(self._plans[0])

    def forget_caches(self) -> bool:
        """Returns True if there were any."""
        return self._leftovers.forget_caches()

    def about_refusals(self, error: str) -> str | None:
        return statements.about_refusals(self.protection, self._leftovers.journal.entries(), error)

    def close(self) -> None:
        """Is called once every trial process has ended."""
        with contextlib.closing(self._leftovers):
            if self._broker:
                self._broker.close()
            self._keep_the_first_runs_caches()
            self.downloads = self._leftovers.keep_downloads()
            self._leftovers.keep_compiled_libraries(self._plans)
            self.discarded = self._leftovers.written_by(self._plans).difference(self.downloads)
