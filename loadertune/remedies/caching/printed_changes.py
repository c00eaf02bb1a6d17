import functools
import warnings


@functools.cache
def warn_library_changed(name: str) -> None:
    """Warns once that a library no longer has what a speed-up relies on."""
    text = f"{name} has changed, so a speed-up is off. Tune again."
    warnings.warn(text, stacklevel=2)
