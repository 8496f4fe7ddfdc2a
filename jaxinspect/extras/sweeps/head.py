"""Run as a script: a Ray on this machine, which lasts until standard input closes."""

import json
import os
import sys
from pathlib import Path

if __name__ == "__main__":
    import ray

    # Ray would ask a metadata server about any TPU that it found.
    ray.init("local", include_dashboard=False, resources={"TPU": 0}, **json.loads(sys.argv[1]))
    home = Path(os.environ["HOME"])
    (home / "starting").write_text(ray.get_runtime_context().gcs_address)
    (home / "starting").rename(home / "address")
    sys.stdin.read()
    ray.shutdown()
