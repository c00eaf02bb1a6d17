"""What the command does when its output is lost."""

import os
import subprocess

import pytest
from helpers import COMMAND, FIXTURES, linux_only


@linux_only
@pytest.mark.parametrize("is_full", [False, True], ids=["closed pipe", "full disk"])
def test_a_lost_output_costs_neither_the_page_nor_a_traceback(is_full, tmp_path):
    reading, writing = os.pipe()
    os.close(reading)
    with open("/dev/full" if is_full else writing, "w") as output:
        command = [*COMMAND, "show", FIXTURES / "result-1.json", "--html", tmp_path / "page.html"]
        done = subprocess.run(command, stdout=output, stderr=subprocess.PIPE, text=True)
    assert (done.returncode, (tmp_path / "page.html").exists()) == (1, True)
    assert ("Traceback" in done.stderr or "Exception" in done.stderr, "No space" in done.stderr) == (
        False,
        is_full,
    )
