"""What the training processes are told. It travels in the environment, which all of them inherit."""

import base64
import json
import zlib
from dataclasses import dataclass, field

from loadertune.answer.keywords import Value
from loadertune.results import CallSite
from loadertune.results.codec import encode

VARIABLE = "LOADERTUNE_EXEC"  # startup/sitecustomize.py reads this.


@dataclass(frozen=True)
class TunedLoader:
    site: CallSite
    framework: str | None
    samples: int | None
    batch_size: int | None
    shuffled: bool
    ranks: int
    wait_seconds: float | None  # The projected wait for a batch.
    old_wait_seconds: float | None = None  # The same with the script's own settings, if they are replaced.
    overlap_seconds: float = 0.0  # A device is busy with the last step for this much of each fetch.
    keywords: dict[str, Value] = field(default_factory=dict)  # This is empty if the loader stays as it is.
    init_worker: str | None = None  # These two are the names of functions in the plan's module.
    wrap_dataset: str | None = None
    must_not_restart: bool = False  # True if a finding rules out the answer without its persistence.
    fears_a_read: bool = (
        False  # True if the answer forks, which goes wrong once the script has read a sample.
    )


@dataclass(frozen=True)
class Plan:
    prefix: str  # Our sys.prefix. Another Python is left alone, since it may lack our packages.
    module: str  # The source of the answer's code.
    loaders: tuple[TunedLoader, ...]  # The training loader comes first.
    debug: bool

    def packed(self) -> str:
        text = json.dumps(encode(self))
        return base64.b64encode(zlib.compress(text.encode())).decode()
