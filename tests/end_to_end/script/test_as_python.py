"""A script under `loadertune run` must see what it sees under plain Python."""

import subprocess
import sys


def test_what_starts_a_script_imports_neither_torch_nor_numpy():
    code = "import sys, loadertune.script.inside.server; print({'torch', 'numpy'} & set(sys.modules))"
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True)
    assert done.stdout.strip() == "set()"
