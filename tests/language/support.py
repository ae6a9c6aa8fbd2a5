"""Runs a kernel in each way that must agree."""

import copy
import math

import numpy as np
import pytest

import kscript as ks
from kscript.ir.verify import verify

M, N, K = ks.sizes("M N K")


def parse(text, **names):
    return ks.parse(text, {"M": M, "N": N, "K": K, **names})


def assert_same(actual, expected, rtol=0.0):
    """Equal in type and shape too. Without `rtol`, even the sign of zero counts."""
    if isinstance(expected, tuple):
        assert isinstance(actual, tuple)
        for pair in zip(actual, expected, strict=True):
            assert_same(*pair, rtol)
    elif isinstance(expected, (np.ndarray, np.generic, int, float)):
        assert type(actual) is type(expected)
        actual, expected = np.asarray(actual), np.asarray(expected)
        assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
        if rtol and expected.dtype.kind == "f":
            np.testing.assert_allclose(actual, expected, rtol, atol=rtol)
        else:
            np.testing.assert_array_equal(actual, expected)
            assert expected.dtype.kind != "f" or (np.signbit(actual) == np.signbit(expected))[expected == 0].all()
    else:
        assert actual == expected


def assert_round_trips(kernel):
    verify(kernel.function)
    again = ks.parse(kernel.script())
    assert again.script() == kernel.script()
    assert again == kernel


def run(kernel, *args, rtol=0.0, **keywords):
    """The compiled kernel's result, once `py_func` has agreed with it and the script has parsed back."""
    copies = copy.deepcopy(args)
    result = kernel(*args, **keywords)
    assert_same((result, *args), (kernel.py_func(*copies, **keywords), *copies), rtol)
    assert_round_trips(kernel.specialize(*args, **keywords) if hasattr(kernel, "signatures") else kernel)
    return result


def as_numpy_does(text, *args, rtol=0.0):
    """The kernel `f` in `text` does what Python does with the same text."""
    scope, copies = {"np": np, "ks": ks, "math": math}, copy.deepcopy(args)
    exec(text, scope)
    expected = scope["f"](*copies)
    assert_same((run(parse(text), *args, rtol=rtol), *args), (expected, *copies), rtol)


def refusal(text, **names):
    with pytest.raises(ks.KernelError) as caught:
        parse(text, **names)
    return caught.value


def underlined(error):
    span = error.spans[0]
    return span.text[span.start : span.stop]
