"""The entry point of a trial process that runs a training script.

It starts the script in a process that has imported neither torch nor NumPy. The script's own `import torch`
then brings in following.py, before that statement ends.
"""

import contextlib
import os
import random
import sys
import time
import traceback
import warnings
from collections.abc import Iterator

import psutil

from loadertune.protocol.messages import BUILD_SEED, Build, FindLoaders
from loadertune.script.inside import launches, main_module, own_modules
from loadertune.script.inside.host import ScriptHost
from loadertune.script.inside.listener import Listener
from loadertune.script.inside.set_up_notes import SetUpNotes
from loadertune.script.inside.stops import Stop
from loadertune.script.inside.streams import Streams
from loadertune.target import Script
from loadertune.trial import child_processes, import_hooks
from loadertune.trial import main as trial_main


def main(
    pythons_path: list[str],
    pythons_modules: list[str],
    folder: str,
    file_system_sharing: bool,
    sends_its_log: bool,
    input_descriptor: int | None,
) -> None:
    """Receive a request from loadertune's main process, protect the user's files, and run the script.

    This never returns. The first two arguments are `sys.path` and the imported modules as Python left them,
    before any code of ours.
    """
    channel = trial_main.open_channel(folder, sends_its_log)
    with trial_main.then_exit():
        channel.send("ready")
        request = channel.receive()
        assert isinstance(request, Build | FindLoaders)
        script = request.script if isinstance(request, FindLoaders) else request.options.target
        assert isinstance(script, Script)

        our_path = list(sys.path)
        script_path = main_module.path_for(script, pythons_path)
        separation = (our_path, script_path, pythons_modules)
        child_processes.call_first_in_spawned_children(own_modules.separate, *separation)
        host = ScriptHost(script, channel)
        host.install()
        streams = Streams(channel, input_descriptor)
        streams.install()
        host.listeners.append(streams)
        _seed_the_generators()
        ScriptStart(host, request, file_system_sharing).await_torch()

        sys.path[:] = script_path
        own_modules.separate(*separation)
        host.run()


def _seed_the_generators() -> None:
    """Make every run build the same random split. A seed that the script sets comes later, and wins."""
    random.seed(BUILD_SEED)
    import_hooks.when_imported("numpy.random", lambda module: module.seed(BUILD_SEED))
    import_hooks.when_imported("torch", lambda torch: torch.default_generator.manual_seed(BUILD_SEED))


class ScriptStart(Listener):
    """Keeps what is known as the script starts, until it has imported torch and can be followed."""

    def __init__(self, host: ScriptHost, request: Build | FindLoaders, file_system_sharing: bool) -> None:
        self.host = host
        self.request = request
        self.file_system_sharing = file_system_sharing
        self.notes = SetUpNotes(host)
        self.environment = dict(os.environ)  # The script may change the variables that name the other ranks.
        # These two are what the script's own lines took before the import of torch.
        self.early_seconds = 0.0
        self.early_bytes = 0
        self.import_seconds = 0.0
        self._began = time.perf_counter()
        self._bytes_at_first = psutil.Process().memory_info().rss
        self._has_seen_the_import = False
        self._has_torch = False

    def await_torch(self) -> None:
        """Arrange to patch DataLoader and the optimizers once the script has imported torch.

        If torch is imported already, they are patched at once. We never import it first, since the script may
        set environment variables that torch reads as it loads.
        """
        if isinstance(self.request, FindLoaders) and not self.request.left_alone_past:
            self.notes.install()
        if "torch" in sys.modules:  # A sitecustomize or a .pth file has imported it as Python started.
            self._follow()
            return
        import_hooks.around_imports(lambda name: name == "torch" and not self._has_torch, self._importing)
        self.host.listeners.append(self)

    def tick(self) -> None:
        """Stop a script that imported torch unseen by our hook, since nothing would end its training."""
        if "torch.utils.data" in sys.modules and not self._has_seen_the_import:
            self.host.refuse(
                "was stopped, because it imported torch in a way that loadertune cannot follow. Put a plain"
                " `import torch` before that line."
            )

    @contextlib.contextmanager
    def _importing(self) -> Iterator[None]:
        """Wrap the script's `import torch`, and patch DataLoader and the optimizers as soon as it ends.

        This also measures how long the import takes, and the time and memory that the script used before it.
        """
        self._has_seen_the_import = True
        import_began = time.perf_counter()
        self.early_seconds = import_began - self._began
        bytes_now = psutil.Process().memory_info().rss
        self.early_bytes = max(0, bytes_now - self._bytes_at_first)
        yield
        self.import_seconds = time.perf_counter() - import_began
        self._has_torch = True
        if self.host.is_in_a_child:
            launches.watch_child(self.host.alarm)
        else:
            self._follow()

    def _follow(self) -> None:
        """Install the patches that follow the script's loaders, and stop the script if that fails.

        No error of ours may reach the script, which might catch it and then train with nothing to stop it.
        """
        try:
            # The script may have made errors of all warnings.
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                from loadertune.script.inside import following

            following.begin(self)
        except Exception:
            what = "was stopped by a fault in loadertune, and not in the script:"
            details = traceback.format_exc().strip()
            self.host.end(Stop.refusal(self.host.script.name, f"{what}\n{details}"))
