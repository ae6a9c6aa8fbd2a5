"""What `check` draws, what it accepts as a reference, and what it says when it fails."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import kscript as ks
from planted_bugs import EXAMPLES

M, N = ks.sizes("M N")


@ks.kernel
def scale(x: ks.float32[N], y: ks.float32[N], by: float):
    for i in range(N):
        y[i] = x[i] * by


def failure_of(*args, **options):
    with pytest.raises(AssertionError) as caught:
        ks.testing.check(*args, **{"seed": 0, **options})
    return str(caught.value)


def test_a_failure_is_shrunk_and_its_snippet_reproduces_it():
    example = EXAMPLES["square product"]
    wrong = example.kernel("swapped indices")
    message = failure_of(wrong, example.reference)
    assert message.startswith("product differs from the reference at N=2.\ny[")
    snippet = "\n".join(line[4:] for line in message.split("run:\n\n")[1].splitlines())
    exec(snippet, {"product": example.kernel()})
    with pytest.raises(AssertionError):
        exec(snippet, {"product": wrong})


def test_a_missing_init_is_named():
    example = EXAMPLES["matmul"]
    assert "is an init missing?" in failure_of(example.kernel("missing init"), example.reference)


def test_one_operation_must_match_bit_for_bit():
    @ks.kernel
    def divide(x: ks.float32[N], y: ks.float32[N], out: ks.float32[N]):
        for i in range(N):
            out[i] = x[i] / y[i]

    ks.testing.check(divide, np.divide, max_examples=20, seed=0)
    assert "they should be equal" in failure_of(divide, lambda x, y: x * (1 / y))


def test_drawn_cases_cover_sizes_values_and_options():
    seen = []
    ks.testing.check(scale, lambda x, by: seen.append(x) or x * by, seed=0)
    lanes = ks.Target().vector_bytes // 4
    assert {0, 1, lanes - 1, lanes, lanes + 1} <= {len(x) for x in seen}
    assert np.isnan(everything := np.concatenate(seen)).any() and np.isinf(everything).any()
    seen.clear()
    options = {"sizes": {"N": [3, 50]}, "elements": {"x": st.sampled_from([1.5, 2.5]), "by": 2}, "max_examples": 20}
    ks.testing.check(ks.build(scale), lambda x: seen.append(x) or x * 2, seed=0, **options)
    assert {len(x) for x in seen} == {3, 50} and set(np.concatenate(seen)) == {1.5, 2.5}


def test_a_size_that_only_an_output_has_comes_from_the_reference():
    @ks.kernel
    def differences(x: ks.int32[:], y: ks.int32[:]):
        for i in range(len(y)):
            y[i] = x[i + 1] - x[i]

    assert ks.testing.check(differences, lambda x: np.diff(x), max_examples=30, seed=0) is None


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"reference": lambda z: z}, TypeError, "asks for 'z', but scale has: x, y, by, N"),
        ({"reference": lambda x: (x, x)}, TypeError, r"returns 2 value\(s\)"),
        ({"reference": lambda x: x[10**6]}, AssertionError, "could not test scale.*IndexError"),
        ({"sizes": {"Q": 3}}, ValueError, "sizes names 'Q'"),
        ({"sizes": -1}, ValueError, "sizes gives N -1"),
        ({"elements": (3, 1)}, ValueError, "lowest, highest"),
        ({"max_examples": 0}, ValueError, "max_examples"),
        ({"thing": np.add}, TypeError, "takes a kernel"),
    ],
)
def test_misuse_is_explained(options, error, message):
    with pytest.raises(error, match=message):
        ks.testing.check(**{"thing": scale, "max_examples": 10, "seed": 0, **options})


@ks.kernel
def gather_pairs(x: ks.int16[N], at: ks.uint8[M], out: ks.int16[M]):
    assert M % 2 == 0 and N > 2
    for i in range(M):
        out[i] = x[at[i]]


@settings(max_examples=30, deadline=None, derandomize=True, database=None)
@given(ks.testing.arguments(gather_pairs))
def test_arguments_are_valid(arguments):
    x, at, out = arguments
    assert len(at) % 2 == 0 and len(x) > 2
    gather_pairs(x, at, out)
    np.testing.assert_array_equal(out, x[at])


@pytest.mark.parametrize("value", ["x ** 3 + x ** 4", "np.hypot(x, 3)", "x[0] ** 3 + x[0] ** -1"])
def test_formulas_that_round_otherwise_than_numpy_pass_against_py_func(value):
    ks.testing.check(ks.parse(f"def f(x: ks.float32[5]):\n    return {value}"), max_examples=10, seed=0)
