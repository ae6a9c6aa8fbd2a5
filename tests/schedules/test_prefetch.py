"""A prefetch that is spread over inner loops."""

import numpy as np
import pytest

import kscript as ks


@ks.kernel
def panels(x: ks.float32[2, 8], w: ks.float32[3, 8, 32], y: ks.float32[3, 2, 32]):
    for p, i, k, j in ks.grid(3, 2, 8, 32):
        y[p, i, j] += x[i, k] * w[p, k, j]


def test_each_inner_iteration_fetches_one_line_of_the_next_panel(rng):
    sch = ks.Schedule(panels)
    sch.prefetch("y", "w", "p", 1, "k")
    assert "ks.axis.spatial(241, i * 128 + k * 16)" in sch.script()
    x, w = (rng.integers(-9, 9, shape).astype(np.float32) for shape in ((2, 8), (3, 8, 32)))
    for run in (sch.build(), ks.parse(sch.script()).py_func):
        y = np.zeros((3, 2, 32), np.float32)
        run(x, w, y)
        np.testing.assert_array_equal(y, x @ w)


@pytest.mark.parametrize(("loop", "spread", "message"), [("k", "i", "inside loop"), ("j", "j", "one run of memory")])
def test_what_cannot_be_spread_is_refused(loop, spread, message):
    with pytest.raises(ks.ScheduleError, match=message):
        ks.Schedule(panels).prefetch("y", "w", loop, 1, spread)
