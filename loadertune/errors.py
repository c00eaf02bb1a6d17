"""The errors that loadertune raises for its users. Callers need only catch `LoadertuneError`."""


class LoadertuneError(Exception):
    """A problem whose message names the cause and the fix.

    `exit_code` is 2 for a wrong call or a target that cannot be built, and 1 if nothing could load the data.
    """

    def __init__(self, message: str, exit_code: int = 2) -> None:
        super().__init__(message)
        self.exit_code = exit_code


class Unsupported(LoadertuneError):
    """The user's code is sound, but of a kind that loadertune cannot tune."""


class DeviceBusy(LoadertuneError):
    """The accelerator is full, or another process has it to itself."""
