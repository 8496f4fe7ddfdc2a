"""The IPython shell that runs this process, if any."""

import sys
from typing import Any


def running_shell() -> Any:
    """Unlike `get_ipython`, it imports nothing, so it is safe on any thread.

    An import on ours could break the program's own import of IPython, which Flax makes.
    """
    shell = getattr(sys.modules.get("IPython.core.interactiveshell"), "InteractiveShell", None)
    return shell.instance() if shell and shell.initialized() else None
