"""Chooses the device that a trial process copies batches to, and takes it.

A TARGET has no training code, so we do what that would: each rank makes a device its current one. A script
has chosen already. Trials use the device that this rank's model is on, and leave the current device as it is,
since the script's own steps may still run in this process.
"""

import os

from loadertune.errors import DeviceBusy
from loadertune.findings.machine import device_busy
from loadertune.findings.notes import ONE_PROCESS, PINS_ELSEWHERE
from loadertune.protocol.messages import Build
from loadertune.results import Finding
from loadertune.target import Script
from loadertune.trial.timing.accelerator import Accelerator, accelerator_among, device_count, find_accelerator


class DeviceChoice:
    """Chooses a trial process's accelerator, and collects the findings about that choice."""

    def __init__(self, request: Build) -> None:
        self.findings: list[Finding] = []
        self._options = request.options
        # This says whether to use an accelerator at all. It is "unused", "if free" or "needed".
        self._device_policy = request.device

    def make_current_for_a_target(self) -> None:
        """Sets the current GPU before the dataset is built, for several ranks or a numbered `--device`.

        A dataset that says only "cuda" then gets the right device. In other cases, the dataset is built
        before a device is touched, since its module may set CUDA_VISIBLE_DEVICES. A whole script sets its own
        device.
        """
        names_a_number = ":" in (self._options.device or "")
        if self._device_policy == "unused" or not (names_a_number or self._options.ranks > 1):
            return
        accelerator = find_accelerator(self._options.device, self._local_rank())
        try:
            if accelerator:
                accelerator.make_current()
        except DeviceBusy as error:
            self._go_without(error)

    def take(self, pins_already: bool) -> Accelerator | None:
        """Chooses the GPU to copy batches to, creates its context and returns it. None means the CPU.

        A tuned script's batches go where its model is, unless `--device` names another. `pins_already` is the
        `pin_memory` of the user's own loader.
        """
        if self._device_policy == "unused":
            return None
        scripts_devices = self._scripts_devices()
        scripts_own = accelerator_among(scripts_devices)
        name = self._options.device
        if scripts_own and name in (None, scripts_own.device.type):
            accelerator: Accelerator | None = scripts_own
        elif scripts_devices and name is None:
            accelerator = None  # The model is on the CPU, or on a device that we cannot copy to.
        else:
            accelerator = find_accelerator(name, self._local_rank())
        if accelerator is None:
            return None

        self._note_several_devices(accelerator)
        try:
            if scripts_own is None:
                accelerator.make_current()
            accelerator.claim()
        except DeviceBusy as error:
            self._go_without(error)
            return None
        if scripts_own and not pins_already and not scripts_own.is_current():
            accelerator.would_pin_elsewhere = True
            self.findings.append(_pins_elsewhere(scripts_own))
        return accelerator

    def _go_without(self, error: DeviceBusy) -> None:
        """Gives up a GPU that is full or taken, so that batches stay on the CPU, and tells the user so.

        If earlier trials have used the GPU, it raises the error instead, since the timings would not compare.
        """
        if self._device_policy == "needed":
            raise error
        self._device_policy = "unused"
        self.findings.append(device_busy(str(error)))

    def _local_rank(self) -> int | None:
        """Returns this rank's number on its node, or None if there is only one rank."""
        if self._options.ranks == 1:
            return None
        return int(os.environ["LOCAL_RANK"])

    def _scripts_devices(self) -> tuple[str, ...]:
        """Returns the devices that held this rank's model when the user's script first ran, if it did."""
        script = self._options.target
        if not isinstance(script, Script) or script.found is None:
            return ()
        if script.found.by_rank:
            return script.found.by_rank[int(os.environ["RANK"])].devices
        return script.found.devices

    def _note_several_devices(self, accelerator: Accelerator) -> None:
        """Adds a note that suggests `--ranks`, if the machine has several GPUs and only one is tuned for.

        A script needs no note, since it shows how many ranks it has. A device with a number needs none
        either.
        """
        if isinstance(self._options.target, Script) or accelerator.device.index is not None:
            return
        count = device_count(accelerator.device.type)
        if count > 1:
            message = f"For one process. With DDP, give --ranks {count}: this machine has {count} GPUs."
            self.findings.append(ONE_PROCESS.finding(message))


def _pins_elsewhere(accelerator: Accelerator) -> Finding:
    """Returns the finding that `pin_memory` was not tried, because the model's GPU is not the current one."""
    device = accelerator.device
    return PINS_ELSEWHERE.finding(
        f"pin_memory was not searched: the model is on {device}, but pinning would take memory on another"
        f" GPU, the current one. Call torch.{device.type}.set_device({device.index}) first, and tune again."
    )
