"""Patches of other people's code take effect, are logged, and can be undone."""

import logging
import pickle
import sys
import types

from loadertune.trial import patches


class Base:
    def greet(self):
        return "hello"


class Derived(Base):
    pass


def test_a_replacement_is_undone():
    undo = patches.replace(Base, "greet", lambda self: "goodbye", "to test")
    assert Base().greet() == "goodbye"
    undo()
    assert Base().greet() == "hello"


def test_undoing_leaves_no_copy_of_an_inherited_attribute():
    undo = patches.replace(Derived, "greet", lambda self: "goodbye", "to test")
    undo()
    assert "greet" not in vars(Derived)


def test_a_patch_is_logged_once_with_its_purpose(caplog):
    with caplog.at_level(logging.DEBUG, "loadertune"):
        for _ in range(2):
            undo = patches.replace(Base, "greet", None, "to be logged")
            undo()
    assert caplog.messages == [f"Replaced {__name__}.Base.greet to be logged."]


def test_a_listener_gets_the_arguments_and_the_original_still_runs():
    calls = []
    thing = Base()
    undo = patches.call_before(Base, "greet", calls.append, "to test")
    try:
        assert thing.greet() == "hello"
    finally:
        undo()
    assert calls == [thing]


def test_a_redirect_reaches_references_that_were_already_taken(monkeypatch):
    owner = types.ModuleType("owner")
    borrower = types.ModuleType("borrower")
    owner.double = lambda number: 2 * number
    borrower.twice = owner.double
    monkeypatch.setitem(sys.modules, "owner", owner)
    monkeypatch.setitem(sys.modules, "borrower", borrower)
    patches.redirect_everywhere(owner, "double", lambda double, number: -double(number), "to test")
    assert borrower.twice(2) == -4
    assert pickle.loads(pickle.dumps(borrower.twice)) is owner.double
