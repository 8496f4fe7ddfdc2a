"""The file gives back what was last written, whichever way each part of it went."""

import errno
import os
import threading

import numpy as np
import pytest

from jaxinspect.capture.spill import SpillFile

BLOCK = 2**16


def no_space(*_):
    raise OSError(errno.ENOSPC, "No space left on device")


@pytest.fixture
def file():
    file = SpillFile(2 * BLOCK)
    if not file.memory_bytes:
        pytest.skip("The temporary folder has no writes past the cache.")
    return file


def noise(rng, size):
    return rng.integers(256, size=size, dtype=np.uint8)


def append(file, data, piece=BLOCK // 4):
    for offset in range(0, data.size, piece):
        file.write(offset, data[offset : offset + piece])


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize("way", ["direct", "direct fails", "no thread", "only the cache"])
def test_reads_agree_with_an_array_that_took_the_same_writes(seed, way, monkeypatch):
    def no_thread(*_):
        raise RuntimeError("can't start new thread")

    if way == "direct fails":
        monkeypatch.setattr(os, "pwrite", no_space)
    elif way == "no thread":
        monkeypatch.setattr("_thread.start_new_thread", no_thread)
    elif way == "only the cache":
        monkeypatch.delattr(os, "O_DIRECT", raising=False)
    rng, file = np.random.default_rng(seed), SpillFile(2 * BLOCK)
    expected, at, end = np.zeros(2**24, np.uint8), 0, 0
    for _ in range(300):
        at = int(rng.integers(end + 1)) if rng.random() < 0.1 else at
        data = noise(rng, rng.integers(1, 3 * BLOCK if rng.random() < 0.05 else BLOCK // 2))
        file.write(at, data)
        expected[at : at + data.size] = data
        end = max(end, at := at + data.size)
        if rng.random() < 0.2:
            start = max(at - int(rng.integers(1, 3 * BLOCK)), 0)
            np.testing.assert_array_equal(file.read(start, at - start), expected[start:at])
    np.testing.assert_array_equal(file.read(0, end), expected[:end])
    with pytest.raises(OSError, match="ends too early"):
        file.read(end - 1, 2)


def test_a_slow_disk_does_not_hold_up_the_writer(file, monkeypatch):
    is_free, sent, pwrite = threading.Event(), [], os.pwrite

    def slowly(*args):
        sent.append(is_free.wait(60))
        return pwrite(*args)

    monkeypatch.setattr(os, "pwrite", slowly)
    append(file, data := noise(np.random.default_rng(0), 10 * BLOCK))
    is_free.set()
    np.testing.assert_array_equal(file.read(0, data.size), data)
    assert sent == [True]


def test_what_was_taken_before_the_disk_filled_can_be_read(file, monkeypatch):
    monkeypatch.setattr(os, "pwrite", no_space)
    monkeypatch.setattr(SpillFile, "_write_cached", no_space)
    append(file, data := noise(np.random.default_rng(0), 2 * BLOCK))
    for _ in range(2):
        with pytest.raises(OSError, match="No space"):
            file.write(data.size, data[:100])
    np.testing.assert_array_equal(file.read(0, data.size), data)
