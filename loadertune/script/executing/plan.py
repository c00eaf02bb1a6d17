"""What the training processes are told. It travels in the environment, which all of them inherit."""

import base64
import json
import zlib
from dataclasses import dataclass

from loadertune.results import CallSite
from loadertune.results.codec import encode

VARIABLE = "LOADERTUNE_EXEC"  # startup/sitecustomize.py reads it


@dataclass(frozen=True)
class TunedLoader:
    site: CallSite
    framework: str | None
    samples: int | None
    batch_size: int | None
    shuffled: bool
    ranks: int
    keywords: dict[str, int | bool | str | None]  # empty if it stays as it is
    init_worker: str | None  # names in the module
    wrap_dataset: str | None
    wait_seconds: float | None  # for a batch, as projected
    old_wait_seconds: float | None  # with the script's own settings


@dataclass(frozen=True)
class Plan:
    prefix: str  # sys.prefix; another Python may lack our packages
    module: str  # its source
    loaders: tuple[TunedLoader, ...]  # the training loader first

    def packed(self) -> str:
        return base64.b64encode(zlib.compress(json.dumps(encode(self)).encode())).decode()
