"""Remembers what decoders return, so that each file is decoded once in a run.

A decoder's result depends only on its file and its arguments. So this needs no proof about the dataset, whose
own code runs for every sample: it may draw random pairs, build mosaics or change between epochs.

decoders.py lists the decoders. The probe finds those in which the dataset spends its time, and only they are
printed. It also looks for the lines of `__getitem__` that the user could cache themselves.
"""

from collections.abc import Iterator
from dataclasses import dataclass

from loadertune.remedies.caching.base import CACHED_SAMPLES, Cache, call_on_lines, store_call, suggested_size
from loadertune.remedies.code import Code, printed_code
from loadertune.remedies.costs import Costs
from loadertune.remedies.decoder_cache.decoders import DECODERS, Decoder
from loadertune.results import Estimate, Finding, FindingKind, Section, Settings, Workload
from loadertune.units import format_number, format_seconds, format_size_option, listed

_WORTH_THE_ADVICE = 1.3  # Caching by hand is advised only if it would make loading this many times faster.
_ENTRY_WIDTH = 67  # An entry of the printed table may be this long, not counting its indentation.
_SIZE_WHERE_UNKNOWN = 1 << 30  # The advice names this size if nothing tells how much would be cached.

FIXED_WORK = FindingKind(
    code="fixed-work",
    section=Section.NOTE,
    meaning="Some lines of `__getitem__` repeat the same work in every epoch. "
    "The message says what caching them would gain.",
)


@dataclass(frozen=True)
class DecoderTraits:
    """What the probe found out about the decoders that the dataset calls."""

    decoders: tuple[str, ...] = ()  # The names of the decoders that are worth remembering.
    decoded_bytes: int = 0  # The room that their results take for each sample of the dataset.
    decoded_seconds: float = 0.0  # The time to read one sample when they hit.
    undecoded_seconds: float = 0.0  # The time to read one sample without the cache.
    fixed_place: str = ""  # The file and the lines of `__getitem__` that run before its first random draw.
    fixed_work_seconds: float = 0.0  # The time that those lines take when the decoders hit.


class DecoderCache(Cache[DecoderTraits]):
    """Caches what image, audio and array decoders return, so that each file is decoded only once."""

    name = "decoder-cache"
    does = "remembers what decoders return for each file"
    traits_class = DecoderTraits
    kinds = (CACHED_SAMPLES, FIXED_WORK)
    suits_any_dataset = True

    def _decoders(self, workload: Workload) -> list[Decoder]:
        """Returns the decoders that were found worth caching, without any that this release does not know."""
        names = self.traits(workload).decoders
        return [DECODERS[name] for name in names if name in DECODERS]

    def why_useless(self, settings: Settings, workload: Workload) -> str | None:
        if not self._decoders(workload):
            return "the dataset spends little time in a decoder that it knows"
        return super().why_useless(settings, workload)

    def bytes_a_sample(self, workload: Workload) -> int:
        return self.traits(workload).decoded_bytes

    def costs(self, costs: Costs, settings: Settings, workload: Workload, cores: float) -> Costs:
        """Predicts a batch's costs from the time that a sample took with its decoders' results cached."""
        hit_seconds = self.traits(workload).decoded_seconds
        return self.costs_given(costs, settings, workload, hit_seconds, key_seconds=0.0)

    def code(self, settings: Settings, workload: Workload) -> list[Code]:
        """Returns the code that patches each chosen decoder, and the call that wraps the dataset."""
        codes = []
        lines = ["decoders={"]
        for decoder in self._decoders(workload):
            for patch in decoder.patches:
                codes.append(printed_code(__name__, patch.module))
                entry = f'"{patch.target}": {patch.replacer},'
                if len(entry) > _ENTRY_WIDTH:
                    entry = f'"{patch.target}":\n        {patch.replacer},'
                lines.append(f"    {entry}")
        lines.append("}")
        arguments = ["dataset", store_call(workload.cache_bytes, workload.cache_dir), "\n".join(lines)]
        call = call_on_lines("CachedDecoders", arguments)
        codes.append(printed_code(__name__).wrapped_by(call))
        return codes

    def content(self, workload: Workload) -> str:
        names = [decoder.name for decoder in self._decoders(workload)]
        return f"what {listed(names)} decoded"

    def advice(self, workload: Workload, answer: Estimate, is_used: bool) -> Iterator[Finding]:
        """Yields a note on lines of `__getitem__` that the user could cache, if that would clearly pay.

        They are the lines before its first random draw. `is_used` is True if the recommended settings have
        this cache, which already saves those lines the time of decoding.
        """
        traits = self.traits(workload)
        if not traits.fixed_place or workload.epochs == 1:
            return
        # A cache of theirs would also cover the decoders that those lines call.
        later_seconds = traits.undecoded_seconds
        if is_used:
            later_seconds = traits.decoded_seconds
        left_seconds = traits.decoded_seconds - traits.fixed_work_seconds
        later_epochs = workload.epochs - 1
        seconds_as_it_is = traits.undecoded_seconds + later_epochs * later_seconds
        seconds_if_cached = traits.undecoded_seconds + later_epochs * left_seconds
        gain = seconds_as_it_is / max(seconds_if_cached, 1e-9)
        if workload.training_seconds:
            gain = min(gain, answer.projected_seconds / workload.training_seconds)
        if gain < _WORTH_THE_ADVICE:
            return
        size = workload.cache_bytes or _SIZE_WHERE_UNKNOWN
        if traits.decoded_bytes and not workload.cache_bytes:
            size = suggested_size(self.wanted_bytes(workload))
        yield FIXED_WORK.finding(
            f"{traits.fixed_place} takes {format_seconds(later_seconds - left_seconds)} of a sample's"
            f" {format_seconds(later_seconds)}, and draws no random number. If it gives the same in every"
            f" epoch, caching it could make loading up to {format_number(gain)}× faster. Move it into a"
            " function, and put `@cached` on that. `loadertune decorator --cache"
            f" {format_size_option(size)} --cache-dir FOLDER` prints the decorator."
        )
