"""Protects the user's files for one launcher, from before its first trial process until after its last."""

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


class FileProtector:
    """Sets up the protection of each trial process, and afterwards undoes what the script wrote."""

    def __init__(self, protection: Protection, run_folder: str) -> None:
        """`run_folder` is this rank's own folder for the run.

        The ranks on a node share one view of the files. It is managed by the leading rank, whose run folder
        is the shared one.
        """
        self.protection = protection
        self.discarded: set[str] = set()
        self.downloads: list[str] = []
        shared_folder = protection.plan.shared_folder
        self._is_the_leading_rank = run_folder == shared_folder
        self._leftovers = Leftovers(run_folder)
        self._broker = Broker(shared_folder) if protection.plan.is_brokered else None
        self._plans: list[Plan] = []

    def prepare(self, folder: Path, still_running: Collection[str]) -> list[str]:
        """Reset the files for a new run of the script, and return the command prefix that sandboxes it.

        `folder` belongs to the trial process that will run it. `still_running` names the trial processes
        whose files must stay for now.
        """
        plan = replace(self.protection.plan, folder=os.path.realpath(folder))
        if self._broker:
            self._broker.catch_up()
            self._broker.expect(plan)
        if not self._is_the_leading_rank:
            plan.joins = os.path.join(plan.shared_folder, folder.name)
        else:
            self._keep_the_first_runs_caches()
            self._leftovers.prepare_for(plan, still_running)
        self._plans.append(plan)
        plan.save()
        return enter.command_prefix(plan)

    def variables_for(self, folder: Path) -> dict[str, str]:
        """Return the environment variables that a trial process needs in order to write temporary files.

        If its sandbox would refuse writes to the usual temporary folder, TMPDIR points into `folder`, which
        is the process's own.
        """
        plan = self.protection.plan
        usual = os.path.realpath(tempfile.gettempdir())
        if plan.fence == "none" or plan.is_brokered or plan.isolates(usual) or usual in plan.open_folders:
            return {}
        own_temporary_folder = folder / "tmp"
        own_temporary_folder.mkdir()
        return {"TMPDIR": str(own_temporary_folder)}

    def _keep_the_first_runs_caches(self) -> None:
        """Set aside the cache files that the script's first run made, so that later runs can reuse them.

        This does nothing once a second run has started, or on a rank that does not manage this node's files.
        """
        if self._is_the_leading_rank and len(self._plans) == 1:
            self._leftovers.keep_caches_of(self._plans[0])

    def forget_caches(self) -> bool:
        """Stop giving later runs of the script its first run's cache files. Return True if it had any."""
        return self._leftovers.forget_caches()

    def about_refusals(self, error: str) -> str | None:
        """Return advice to add to a script's error if a write that we refused may have caused it."""
        entries = self._leftovers.journal.entries()
        return statements.about_refusals(self.protection, entries, error)

    def close(self) -> None:
        """Keep the script's downloads and undo its other writes, once every trial process has ended.

        Afterwards, `downloads` and `discarded` list the files of each kind.
        """
        with contextlib.closing(self._leftovers):
            if self._broker:
                self._broker.close()
            self._keep_the_first_runs_caches()
            self.downloads = self._leftovers.keep_downloads()
            self._leftovers.keep_compiled_libraries(self._plans)
            written = self._leftovers.written_by(self._plans)
            self.discarded = written.difference(self.downloads)
