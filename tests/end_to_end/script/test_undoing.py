"""Tests what the process that removes a script's new files has to import."""

import subprocess
import sys


def test_the_module_that_undoes_a_scripts_writes_does_not_import_torch():
    code = "import sys, loadertune.script.files.undoing; print('torch' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "False"
