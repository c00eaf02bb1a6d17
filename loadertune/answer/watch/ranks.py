"""Makes one report where torchrun has started a `watch` for each rank.

torchrun gives the ranks of a node a folder for their error files, which is new for each attempt. Each `watch`
leaves its figures there as its script ends. The one that finds the figures of all ranks reports, so none of
them ever waits for another.
"""

import json
import logging
import os
import shutil
from pathlib import Path

from loadertune.answer.watch.summary import Run
from loadertune.results.codec import decode, encode

logger = logging.getLogger(__name__)


def gather(own: Run) -> Run | None:
    """Combines the measurements of a node's ranks, where torchrun has started one `watch` for each.

    The last rank to finish gets the combined run, and reports it. The others get None. Without torchrun, or
    if the ranks cannot share a folder, the result is `own`.
    """
    error_file = os.environ.get("TORCHELASTIC_ERROR_FILE")
    local_rank = os.environ.get("LOCAL_RANK", "")
    local_world_size = os.environ.get("LOCAL_WORLD_SIZE", "")
    if not error_file or not local_rank.isdecimal() or not local_world_size.isdecimal():
        return own
    attempt_folder = Path(error_file).parent.parent  # The file is ATTEMPT/LOCAL_RANK/error.json.
    try:
        return _gather_in(attempt_folder / "loadertune-watch", own, int(local_rank), int(local_world_size))
    except OSError as error:
        logger.debug("This rank reports alone, since the ranks cannot share their figures: %s", error)
        return own


def _gather_in(folder: Path, own: Run, local_rank: int, local_world_size: int) -> Run | None:
    """Saves this rank's measurements in the shared folder, and returns those of all ranks combined.

    Returns None if some rank has not saved its own yet, or if another rank has claimed the folder first.
    """
    folder.mkdir(exist_ok=True)
    draft = folder / f"{local_rank}.draft"
    draft.write_text(json.dumps(encode(own)))
    draft.replace(draft.with_suffix(".json"))

    # Two ranks may both find the folder complete. Only one of them can rename it.
    claimed = folder.with_name(f"{folder.name}-{local_rank}")
    try:
        finished = [name for name in os.listdir(folder) if name.endswith(".json")]
        if len(finished) < local_world_size:
            logger.debug("Another rank is still running, and will report.")
            return None
        folder.rename(claimed)
    except FileNotFoundError:
        return None

    whole = Run(0.0, [])
    for name in finished:
        text = (claimed / name).read_text()
        run = decode(Run, json.loads(text))
        whole.seconds = max(whole.seconds, run.seconds)
        whole.records += run.records
    shutil.rmtree(claimed, ignore_errors=True)
    return whole
