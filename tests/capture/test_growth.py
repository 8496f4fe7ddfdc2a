import numpy as np
import pytest

from jaxinspect.capture.growth import growth_of


def test_a_spike_that_is_over_is_no_growth():
    assert growth_of(np.array([1, 1, 1, 1.5, 20, 1.5]), 10) is None


@pytest.mark.parametrize("factor", [10, 1000])
def test_any_curve_gives_positions_in_order_or_none(factor):
    rng, found = np.random.default_rng(0), 0
    values = [0, 1, 1.5, -1, 3, 20, 1e4, 1e30, np.inf, np.nan]
    for _ in range(5000):
        curve = rng.choice(values, rng.integers(9))
        if growth := growth_of(curve, factor):
            assert 0 <= growth.start < growth.risen <= growth.end < len(curve), curve
            found += 1
    assert found > 100
