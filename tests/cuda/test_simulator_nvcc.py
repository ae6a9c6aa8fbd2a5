"""The simulator on PTX from nvcc: right answers for right programs, and a report for each planted fault."""

import math
import subprocess
from fractions import Fraction
from functools import cache, partial
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

import kscript.errors
from cuda.ptx_tools import simulate, tool
from kscript_cuda.simulator.run import SimulationError

SOURCE = Path(__file__).with_name("simulator_inputs.cu")
random = np.random.default_rng(0)


@cache
def compiled():
    command = [tool("nvcc"), "-ptx", "-lineinfo", "-arch=sm_80", "-o", "/dev/stdout", SOURCE]
    return subprocess.run(command, check=True, capture_output=True, text=True).stdout


def launch(*args):
    simulate(compiled(), *args)


def matmul(bug):
    a, b, c = random.standard_normal((3, 32, 32), np.float32)
    launch("tiled_matmul", (2, 2), (16, 16), a, b, c, np.int32(32), np.int32(bug))
    return a, b, c


def test_tiled_matmul():
    a, b, c = matmul(bug=0)
    np.testing.assert_allclose(c, a @ b, atol=1e-5)


@pytest.mark.parametrize(
    ("bug", "message", "line"),
    [
        (
            1,
            r"out-of-bounds read: thread \(15, 15, 0\) of block \(0, 1, 0\) reads 4 bytes at offset 4096",
            "left[y][x] =",
        ),
        (2, r"uninitialised read: thread \(15, 0, 0\) of block \(0, 0, 0\)", "total += left"),
        (3, r"race: .* reads .* shared memory, which thread .* wrote with no barrier between", "total += left"),
        (4, r"race: .* writes .* shared memory, which other threads read with no barrier", "left[y][x] ="),
        (5, r"race: .* of block \(., 0, 0\) writes .* which .* of block \(., 1, 0\) wrote", "= total;"),
    ],
)
def test_planted_faults_name_the_thread_and_line(bug, message, line):
    with pytest.raises(SimulationError, match=message) as caught:
        matmul(bug)
    assert line in caught.value.spans[0].text


def test_race_between_blocks():
    with pytest.raises(SimulationError, match=r"race: .* of block \(0, 0, 0\) writes .* of block \(1, 0, 0\) read"):
        launch("shift", 2, 1, np.zeros(3, np.int32))


def test_divergent_barrier():
    with pytest.raises(
        SimulationError, match=r"divergent barrier: thread \(0, .* thread \(40, .* has exited"
    ) as caught:
        launch("early_exit", 1, 64, np.zeros(64, np.int32), np.int32(40))
    assert "__syncthreads" in caught.value.spans[0].text


def test_writes_to_one_cell_race_unless_they_agree():
    cell = np.ones(1, np.int32)
    launch("same_cell", 1, 64, cell, np.int32(0))
    assert cell == 0
    with pytest.raises(SimulationError, match="race"):
        launch("same_cell", 1, 64, cell, np.int32(1))


@pytest.mark.parametrize(("offset", "message"), [(1, "misaligned read"), (-4, "out-of-bounds read.*offset -16")])
def test_bad_addresses(offset, message):
    with pytest.raises(SimulationError, match=message):
        launch("wide_load", 1, 1, np.zeros(8, np.float32), np.zeros(4, np.float32), np.int32(offset))


def test_atomics_and_shuffles():
    keys, counts, total = random.integers(0, 7, 1000, np.int32), np.zeros(7, np.int32), np.zeros(1, np.float32)
    launch("histogram", 8, 128, keys, counts, total, np.int32(1000))
    assert counts.tolist() == np.bincount(keys).tolist() and total == keys.sum()


def test_segmented_shuffles_and_votes():
    given, ballots = random.integers(0, 100, 64, np.int32), np.zeros(64, np.uint32)
    values = given.copy()
    launch("warp_scan", 1, 64, values, ballots)
    np.testing.assert_array_equal(values, given.reshape(8, 8).cumsum(1).ravel())
    np.testing.assert_array_equal(ballots[::32], np.packbits(given & 1, bitorder="little").view(np.uint32))


def test_threads_that_loop_for_different_times():
    values = np.array([1, 2, 3, 6, 7, 27])
    launch("collatz", 1, 6, values)
    assert values.tolist() == [0, 1, 7, 8, 16, 111]


def test_integer_instructions():
    a, b = random.integers(-(2**63), 2**63, (2, 200)) >> random.integers(0, 56, (2, 200))
    out = np.zeros((200, 8), np.int64)
    launch("integers", 1, 200, a, b, out)
    for x, y, found in zip(a.tolist(), b.tolist(), out.tolist(), strict=True):
        quotient, unsigned = math.trunc(Fraction(x, y)), x % 2**64
        expected = [quotient, x - quotient * y, x * y >> 64, math.trunc(Fraction(x, 1000003))]
        expected += [64 - unsigned.bit_length(), unsigned.bit_count(), ((x >> (y & 63)) + 128) % 256 - 128]
        assert found == [*expected, x & 0xFF | x >> 8 & 0xFF00 | y >> 8 & 0xFF0000 | (y & 0xFF) << 24]


def nearest_single(exact):
    guess = np.float32(float(exact))
    options = guess, *(np.nextafter(guess, np.float32(end)) for end in (-np.inf, np.inf))
    return min(options, key=lambda option: (abs(Fraction(float(option)) - exact), option.view(np.uint32) & 1))


def test_floats_are_rounded_once():
    a, b = random.standard_normal((2, 256))
    c = -a * b * random.choice([1, 1 + 2**-30, 2.0**40, 0.5], 256)
    a[:2], b[:2], c[:2] = (1 + 2**-12, 1e-160), (1 + 2**-12, 3e-160), (2**-70, 1e-322)  # a near tie, and a subnormal
    out = np.zeros((256, 4))
    launch("roundings", 2, 128, a, b, c, out)
    exact = np.frompyfunc(lambda x, y, z: Fraction(x) * Fraction(y) + Fraction(z), 3, 1)
    np.testing.assert_array_equal(out[:, 0], exact(a, b, c).astype(float))
    assert out[:, 1].tolist() == list(map(nearest_single, exact(*(x.astype("f4").astype("f8") for x in (a, b, c)))))
    assert (out[:, 2] <= a).all() and (a < np.nextafter(out[:, 2].astype("f4"), np.float32(np.inf))).all()
    np.testing.assert_array_equal(out[:, 3], a.astype("f4").astype(ml_dtypes.bfloat16).astype(float))


def test_nvidias_math_library():
    x, out = 3 * random.standard_normal(256, np.float32), np.zeros((256, 4), np.float32)
    launch("library", 1, 256, x, out)
    expected = [[math.exp(v), math.log(abs(v)), math.tanh(v), math.erf(v)] for v in x.tolist()]
    np.testing.assert_allclose(out, expected, rtol=4e-7)


def test_pairs_of_halves():
    a, b, out = random.standard_normal((3, 64)).astype(np.float16)
    launch("half_pairs", 1, 32, a, b, out)
    np.testing.assert_array_equal(out, np.maximum(a * b, a))


def test_an_unknown_instruction_is_an_error():
    with pytest.raises(kscript.errors.DeviceError, match=r"does not know the PTX instruction `wmma\.store"):
        launch("fragments", 1, 32, *map(partial(np.zeros, 256), ("f2", "f2", "f4")))
