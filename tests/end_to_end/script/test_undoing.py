"""What the clean-up process imports."""

import subprocess
import sys


def test_it_needs_no_torch():
    code = "import sys, loadertune.script.files.undoing; print('torch' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "False"
