"""Holds what the imitations of CUDA and MPS share: queues of work, a log, and patches that can be undone.

Results are computed at once on the CPU. Only their time is queued, and the host sleeps for what is left of it
when it waits for the device.
"""

import os
import time

import torch

_ABSENT = object()


class Device:
    """The base of an imitated kind of GPU. A `place` is one torch.device of that kind, such as cuda:1."""

    kind = ""

    def __init__(self, variables):
        self.variables = variables
        self.events = []
        self.contexts = set()
        self.late_copies = []  # Each of these functions carries out one pending non-blocking copy.
        self._done_at = {}  # This maps each place to the time at which its queued work ends.
        self._patched = []

    def number(self, name, default=0.0):
        """Returns the value of a variable that shapes the device, such as DEVICE_ROOM, as a float."""
        return float(self.variables.get(name, default))

    def log(self, event):
        """Records an event in `events`, and also in the DEVICE_LOG file if there is one."""
        self.events.append(event)
        if "DEVICE_LOG" in self.variables:
            with open(self.variables["DEVICE_LOG"], "a") as file:
                print(os.getpid(), event, file=file)

    def patch(self, owner, name, value):
        """Sets an attribute, and remembers its original value so that `switch_off` can restore it."""
        self._patched.append((owner, name, vars(owner).get(name, _ABSENT)))
        setattr(owner, name, value)

    def patch_existing(self, owner, **values):
        """Patches these attributes of `owner`, except those that this version of torch lacks."""
        for name, value in values.items():
            if hasattr(owner, name):
                self.patch(owner, name, value)

    def switch_off(self):
        """Undoes every patch, the latest first."""
        for owner, name, original in reversed(self._patched):
            if original is _ABSENT:
                delattr(owner, name)
            else:
                setattr(owner, name, original)

    def patch_accelerator(self, **functions):
        """Makes `torch.accelerator` report this kind of device. It does nothing before torch 2.6."""
        self.patch_existing(
            getattr(torch, "accelerator", None),
            current_accelerator=lambda check_available=False: torch.device(self.kind),
            **functions,
        )

    def make_context(self, place):
        """Spends the time to make a context on the device, and logs it, unless the device has one."""
        if place not in self.contexts:
            time.sleep(self.number("DEVICE_CONTEXT_SECONDS"))
            self.contexts.add(place)
            self.log(f"context {place}")

    def has_room_for(self, size):
        return size <= self.number("DEVICE_ROOM", "inf")

    def queue(self, place, seconds):
        """Adds this many seconds of work to the device's queue, without waiting for it."""
        begins_at = max(time.perf_counter(), self._done_at.get(place, 0.0))
        self._done_at[place] = begins_at + seconds

    def finish_copies(self):
        """Carries out the non-blocking copies that have not yet read their source, in order."""
        while self.late_copies:
            copy = self.late_copies.pop(0)
            copy()

    def wait(self, place):
        """Sleeps until the device's queued work is done, and carries out any pending copies."""
        seconds_left = self._done_at.get(place, 0.0) - time.perf_counter()
        if seconds_left > 0:
            time.sleep(seconds_left)
        self.finish_copies()
