"""What `Result` exposes and files hold. Released fields never change: see docs/architecture.md."""

from loadertune.results.calibration import Calibration, Fetch, Start
from loadertune.results.finding import RANK_LOST, Ban, Finding, FindingKind, Section
from loadertune.results.machine import Like, Machine, Node, is_busy
from loadertune.results.result import SCHEMA, Choice, Estimate, Gain, Result, Shortcut
from loadertune.results.settings import CONTEXTS, DEFAULT_PREFETCH, KEYWORDS, PICKLING, Context, Settings
from loadertune.results.trial import Epoch, Failure, RankTiming, Trial, Usage
from loadertune.results.workload import BatchShape, CallSite, MemoryInUse, Traits, Workload
