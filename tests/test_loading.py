import subprocess
import sys

SCRIPT = """
import sys, jax.numpy as jnp, jaxinspect as ji
program = ji.inspect(jnp.sqrt, -jnp.ones(3))
program.adjoint().to_svg(), program.to_html()
print(*[name for name in sys.modules if name.startswith("jaxinspect.")])
print(len(program.diagnose()))
"""


def test_a_page_loads_neither_checks_nor_files_and_those_still_load_later():
    modules, findings = subprocess.check_output([sys.executable, "-c", SCRIPT]).splitlines()
    loaded = {name.split(".")[1] for name in modules.decode().split()}
    assert "widgets" in loaded
    assert not loaded & {"checks", "compare", "live", "storage"}
    assert int(findings) == 1
