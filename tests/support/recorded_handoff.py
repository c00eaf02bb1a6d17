"""A result of `handoff` that was recorded on a real machine."""

from helpers import FIXTURES

from loadertune.handoff.model import HANDOFF_SCHEMA, Handoff
from loadertune.report import files

RECORDED = FIXTURES / "handoff-1.json"


def read(path):
    """Returns the result of `loadertune handoff` that is saved in this file."""
    return files.decoded(Handoff, HANDOFF_SCHEMA, files.read_json(path), path)
