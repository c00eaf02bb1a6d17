"""accelerate's prepared loaders wrap the one that does the work."""

from typing import Any

from loadertune.frameworks.base import Framework, Unwrapped


class Accelerate(Framework):
    """Supports the loaders that Hugging Face's `accelerator.prepare` returns."""

    name = "accelerate"
    packages = ("accelerate",)
    copies_loaders = True
    step_flags = ("sync_gradients",)

    def owns(self, thing: Any) -> bool:
        """Returns True for a prepared loader, which holds the real one as `base_dataloader`."""
        return "base_dataloader" in getattr(thing, "__dict__", {})

    def unwrap(self, thing: Any, name: str) -> Unwrapped:
        return Unwrapped(thing.base_dataloader)

    def step_flag(self, thing: Any, batches: int) -> bool:
        """Returns what `sync_gradients` is after this many batches: True when an accumulation is complete."""
        accumulation_steps = getattr(thing, "gradient_accumulation_steps", 1)
        return bool(batches % accumulation_steps == 0)

    def loads_on_one_rank(self, thing: Any) -> bool:
        """Returns True for a DataLoaderDispatcher, which reads on one rank and sends to the others."""
        is_a_dispatcher = "slice_fn" in vars(thing)
        return is_a_dispatcher and thing.state.num_processes > 1
