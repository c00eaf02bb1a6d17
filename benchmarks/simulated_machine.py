"""Runs loadertune's real stages and its real decision on a simulated machine.

`SimulatedMachine` takes the place of the launcher, the clock and the platform. Its trial processes answer the
supervisor's requests from the event-by-event simulation in simulation.py, so a tuning needs no process and
takes no time.
"""

import random
from dataclasses import replace

from simulation import SimulatedBench

from loadertune.machine.rules import Rules
from loadertune.options import Options
from loadertune.protocol import messages
from loadertune.protocol.found import FoundLoader, FoundLoaders, TrainingStep
from loadertune.protocol.reading import EpochRead, Reading, Sample, TimeSpent
from loadertune.report.progress import Progress
from loadertune.results import CallSite, Epoch, Failure, Machine, Node, Trial
from loadertune.script.job import ScriptJob
from loadertune.supervisor.environment import Environment
from loadertune.supervisor.job import Job
from loadertune.supervisor.setup import set_up
from loadertune.supervisor.stages import run_stages
from loadertune.target import Script, parse_target

PLENTY = 1 << 40
MACHINE = Machine("linux", "", "", "", 1, "", PLENTY, PLENTY, "", None, None, "pss", "fork")
SAMPLES_IN_A_CHECK = 12


class SimulatedLoader:
    """Simulates one of the user's loaders. A test makes a faulty one by overriding a method or attribute."""

    def __init__(self, load, cores, seed=0, noise=0.03, epochs=3, **facts):
        self.bench = SimulatedBench(load, cores, seed, noise, epochs)
        self.workload = self.bench.workload.but(**facts)
        self.findings = ()  # These are known as soon as the dataset is built.
        self.traits = None
        self.build_seconds = 0.0
        self.code_digest = "first"
        self.remedy_effects = {}  # For each remedy, this has the fields of the load that it changes.
        self._benches = {}
        self._draw = random.Random(seed)

    def changes_the_data(self, settings):
        """Returns True if the samples are wrong under these settings."""
        return False

    def real_batch_seconds(self, settings):
        """Returns the time of a batch in the script's own loop, or a sentence on why the script ended."""
        return self.true_seconds(settings) / (self.workload.epochs * self.workload.batches)

    def true_seconds(self, settings):
        """Returns the length of the whole run, without noise and with the effects of its remedies."""
        load = self._load_with(settings)
        if load == self.bench.load:
            return self.bench.true_seconds(settings)
        if load not in self._benches:
            self._benches[load] = SimulatedBench(load, self.bench.cores, epochs=self.bench.epochs)
        return self._benches[load].true_seconds(settings)

    def _load_with(self, settings):
        """Returns the simulated costs of loading, as changed by these settings' remedies."""
        load = self.bench.load
        for name in settings.remedies:
            load = replace(load, **self.remedy_effects.get(name, {}))
        return load

    def real_step_seconds(self):
        """Returns the time that the script's own code takes for each batch, without a device's part."""
        return self.workload.step_seconds - self.workload.step_overlap_seconds

    def measure(self, request):
        """Simulates a trial, with the effects of its remedies applied for its duration."""
        plain = self.bench.load
        self.bench.load = self._load_with(request.settings)
        trial = self.bench.measure(request)
        self.bench.load = plain
        return trial

    def calibrate(self, request):
        """Simulates a calibration on small batches."""
        return self.bench.calibrate(request)

    def read(self, request):
        """Simulates a reading for the data checks, with one short pass for each epoch that was asked for."""
        settings = request.settings
        start = self.bench.read_samples(settings, len(request.epochs), SAMPLES_IN_A_CHECK)
        passes = []
        for epoch in request.epochs:
            passes.append(EpochRead(epoch, self._hashed_samples(settings), complete=False, seconds=0.1))
        if not request.times_start:
            start = None
        return Reading(settings, passes, start=start)

    def _hashed_samples(self, settings):
        """Returns the samples of one pass, in which every worker reads each index twice, as in a real check.

        A sample's hash is its index, plus an offset if these settings change the data.
        """
        offset = 0
        if self.changes_the_data(settings):
            offset = 1000
        indices = [*range(SAMPLES_IN_A_CHECK), *range(SAMPLES_IN_A_CHECK)]
        samples = []
        for worker in range(max(1, settings.num_workers)):
            for index in indices:
                samples.append(Sample(worker, {"sample": index + offset}, key=(index, 0), reseeded=True))
        return samples

    def feed(self, request):
        """Simulates one turn of a race on the script's own steps, and returns its trial or the script's
        error.
        """
        batch_seconds = self.real_batch_seconds(request.settings)
        if isinstance(batch_seconds, str):
            return messages.UserError(batch_seconds)
        batch_seconds *= self._draw.lognormvariate(0, self.bench.noise)
        marks = [(count, count * batch_seconds) for count in (request.settling, request.batches) if count]
        seconds = request.batches * batch_seconds
        self.bench.now += seconds
        epoch = Epoch(0.0, batch_seconds, tuple(marks), request.batches, seconds, 0.0, False)
        step = min(batch_seconds, self.real_step_seconds())
        return Trial(
            request.settings, "race", (epoch,), kept_workers=True, real_steps=True, real_step_seconds=step
        )


class SimulatedProcess:
    """Stands in for a trial process. It answers requests from the simulation, and advances the clock."""

    def __init__(self, machine):
        self.alive = True
        self._machine = machine
        self._imported_at = machine.now + machine.loaders[0].workload.import_seconds
        self._loader = machine.loaders[0]

    def ask(self, request, deadline, waits=None):
        """Answers a request and advances the simulated clock. It fails if the clock passes the deadline."""
        machine = self._machine
        machine.requests.append(request)
        machine.before_a_request(request)
        machine.now = max(machine.now, self._imported_at)
        if isinstance(request, messages.Build):
            answer = self._build(request.options)
        else:
            began = self._loader.bench.now
            answer = self._answer(request)
            machine.now += self._loader.bench.now - began
        if machine.now > deadline:
            machine.now = deadline
            self.stop()
            return Failure("out-of-time", "the budget ended")
        return answer

    def _build(self, options):
        """Simulates building the dataset that the options name, and returns the report of that build."""
        site = None
        if isinstance(options.target, Script):
            self._loader = self._machine.loaders[options.target.tuned]
            site = options.target.found.tuned[options.target.tuned].site
        loader = self._loader
        self._machine.now += loader.build_seconds
        workload = loader.workload.but(site=site, build_seconds=loader.build_seconds)
        can_pin = loader.bench.load.pin_gain is not None
        device = None
        if can_pin:
            device = "cuda:0"
        return messages.Built(workload, "2", device, can_pin, True, loader.findings, loader.code_digest)

    def _answer(self, request):
        """Passes the request to the simulated loader's method for its type."""
        if isinstance(request, messages.Measure):
            return self._loader.measure(request)
        if isinstance(request, messages.Calibrate):
            return self._loader.calibrate(request)
        if isinstance(request, messages.Read):
            return self._loader.read(request)
        if isinstance(request, messages.Feed):
            return self._loader.feed(request)
        if isinstance(request, messages.Inspect):
            return self._loader.traits
        assert isinstance(request, messages.Profile)
        return TimeSpent()

    def stop(self):
        self.alive = False


class SimulatedMachine:
    """Stands in for the launcher, the clock and the platform, and records every request in `requests`.

    `contexts` has the platform's start methods, with its default first.
    """

    def __init__(self, *loaders, contexts=("fork", "forkserver", "spawn"), memory=PLENTY, busy_cpus=0.0):
        self.loaders = loaders
        self.now = 0.0
        self.requests = []
        self._memory = memory
        rules = Rules(contexts[0], contexts)
        self.environment = Environment(
            launcher=self, clock=lambda: self.now, busy_cpus=lambda _: busy_cpus, rules_for=lambda *_: rules
        )

    def before_a_request(self, request):
        """Is called before each request, and does nothing. A test may replace it, as to simulate Ctrl-C."""

    def nodes(self, default_context, like):
        """Returns the one simulated node, with the first loader's number of cores."""
        machine = replace(
            MACHINE,
            cpus=self.loaders[0].bench.cores,
            memory_total=self._memory,
            memory_free=self._memory,
            default_context=default_context,
        )
        return (Node("simulated", (0,), machine),)

    def start(self, file_system_sharing):
        return SimulatedProcess(self)

    def tune(self, **options):
        """Does what `loadertune TARGET` does, and returns the result."""
        given = Options(parse_target("simulated:load"), **options)
        return Job.run(given, Progress(None), self.environment)

    def set_up(self, **options):
        """Builds the dataset of a TARGET, and returns its tuning before any stage has run."""
        given = Options(parse_target("simulated:load"), **options)
        return set_up(given, Progress(None), self.environment)

    def search(self, **options):
        """Runs the stages for a TARGET, and returns its tuning instead of the result."""
        tuning = self.set_up(**options)
        run_stages(tuning)
        return tuning

    def run(self, lines=None, real_steps=100_000, outside=None, **options):
        """Does what `loadertune run` does once it has found the loaders, and returns the result.

        `lines` has the number of the line that builds each loader. By default each has a line of its own.
        `outside` has the fields of `FoundLoaders` that say what the script does outside these loaders.
        """
        found = []
        for number, loader in enumerate(self.loaders, start=1):
            line = number
            if lines:
                line = lines[number - 1]
            site = CallSite(f"train.py:{line}", "DataLoader", ())
            step = TrainingStep(loader.workload.step_seconds)
            passes = loader.workload.epochs
            found.append(FoundLoader(number, site, (number, 1), step, passes, most_real_steps=real_steps))
        other_fields = outside or {}
        script = Script("train.py", found=FoundLoaders(tuple(found), **other_fields))
        return ScriptJob.run(Options(script, **options), Progress(None), self.environment)
