import json
import subprocess
import sys
from pathlib import Path

import pytest

WORKLOADS = Path(__file__).parent.parent / "workloads"
NOTEBOOK = """
import json, sys, warnings
from IPython.core.interactiveshell import InteractiveShell
warnings.filterwarnings("error", "jaxinspect")
shell = InteractiveShell.instance()
source = open(sys.argv[1]).read().replace("print(main())", "result = main()")
for cell in ("%load_ext jaxinspect", sys.argv[2] + source):
    shell.run_cell(cell, store_history=True).raise_error()
print("\\n" + json.dumps([shell.user_ns["result"], str(shell.user_ns.get("rec"))]))
"""


@pytest.fixture
def run_as_cell(tmp_path, monkeypatch):
    """Runs a workload as the first cell of a new IPython. Gives its result and the recording."""
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path))

    def run(name, first_line=""):
        command = [sys.executable, "-c", NOTEBOOK, str(WORKLOADS / f"{name}.py"), first_line]
        done = subprocess.run(command, capture_output=True, text=True, timeout=500)
        assert done.returncode == 0, done.stdout + done.stderr
        return json.loads(done.stdout.splitlines()[-1])

    return run
