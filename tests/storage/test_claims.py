"""The orders in which processes that began at one moment, and failed, can save at one path."""

import threading
import time
from pathlib import Path

import pytest

from jaxinspect.model import Log
from jaxinspect.model.processes import Process
from jaxinspect.storage import files
from jaxinspect.storage.claims import Claim


class Failed:
    """It writes in place, as if the file system had given the new file the old one's inode."""

    def __init__(self, path, number):
        self.claim = Claim(str(path))
        saved = float(int(time.time()) + 1)
        self.process = Process(0, 1, "ended", 0.0, saved, inside="ValueError", nonce=number)

    def save(self, meanwhile=lambda: None):
        with self.claim.saving(self.process) as path:
            meanwhile()
            Path(path).write_bytes(files.to_bytes(Log(processes=[self.process])))


def kept(folder):
    return sorted(files.read(x).processes[0].nonce for x in folder.glob("*.jir"))


def test_a_file_of_the_same_inode_and_size_is_not_taken_for_its_own(tmp_path):
    path = tmp_path / "run.jir"
    first = Failed(path, 1)
    first.save()
    others = (Failed(path, x) for x in range(2, 100))
    size = path.stat().st_size
    twin = next(x for x in others if len(files.to_bytes(Log(processes=[x.process]))) == size)
    twin.save()
    first.save()
    assert kept(tmp_path) == [1, twin.process.nonce]


def test_one_that_comes_during_the_second_save_of_another_is_kept(tmp_path):
    first, second = (Failed(tmp_path / "run.jir", x) for x in (1, 2))
    other = threading.Thread(target=second.save)
    first.save()
    first.save(meanwhile=lambda: (other.start(), other.join(timeout=0.5)))
    other.join()
    assert kept(tmp_path) == [1, 2]


@pytest.mark.parametrize("times", [1, 3])
def test_one_alone_keeps_one_file(times, tmp_path):
    lone = Failed(tmp_path / "run.jir", 1)
    for _ in range(times):
        lone.save()
    assert [x.name for x in tmp_path.iterdir()] == ["run.jir"]
