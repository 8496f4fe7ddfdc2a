"""Whether a call waits or computes, from made-up samples."""

import sys

import numpy as np
import pytest
from jax.experimental import multihost_utils

from jaxinspect.pysource.frames import outward
from jaxinspect.pysource.sampling import Sample
from jaxinspect.recorder.timeline.backlog import Backlog
from jaxinspect.recorder.timeline.conversions import Conversions
from jaxinspect.recorder.timeline.readings import Reading, StackReader, Work

CALL = Reading(Work.CONVERTING, ((1, 2),))


@pytest.mark.parametrize(
    "use",
    [
        lambda x: np.asarray(x),
        lambda x: np.isnan(x),
        lambda x: np.mean([x, x]),
        lambda x: np.sum([x, x]),
    ],
    ids=["asarray", "a ufunc", "a mean", "a reduction"],
)
def test_each_way_into_numpy_is_watched(use):
    stacks = []

    class Lazy:
        def __array__(self, *_, **__):
            caller = sys._getframe(1)
            stacks.append([(caller.f_code, caller.f_lasti)])
            return np.ones(2)

    use(Lazy())
    assert StackReader().read(stacks[0], list).work is Work.CONVERTING


def test_a_barrier_is_a_wait_for_other_ranks_and_no_eager_operation():
    stacks = []

    class Name(str):
        def encode(self):
            stacks.append([(x.f_code, x.f_lasti) for x in outward(sys._getframe(1))])
            return b"epoch"

    multihost_utils.sync_global_devices(Name())
    assert StackReader().read(stacks[0], list).work is Work.MEETING


@pytest.mark.parametrize(
    ("backlog", "elapsed", "on_cpu", "held_up", "is_waiting"),
    [
        pytest.param(Backlog.NONE, 0.01, 0.0005, 0.009, True, id="waits with the GIL"),
        pytest.param(Backlog.ONE, 0.0004, 0.0, 0.0001, True, id="waits without it"),
        pytest.param(Backlog.NONE, 0.01, 0.01, 0.009, False, id="computes with the GIL"),
        pytest.param(Backlog.ONE, 0.0004, 0.0002, 0.0001, False, id="shares a core with XLA"),
        pytest.param(Backlog.NONE, 0.003, 0.0, 0.002, False, id="has nothing to wait for"),
        pytest.param(Backlog.ONE, 0.03, 0.001, 0.0001, False, id="follows a sleep"),
    ],
)
def test_the_verdict(backlog, elapsed, on_cpu, held_up, is_waiting):
    conversions, hurried = Conversions(), 0
    for _ in range(1000):
        conversions.add(CALL, backlog, Sample([], elapsed, on_cpu, held_up, 0))
        hurried += conversions.hurry()
    assert conversions.is_waiting(CALL) == is_waiting and hurried <= 200


def test_a_loader_in_numpy_does_not_use_up_the_quick_samples_of_a_later_read():
    conversions = Conversions()
    for _ in range(1000):
        conversions.add(Reading(Work.CONVERTING), Backlog.ONE, Sample([], 0.03, 0.001, 0, 0))
        conversions.hurry()
    conversions.add(CALL, Backlog.NONE, Sample([], 0.03, 0.02, 0.004, 0))
    assert conversions.hurry()
