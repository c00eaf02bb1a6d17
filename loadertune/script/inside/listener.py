"""Lists the events that we can observe in a running script, as the methods of one base class."""

from typing import TYPE_CHECKING, Any

from loadertune.script.files.commands import Command

if TYPE_CHECKING:
    from loadertune.script.inside.loaders import SeenLoader
    from loadertune.trial.internals import Loader


class Listener:
    """Has a method for each event, which does nothing unless it is overridden.

    A method runs in the thread that caused the event. It may stop the script, and then it never returns.
    """

    # ScriptEvents reports the next six, and only for the script itself. What happens in a worker or in the
    # middle of a fetch is the dataset's doing.

    def pass_starting(self, seen_loader: "SeenLoader", loader: "Loader") -> None:
        """A pass over a loader begins. No new worker has started yet."""

    def batch_wanted(self, seen_loader: "SeenLoader", iterator: Any) -> None:
        """The script asks a loader for a batch."""

    def batch_made(self, seen_loader: "SeenLoader") -> None:
        """The script is about to get the batch that it asked for."""

    def fetch_ended(self, seen_loader: "SeenLoader") -> None:
        """The script no longer waits for that batch: it came, the pass is over, or the loader raised."""

    def learning(self, optimizer_or_loss: Any) -> None:
        """An optimizer is about to step, or a backward pass is about to run.

        The argument is that optimizer, or the tensors that the backward pass starts from. Subclasses use this
        event to tell which loader feeds training, and where a training step ends.
        """

    def child_loading(self) -> None:
        """A process that the script forked begins a pass over a loader. This runs in that process."""

    # The audit hook reports the next eight just before they happen, whatever code does them, and in forked
    # processes too. A `file` is as Python was given it, so it may be a descriptor.

    def opening(self, file: Any, flags: int) -> None:
        """A file is about to be opened with these flags of `os.open`."""

    def listing(self, folder: Any) -> None:
        """A folder is about to be listed."""

    def creating(self, file: Any) -> None:
        """A folder, a link or a database is about to be created, unless it exists."""

    def destroying(self, file: Any, verb: str) -> None:
        """The contents of a file or a folder are about to be lost. `verb` is "delete" or "truncate"."""

    def renaming(self, old: Any, new: Any) -> None:
        """A file or a folder is about to be renamed."""

    def command_starting(self, command: Command) -> None:
        """Another program is about to start."""

    def replacing_process(self, command: Command) -> None:
        """This process is about to replace itself with another program. `command_starting` comes first."""

    def connecting(self) -> None:
        """Python code is about to open a network connection, or to send an HTTP request."""

    # The file guard and the runner report the last two.

    def writing(self, path: str, anew: bool) -> None:
        """One of the user's files is about to be written. `anew` says that its old contents would be lost."""

    def tick(self) -> None:
        """Time has passed. This is called from a thread of ours, several times a second."""
