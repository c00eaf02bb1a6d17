"""Tests what the command does when its standard output cannot be written."""

import os
import subprocess

import pytest
from helpers import COMMAND, FIXTURES, linux_only


@linux_only
@pytest.mark.parametrize("is_full", [False, True], ids=["closed pipe", "full disk"])
def test_an_unwritable_output_still_saves_the_page_and_shows_no_traceback(is_full, tmp_path):
    reading, writing = os.pipe()
    os.close(reading)
    destination = "/dev/full" if is_full else writing
    with open(destination, "w") as output:
        command = [*COMMAND, "show", FIXTURES / "result-1.json", "--html", tmp_path / "page.html"]
        done = subprocess.run(command, stdout=output, stderr=subprocess.PIPE, text=True)
    assert done.returncode == 1
    assert (tmp_path / "page.html").exists()
    assert "Traceback" not in done.stderr
    assert "Exception" not in done.stderr
    names_a_full_disk = "No space" in done.stderr
    assert names_a_full_disk == is_full
