import pytest

from jaxinspect.capture.schedule import interval_s


@pytest.mark.parametrize("checkpoint_s", [0.01, 0.05, 0.09])
def test_checkpoints_stay_cheap_and_a_replay_stays_a_small_part_of_a_run_of_minutes(checkpoint_s):
    run_s = 0.0
    while run_s < 3600:
        run_s += (waited := interval_s(checkpoint_s, run_s))
        assert checkpoint_s < 0.01 * waited <= 0.2
        assert run_s < 60 or waited < 0.25 * run_s
    assert checkpoint_s < 0.005 * waited
