"""Keeps a script's ranks from waiting for each other for ever in its first run.

We time all ranks in step, so each waits for the others as it asks for a training batch. But some scripts load
on one rank only, and send the batches to the rest, as accelerate does with a stream. The other ranks then
wait for that one, while it waits for them. Such a script is stopped with an error. That happens at once if we
recognize its loader, and otherwise when a rank that has never joined our timing stands still while another
waits.
"""

import sys
import threading
import time

from loadertune import frameworks
from loadertune.protocol.messages import UserError
from loadertune.script.inside import source
from loadertune.script.inside.listener import Listener
from loadertune.script.inside.loaders import SeenLoader
from loadertune.script.inside.loops import Stack
from loadertune.script.inside.runner import ScriptRunner
from loadertune.trial import peers

_SECONDS_IN_A_COLLECTIVE = 5.0
_SECONDS_ELSEWHERE = 30.0  # With NCCL, a rank waits wherever it next needs a result from its GPU.
_BATCHES_OF_NOTICE = 3  # Ranks that exchange results in each step are never this many batches apart.
_POLL_SECONDS = 0.05
# These name counters that all ranks share.
_WAITING = "waiting"  # This is above 0 once any rank has waited for the others.
_JOINED = "joined"  # This counts the ranks that have taken part in timing a step.
_READING = "reading"  # This is above 0 once any rank has asked a loader for a batch.
_WITH_AN_ANSWER = "with an answer"  # This counts the ranks that can describe their loader.
_ADVICE = "Tune it as a single process, without torchrun, or let every rank load its own batches"
ONLY_SOME_RANKS_LOAD = f"is unsupported with several ranks: only some of them read its DataLoader. {_ADVICE}."


def refuse_a_dispatcher(seen_loader: SeenLoader, stack: Stack, runner: ScriptRunner) -> None:
    """Stop the script if a framework reads this loader on rank 0 alone, and sends the batches to the others.

    We make every rank wait for the others at each batch, which would then deadlock. `stack` is from a moment
    at which the loader was asked for a batch.
    """
    for frame, _ in stack:
        wrapper = frame.f_locals.get("self")
        framework = frameworks.owner_of(wrapper)
        if framework and framework.loads_on_one_rank(wrapper):
            runner.refuse(
                f"is unsupported with several ranks: {framework.name} reads its loader {seen_loader} on"
                f" rank 0 alone, and sends the batches to the others. {_ADVICE}, with dispatch_batches=False."
            )


def have_ranks_agreed_to_cut(pass_name: str, wants_to_cut: bool, batches: int) -> bool:
    """Return True if all ranks are to end their loop over a loader early, at this batch.

    `pass_name` identifies that loop on every rank, and `batches` is how many it has had here. The first rank
    for which `wants_to_cut` is True proposes a batch a little further on, so that no rank has to wait.
    """
    if not peers.has_other_ranks():
        return wants_to_cut
    proposal = None
    if wants_to_cut:
        proposal = batches + _BATCHES_OF_NOTICE
    agreed = peers.first_proposal(pass_name, proposal)
    return agreed is not None and batches >= agreed


class RankWatch(Listener):
    """Keeps this rank in step with the others, and stops the script if the ranks are deadlocked."""

    def __init__(self, runner: ScriptRunner) -> None:
        self.has_found_a_deadlock = False
        self._has_an_answer = False
        self._runner = runner
        self._peers = peers.Peers()
        self._has_joined = False
        self._is_loading = False
        self._place: object = None
        self._still_since = time.monotonic()

    def any(self, flag: bool) -> bool:
        """Wait until every rank has called this, and return True if any of them passed True."""
        if not self._has_joined:
            self._has_joined = True
            peers.count(_JOINED, add=1)
            peers.count(_WAITING, add=1)
        (is_set,) = self._peers.any(flag)
        return is_set

    def note_ready_to_answer(self) -> None:
        """Tell the other ranks that this one has found its loader, so stopping it now would lose nothing."""
        if not self._has_an_answer:
            self._has_an_answer = True
            peers.count(_WITH_AN_ANSWER, add=1)

    def wait_until_all_can_answer(self) -> UserError | None:
        """Wait until every rank has found the loader to tune, since stopping this rank stops them all.

        Return an error if the ranks are deadlocked or another was stopped first, and otherwise None.
        """
        if not peers.has_other_ranks():
            return None
        if self.has_found_a_deadlock:
            return UserError(f"{self._runner.script.name} {ONLY_SOME_RANKS_LOAD}")
        self.note_ready_to_answer()
        peers.count(_WAITING, add=1)
        while peers.count(_WITH_AN_ANSWER) < peers.size():
            if peers.has_another_ended() and peers.count(_WITH_AN_ANSWER) < peers.size():
                return UserError(f"{self._runner.script.name} was stopped, because another rank was.")
            time.sleep(_POLL_SECONDS)
        return None

    def has_another_read(self) -> bool:
        """Return True if any rank has asked a loader for a batch, waiting a few seconds for one to do so."""
        deadline = time.monotonic() + _SECONDS_IN_A_COLLECTIVE
        while peers.has_other_ranks() and not peers.count(_READING) and time.monotonic() < deadline:
            time.sleep(_POLL_SECONDS)
        return peers.count(_READING) > 0

    def batch_wanted(self, seen_loader: SeenLoader, iterator: object) -> None:
        """Note that this rank is waiting for a batch. At a loader's first batch, tell the other ranks."""
        self._is_loading = True
        if not seen_loader.fetches:
            peers.count(_READING, add=1)

    def fetch_ended(self, seen_loader: SeenLoader) -> None:
        self._is_loading = False

    def tick(self) -> None:
        """Stop the script if this rank is stuck, has never timed a step, and another rank waits for it.

        It counts as stuck if its main thread stays at the same instruction for long, outside any loader. That
        happens when only some ranks read the DataLoader, and send the batches to the rest.
        """
        if self._has_joined or not peers.has_other_ranks():
            return
        frame = sys._current_frames().get(threading.main_thread().ident or 0)
        place = None
        if frame is not None:
            place = (frame.f_code, frame.f_lasti)
        if frame is None or place != self._place or self._is_loading or not peers.count(_WAITING):
            self._place = place
            self._still_since = time.monotonic()
            return

        patience = _SECONDS_ELSEWHERE
        for caller in source.frames(frame):
            module = str(caller.f_globals.get("__name__"))
            if module.startswith("torch.distributed.distributed_c10d"):
                patience = _SECONDS_IN_A_COLLECTIVE
        if time.monotonic() - self._still_since > patience:
            self.has_found_a_deadlock = peers.count(_JOINED) > 0
            self._runner.refuse(ONLY_SOME_RANKS_LOAD)
