import functools
import warnings

import torch


@functools.cache
def warn_of_fallback(reason: str) -> None:
    """Warns once, and in one worker only, that a speed-up is off."""
    worker = torch.utils.data.get_worker_info()
    if worker is None or worker.id == 0:
        advice = "Remove that speed-up's code, or tune again."
        message = f"{reason}, so data is loaded the usual way. {advice}"
        warnings.warn(message, stacklevel=2)
