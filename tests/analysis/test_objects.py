"""Tests which items and attributes `children` finds in each kind of object."""

import collections
import functools
import types

import pytest

from loadertune.analysis.objects import children, label, path_to


def labelled(thing, **options):
    """Returns an object's children, keyed by the code that reaches each, such as `[0]` or `.size`."""
    return {label(key): value for key, value in children(thing, **options)}


class Base:
    __slots__ = ("__private", "inherited", "unset")

    def __init__(self):
        self.inherited = 1
        self.__private = 2


class Derived(Base):
    __slots__ = "own"


class Open(Derived):
    """Has a `__dict__` as well as the slots that it inherits."""

    def method(self):
        pass


class Lazy(list):
    """A list whose own methods must not be called, like a dataset that loads samples in them."""

    def __iter__(self):
        raise AssertionError("This would load samples.")

    __getitem__ = __len__ = __iter__


@pytest.mark.parametrize(
    ("thing", "expected"),
    [
        ([5, 6], {"[0]": 5, "[1]": 6}),
        ((5,), {"[0]": 5}),
        ({"a": 5}, {"['a']": 5}),
        (collections.UserDict(a=5), {"['a']": 5}),
        (types.SimpleNamespace(a=5), {".a": 5}),
        (functools.partial(abs, 5), {".func": abs, ".args": (5,), ".keywords": {}}),
        (5, {}),
    ],
)
def test_items_and_attributes_are_children(thing, expected):
    assert labelled(thing) == expected


def test_inherited_and_private_slots_are_children():
    thing = Open()
    thing.own = 3
    thing.loose = 4
    assert labelled(thing) == {".inherited": 1, "._Base__private": 2, ".own": 3, ".loose": 4}


def test_a_bound_method_holds_its_object():
    thing = Open()
    assert labelled(thing.method) == {".__self__": thing}


def test_stored_children_include_attributes_and_run_no_code_of_a_subclass():
    dataset = Lazy([5, 6, 7])
    dataset.size = 8
    assert labelled(dataset, as_stored=True, most_items=2) == {"[0]": 5, "[1]": 6, ".size": 8}


def test_long_keys_that_begin_alike_have_different_paths():
    assert path_to("parts", "x" * 50 + "1") != path_to("parts", "x" * 50 + "2")
