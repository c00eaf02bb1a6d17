import functools
import warnings


@functools.cache
def warn_of_a_change_to(name: str) -> None:
    """Says once that a library no longer has what a speed-up relies on."""
    text = f"{name} has changed, so a speed-up is off. Tune again."
    warnings.warn(text, stacklevel=2)
