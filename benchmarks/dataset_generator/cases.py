"""Chooses at random what goes into the module for a seed, and writes that module.

A behaviour is some state that the dataset keeps, and a home is the place where the state lives. Any behaviour
may get any home that can hold it, in a map-style dataset or in a stream. Some modules get a second behaviour,
so that a harmless change of state may stand beside a harmful one. A combination is left out only where nobody
would write it, or where plain runs could not tell right from wrong.
"""

import random
from dataclasses import dataclass, replace

from dataset_generator import behaviours, homes, streams
from dataset_generator.behaviours import Behaviour, Family
from dataset_generator.draft import Draft
from dataset_generator.homes import Home
from dataset_generator.streams import Stream

MODULE_NAME = "generated_case"

_SHARE_OF_STREAMS = 0.35
_LABEL_WEIGHTS = {"labels in no order": 5, "labels sorted by class": 4, "labels in rotation": 1}
# These wait for each sample, so they suit only small datasets.
_SLOW_FAMILIES = (behaviours.handle, behaviours.scratch_file)


@dataclass(frozen=True)
class Case:
    """The source of one generated module, with a description of what it contains."""

    seed: int
    text: str
    ingredients: tuple[str, ...]  # These are for people to read. Neither the truth nor the verdict sees them.
    is_long: bool = False  # True for a stream that is too long for the checks to count.

    @property
    def description(self) -> str:
        return "; ".join(self.ingredients)


@dataclass(frozen=True)
class _Choice:
    """One behaviour that was chosen for a module, with the place where its state lives."""

    family: Family
    behaviour: Behaviour
    home: Home
    by_collate: bool  # True if the collate function, and not the dataset, runs the code for each sample.

    @property
    def description(self) -> str:
        words = f"{self.behaviour.name}, in {self.home.name}"
        if self.by_collate:
            words += ", run by the collate function"
        if self.behaviour.main_process_read:
            words += f", with a sample read {self.behaviour.main_process_read}"
        return words


def case_for(seed: int) -> Case:
    """Generates the module for a seed: a stream or a map-style dataset, with up to two kinds of state."""
    rng = random.Random(seed)
    (labels,) = rng.choices(list(_LABEL_WEIGHTS), list(_LABEL_WEIGHTS.values()))
    stacks_arrays = rng.random() < 0.6
    stream = None
    if rng.random() < _SHARE_OF_STREAMS:
        stream = streams.choose_stream(rng)
        batch_size = 64 if stream.is_long else 32
        # Tensors cross between processes so slowly that the truth of a long stream would take a minute.
        draft = Draft(stream.rows, batch_size, labels, stacks_arrays or stream.is_long)
        streams.write_stream(draft, stream)
        ingredients = [*stream.ingredients, labels]
    else:
        rows, batch_size = rng.choice([(96, 8), (150, 16), (192, 16), (1200, 100)])
        draft = Draft(rows, batch_size, labels, stacks_arrays, shuffles=rng.random() < 0.75)
        order = "shuffled" if draft.shuffles else "in order"
        ingredients = [f"map-style dataset of {rows} rows, {order}"]

    chosen: list[_Choice] = []
    for _ in range(_number_of_behaviours(rng, stream)):
        choice = _choose(rng, draft, stream, chosen)
        homes.install(draft, choice.behaviour, choice.home, choice.by_collate)
        chosen.append(choice)
        ingredients.append(choice.description)
    is_long = stream is not None and stream.is_long
    return Case(seed, draft.text(), tuple(ingredients), is_long)


def _number_of_behaviours(rng: random.Random, stream: Stream | None) -> int:
    """Picks how many kinds of state the dataset gets. `stream` is None for a map-style dataset."""
    if stream is None:
        return rng.choices([0, 1, 2], weights=[1, 39, 10])[0]
    if stream.packed:
        return 0  # A packed block of tokens keeps none of the fields that a behaviour would add.
    if stream.shuffled and stream.cut == "after the split":
        return 0  # Each run has other rows, so their fields cannot be compared.
    return rng.choices([0, 1], weights=[3, 2])[0]


def _choose(rng: random.Random, draft: Draft, stream: Stream | None, earlier: list[_Choice]) -> _Choice:
    """Picks a behaviour and a place for its state, again and again until they suit the dataset.

    They must also suit `earlier`, which holds the choices that the module already has.
    """
    family_weights = [family.weight for family in behaviours.FAMILIES]
    while True:
        (family,) = rng.choices(behaviours.FAMILIES, family_weights)
        # The behaviour is chosen before its home, so that one which few homes can hold is not made rarer.
        behaviour_seed = rng.getrandbits(32)
        behaviour = _behaviour(family, behaviour_seed, draft.rows, draft)
        may_use_collate = family.suits_collate and not earlier
        by_collate = may_use_collate and bool(behaviour.per_sample) and rng.random() < 0.3
        possible_homes = [home for home in homes.HOMES if homes.can_hold(home, behaviour, by_collate)]
        home_weights = [home.weight for home in possible_homes]
        (home,) = rng.choices(possible_homes, home_weights)
        if home.place is homes.part_of_a_concat:
            # The same behaviour is made again, with thresholds that suit the smaller part that it will see.
            behaviour = _behaviour(family, behaviour_seed, draft.rows // homes.PART_SHARE, draft)

        choice = _Choice(family, behaviour, home, by_collate)
        waits_for_each_sample = family.choose in _SLOW_FAMILIES or home.place is homes.file
        is_too_slow = waits_for_each_sample and draft.rows > 200
        if is_too_slow or not _fits_beside(choice, earlier):
            continue
        if stream is None or _fits_in_stream(choice, stream):
            return choice


def _behaviour(family: Family, seed: int, samples: int, draft: Draft) -> Behaviour:
    """Picks one of the family's behaviours with this seed, for code that sees `samples` samples an epoch."""
    batches = draft.rows // draft.batch_size
    behaviour = family.choose(random.Random(seed), samples, batches)
    return replace(behaviour, function=family.function)


def _fits_beside(choice: _Choice, earlier: list[_Choice]) -> bool:
    """Returns True if one module can hold this choice as well as the earlier ones.

    Only the first behaviour may add to the collate function or wrap the dataset. No two behaviours may share
    a family or a home.
    """
    if not earlier:
        return True
    if choice.behaviour.per_batch or choice.home.place is homes.part_of_a_concat:
        return False
    return all(choice.family != other.family and choice.home != other.home for other in earlier)


def _fits_in_stream(choice: _Choice, stream: Stream) -> bool:
    """Returns True if this behaviour can go into this stream, and plain runs could still judge the result."""
    behaviour = choice.behaviour
    if choice.home.place is homes.part_of_a_concat or behaviour.main_process_read:
        return False
    if stream.is_long and "for each sample" in behaviour.name:
        return False  # Building a generator for each of so many rows would make the truth slow.
    if stream.shuffled and behaviour.depends_on_order:
        return False  # Two runs without workers would already disagree.
    stream_has_set_epoch = bool(stream.shuffled) and stream.shuffler == "a seed and set_epoch"
    behaviour_has_set_epoch = behaviour.setter is not None and behaviour.setter.name == "set_epoch"
    return not (stream_has_set_epoch and behaviour_has_set_epoch)  # A class cannot have two such methods.
