"""Keeps a script's ranks from waiting for each other for ever in its first run.

We time all ranks in step, so each waits for the others as it asks for a training batch. But some scripts load
on one rank only, and send the batches to the rest, as accelerate does with a stream. The other ranks then
wait for that one, while it waits for them. Such a script is refused: at once if we know its loader, and
otherwise as soon as a rank that has never joined us stands still while another waits.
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
# The ranks keep these counts together.
_WAITING = "waiting"
_JOINED = "joined"
_READING = "reading"
_WITH_AN_ANSWER = "with an answer"
_ADVICE = "Tune it as a single process, without torchrun, or let every rank load its own batches"
ONLY_SOME_RANKS_LOAD = f"is unsupported with several ranks: only some of them read its DataLoader. {_ADVICE}."


def refuse_a_dispatcher(used: SeenLoader, stack: Stack, runner: ScriptRunner) -> None:
    """`stack` is from a moment at which the loader was asked for a batch."""
    for frame, _ in stack:
        wrapper = frame.f_locals.get("self")
        framework = frameworks.owner_of(wrapper)
        if framework and framework.loads_on_one_rank(wrapper):
            runner.refuse(
                f"is unsupported with several ranks: {framework.name} reads its loader {used} on rank 0"
                f" alone, and sends the batches to the others. {_ADVICE}, with dispatch_batches=False."
            )


def is_agreed(what: str, wants_to: bool, batches: int) -> bool:
    """Returns True once a pass has reached the batch at which every rank ends it. No rank waits for that."""
    if not peers.are_present():
        return wants_to
    proposal = batches + _BATCHES_OF_NOTICE if wants_to else None
    agreed = peers.first_proposal(what, proposal)
    return agreed is not None and batches >= agreed


class RankWatch(Listener):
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
        """Waits for every rank, and returns True if any of them gave True."""
        if not self._has_joined:
            self._has_joined = True
            peers.count(_JOINED, add=1)
            peers.count(_WAITING, add=1)
        (is_set,) = self._peers.any(flag)
        return is_set

    def note_an_answer(self) -> None:
        """From now on, this rank has something to say about its loader whenever it is stopped."""
        if not self._has_an_answer:
            self._has_an_answer = True
            peers.count(_WITH_AN_ANSWER, add=1)

    def objection_to_an_answer(self) -> UserError | None:
        """Waits until every rank has an answer too, since stopping this one stops them all."""
        if not peers.are_present():
            return None
        if self.has_found_a_deadlock:
            return UserError(f"{self._runner.script.name} {ONLY_SOME_RANKS_LOAD}")
        self.note_an_answer()
        peers.count(_WAITING, add=1)
        while peers.count(_WITH_AN_ANSWER) < peers.size():
            if peers.has_another_ended() and peers.count(_WITH_AN_ANSWER) < peers.size():
                return UserError(f"{self._runner.script.name} was stopped, because another rank was.")
            time.sleep(_POLL_SECONDS)
        return None

    def has_another_read(self) -> bool:
        """Gives the other ranks a moment to get there, since this one has nothing to wait for."""
        deadline = time.monotonic() + _SECONDS_IN_A_COLLECTIVE
        while peers.are_present() and not peers.count(_READING) and time.monotonic() < deadline:
            time.sleep(_POLL_SECONDS)
        return peers.count(_READING) > 0

    def batch_wanted(self, used: SeenLoader, iterator: object) -> None:
        self._is_loading = True
        if not used.fetches:
            peers.count(_READING, add=1)

    def fetch_ended(self, used: SeenLoader) -> None:
        self._is_loading = False

    def tick(self) -> None:
        if self._has_joined or not peers.are_present():
            return
        frame = sys._current_frames().get(threading.main_thread().ident or 0)
        place = frame and (frame.f_code, frame.f_lasti)
        if frame is None or place != self._place or self._is_loading or not peers.count(_WAITING):
            self._place = place
            self._still_since = time.monotonic()
            return
        modules = [str(caller.f_globals.get("__name__")) for caller in source.frames(frame)]
        is_in_a_collective = any(
            module.startswith("torch.distributed.distributed_c10d") for module in modules
        )
        patience = _SECONDS_IN_A_COLLECTIVE if is_in_a_collective else _SECONDS_ELSEWHERE
        if time.monotonic() - self._still_since > patience:
            self.has_found_a_deadlock = peers.count(_JOINED) > 0
            self._runner.refuse(ONLY_SOME_RANKS_LOAD)
