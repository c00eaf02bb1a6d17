"""The checks are aimed at the parts of a dataset that hold a generator or a file."""

import torch
from rare_parts import Plain, WithGenerator, among_plain_parts
from torch.utils.data import ConcatDataset, Subset

from loadertune.trial.reading.stateful_parts import indices_of_stateful_parts


class OtherWithGenerator(WithGenerator):
    pass


def test_a_rare_part_is_reached_at_its_first_index():
    assert indices_of_stateful_parts(among_plain_parts(WithGenerator(), place=250), most=1) == [1000]


def test_a_rare_part_is_reached_through_subsets_and_further_concatenations():
    inner = among_plain_parts(WithGenerator(), place=2, parts=5)
    split = Subset(inner, torch.tensor([0, 19, 10, 3]))
    assert indices_of_stateful_parts(ConcatDataset([Plain(), inner]), most=1) == [4 + 8]
    assert indices_of_stateful_parts(ConcatDataset([Plain(), split]), most=1) == [4 + 2]


def test_a_part_that_a_subset_leaves_out_is_not_read():
    whole = among_plain_parts(WithGenerator(), place=2, parts=5)
    assert indices_of_stateful_parts(Subset(whole, [0, 1, 19]), most=4) == [0]


def test_a_part_of_another_class_is_reached_after_those_with_a_generator():
    class Noisy(Plain):
        pass

    parts = [Plain(), Plain(), Noisy(), WithGenerator()]
    assert indices_of_stateful_parts(ConcatDataset(parts), most=4) == [12, 0, 8]


def test_each_kind_of_part_gets_one_index():
    parts = [WithGenerator() for _ in range(10)] + [OtherWithGenerator()]
    assert indices_of_stateful_parts(ConcatDataset(parts), most=4) == [0, 40]
    assert indices_of_stateful_parts(ConcatDataset(parts), most=1) == [0]


def test_a_dataset_without_parts_gives_no_indices():
    assert indices_of_stateful_parts(WithGenerator(), most=4) == []
