import numpy as np
import pytest
from numpy.testing import assert_array_equal

import kscript as ks
from calls.kernels import count_up, gather, matmul, negated, poison, whole_numbers
from kscript.driver import benchmark


@pytest.fixture(autouse=True)
def briefly(monkeypatch):
    monkeypatch.setattr(benchmark, "_TOTAL_SECONDS", 0.01)


@pytest.mark.parametrize("wrap", [lambda kernel: kernel, ks.build, lambda kernel: ks.Schedule(kernel)])
def test_rates_follow_from_the_kernel(wrap):
    a, b, c = whole_numbers(4, 5), whole_numbers(5, 6), poison(4, 6)
    timing = ks.benchmark(wrap(matmul), a, b, C=c)
    assert 0 < timing.min <= timing.median
    assert timing.spread >= 0
    assert timing.gflops * 1e9 * timing.median == pytest.approx(2 * 4 * 5 * 6)
    assert timing.gbps * 1e9 * timing.median == pytest.approx(a.nbytes + b.nbytes + c.nbytes)
    assert "GFLOP/s" in str(timing)
    assert np.isnan(c).all()


def test_arguments_are_left_as_they_were():
    a = np.arange(10)
    ks.benchmark(count_up, a)
    assert ks.benchmark(np.add, a, 1, out=a).gflops is None
    assert_array_equal(a, np.arange(10))


def test_arguments_are_restored_after_an_error():
    out = poison(3)
    with pytest.raises(IndexError):
        ks.benchmark(gather, whole_numbers(2), np.array([0, 1, 2]), out)
    assert np.isnan(out).all()


@pytest.mark.parametrize("make", [list, ks.List])
def test_a_kernel_without_annotations_and_its_list(make):
    @ks.kernel
    def bump(items):
        items[0] += 1

    items = make([5])
    assert ks.benchmark(bump, items).min > 0
    assert list(items) == [5]
    ks.Queue().submit(bump, items).wait()
    assert list(items) == [6]


def test_a_returned_parameter_is_counted_once():
    x, out = np.ones((2, 100), np.float32)
    assert ks.benchmark(negated, x, out).bytes == 800
