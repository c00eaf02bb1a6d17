"""Compares the open files that workers really cost on this machine with what the search predicts.

The prediction for macOS was read from its kernel's source. If it is too low, an answer could die of "Too many
open files" late in a run.
"""

import sys

from loadertune.checks.judging import descriptors
from loadertune.machine.rules import rules_for
from loadertune.remedies.costs import Sharing
from loadertune.results import BatchShape, Settings, Workload
from loadertune.selfcheck.folder import Folder
from loadertune.selfcheck.outcomes import Check, Outcome, passed_if, skipped

_WORKERS = 4
_BATCHES = 16


def limit_checks(folder: Folder) -> list[Check]:
    """Returns the checks that compare the real use of limited resources with loadertune's prediction."""
    return [Check("Workers' open files are predicted", lambda: _open_files(folder))]


def _open_files(folder: Folder) -> Outcome:
    """Counts the file descriptors that real workers cost, and checks that the prediction covers them."""
    if sys.platform == "win32":
        return skipped("Windows has no such limit")
    counting = folder.python("-m", "cases.count_descriptors", str(_WORKERS), str(_BATCHES))
    live, lost = counting.stdout.split()
    return judge_open_files(int(live), int(lost), sys.platform)


def judge_open_files(live: int, lost: int, platform: str) -> Outcome:
    """Passes if real workers cost no more file descriptors than loadertune predicts for this platform.

    The workers added `live` descriptors during an epoch, and `lost` of them stayed open after it. With too
    low a prediction, a tuning could recommend settings that run out of open files.
    """
    default_start_method = rules_for(None, None).default
    settings = Settings(_WORKERS, default_start_method)
    one_epoch = Workload("cases", epochs=1, batches=_BATCHES, batch=BatchShape(8, 8, tensors=1))
    queued_batches = _WORKERS * settings.prefetch_factor
    predicted_live = descriptors.most_open(settings, one_epoch, Sharing(), queued_batches, platform)
    predicted_lost = descriptors.sockets_left_open(settings, one_epoch, platform)
    seen = (
        f"{settings} take {live} (at most {predicted_live} predicted),"
        f" and leave {lost} open (at most {predicted_lost} predicted)"
    )
    return passed_if(live <= predicted_live and lost <= predicted_lost, seen)
