"""The only code that touches `jax._src`. It smooths over JAX 0.7.1 to 0.12.

Differences are found by looking for names, not by comparing version numbers, so that a release
that keeps a name keeps working.
"""

import os
from pathlib import Path

from jax._src import source_info_util, traceback_util

# Hooks put our frames on the stack. JAX must never take them for the user's, and equations outlive
# a recording, so this is for good.
_PACKAGE = os.path.join(Path(__file__).parent.parent, "")
source_info_util.register_exclusion(_PACKAGE)
traceback_util.register_exclusion(_PACKAGE)
