"""The automatic schedules of the benchmark kernels give numpy's results."""

import zlib

import numpy as np
import pytest

import harness
import kscript as ks
import peers
from kscript.driver.threads import forced_threads
from suite import CASES

SHORTEST_SYMBOLIC_ROW = 17


@pytest.mark.parametrize("case", CASES.values(), ids=list(CASES))
def test_the_schedule_for_large_sizes_holds_at_odd_ones(case):
    large = {name: max(size, SHORTEST_SYMBOLIC_ROW) for name, size in case.sizes.items()}
    compiled = ks.auto_schedule(case.kernel, sizes=large).build()
    rng = np.random.default_rng(zlib.crc32(case.name.encode()))
    for share in (0.0, 0.45, 0.7):
        sizes = {name: int(size**share) + int(rng.integers(1, 4)) for name, size in case.sizes.items()}
        arguments = case.at(**sizes).arguments()
        wide = [array.astype(np.float64) if array.dtype.kind == "f" else array for array in arguments]
        expected = peers.numpy_forms(case, wide)[0].result().copy()
        arguments[-1].fill(77)
        with forced_threads():
            compiled(*arguments)
        harness.check(f"{case.name} at {sizes}", arguments[-1], expected, case.tolerance)


@pytest.mark.parametrize("name", ["gemv", "row_argmax", "softmax", "blur", "histogram"])
def test_every_class_of_sizes_passes_check(name):
    ks.testing.check(CASES[name].kernel, max_examples=20, seed=0)
