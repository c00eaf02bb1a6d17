"""The classes that a `Result` is made of, and that result files hold.

Every saved file must open in later releases: see docs/architecture.md. Programs may rely on these classes,
except where a docstring calls one a diagnostic. A diagnostic records how loadertune measured or decided
something, for people and for loadertune itself, and changes with the method.
"""

from loadertune.results.calibration import Calibration, Fetch, Start
from loadertune.results.finding import Ban, Finding, FindingKind, Section
from loadertune.results.machine import Like, Machine, Node, is_busy
from loadertune.results.result import SCHEMA, Choice, Estimate, Gain, Result, Shortcut, WholeRun
from loadertune.results.settings import CONTEXTS, DEFAULT_PREFETCH, KEYWORDS, PICKLING, Context, Settings
from loadertune.results.trial import Epoch, Failure, RankTiming, Trial, Usage
from loadertune.results.workload import (
    BatchShape,
    CallSite,
    Definition,
    MemoryInUse,
    SampleCode,
    Traits,
    Workload,
)
