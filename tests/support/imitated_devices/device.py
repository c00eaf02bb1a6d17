"""What the two imitations share: a queue of work for each device, a log, and patches that can be undone.

Results are computed at once on the CPU. Only their time is queued, and the host sleeps for what is left of it
when it waits for the device.
"""

import os
import time

import torch

_ABSENT = object()


class Device:
    kind = ""

    def __init__(self, variables):
        self.variables = variables
        self.events = []
        self.contexts = set()
        self.late_copies = []
        self._done_at = {}
        self._patched = []

    def number(self, name, default=0.0):
        return float(self.variables.get(name, default))

    def log(self, event):
        self.events.append(event)
        if "DEVICE_LOG" in self.variables:
            with open(self.variables["DEVICE_LOG"], "a") as file:
                print(os.getpid(), event, file=file)

    def patch(self, owner, name, value):
        self._patched.append((owner, name, vars(owner).get(name, _ABSENT)))
        setattr(owner, name, value)

    def patch_existing(self, owner, **values):
        """Leaves out the names that this version of torch lacks."""
        for name, value in values.items():
            if hasattr(owner, name):
                self.patch(owner, name, value)

    def switch_off(self):
        for owner, name, original in reversed(self._patched):
            if original is _ABSENT:
                delattr(owner, name)
            else:
                setattr(owner, name, original)

    def patch_accelerator(self, **functions):
        """torch.accelerator exists from torch 2.6."""
        self.patch_existing(
            getattr(torch, "accelerator", None),
            current_accelerator=lambda check_available=False: torch.device(self.kind),
            **functions,
        )

    def make_context(self, place):
        if place not in self.contexts:
            time.sleep(self.number("DEVICE_CONTEXT_SECONDS"))
            self.contexts.add(place)
            self.log(f"context {place}")

    def has_room_for(self, size):
        return size <= self.number("DEVICE_ROOM", "inf")

    def queue(self, place, seconds):
        begins_at = max(time.perf_counter(), self._done_at.get(place, 0.0))
        self._done_at[place] = begins_at + seconds

    def finish_copies(self):
        while self.late_copies:
            self.late_copies.pop(0)()

    def wait(self, place):
        seconds_left = self._done_at.get(place, 0.0) - time.perf_counter()
        if seconds_left > 0:
            time.sleep(seconds_left)
        self.finish_copies()
