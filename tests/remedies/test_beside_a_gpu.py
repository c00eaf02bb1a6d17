"""Printed code and the data checks keep off a GPU that the script has set up."""

import pytest
import torch

from loadertune.remedies.byte_table.printed import arguments_of
from loadertune.remedies.reseed import printed_torch
from loadertune.trial.reading.fields import hash_of


class GpuGenerator(torch.Generator):
    """A generator that says it is on a GPU, which a build of torch for the CPU cannot make."""

    device = torch.device("cuda:0")


def test_the_search_for_generators_also_finds_those_of_cuda_itself(monkeypatch):
    """This is why every script on a GPU depends on the next test, even with no generator of its own there."""
    generator = torch.Generator()
    monkeypatch.setattr(torch.cuda, "default_generators", (generator,))
    assert generator in printed_torch.find_torch_generators()


@pytest.mark.parametrize(("kind", "is_reseeded"), [(torch.Generator, True), (GpuGenerator, False)])
def test_only_a_generator_on_the_cpu_is_reseeded(kind, is_reseeded, monkeypatch):
    generator = kind()
    generator.manual_seed(1)
    monkeypatch.setattr(printed_torch, "find_torch_generators", lambda: {generator})
    printed_torch.reseed_torch_generators()
    assert (generator.initial_seed() != 1) == is_reseeded


def test_a_sample_is_hashed_alike_under_another_default_device():
    sample = torch.arange(4)
    expected = hash_of(sample)
    with torch.device("meta"):
        assert hash_of(sample) == expected


def test_a_transforms_settings_are_read_alike_under_another_default_device():
    class Normalize:
        def __init__(self):
            self.mean = [0.4, 0.5]

    expected = arguments_of(Normalize())
    with torch.device("meta"):
        assert arguments_of(Normalize()) == expected
