"""Views, slices and whole-array expressions give what numpy gives for the same source."""

import itertools

import numpy as np
import pytest

from kscript.ir.nodes import Block
from kscript.ir.traverse import find
from language.support import as_numpy_does, parse, refusal, run


@pytest.mark.parametrize(
    "body",
    [
        "return a * b - 4.1 * a > 2.5 * b",
        "return a[1:-1] + a[2:] - b[:-2], a[::-2] * 2, b[-3:], -a[9:2]",
        "return A * a + A[:, :1] - A[0], A[:, None, 1] * A.T[..., 0]",
        "return np.where(a > 0, np.sqrt(abs(a)), b), np.clip(n, 1, 4) // 2, ~(n > 2) & (a < 0), ks.max(a, b)",
        "return a.sum(), (a * b).max(), A.argmin(), n.mean(), (n > 2).any(), np.prod(n[:3]), sum(a), min(n)",
        "return A.sum(axis=0), A - A.max(axis=1, keepdims=True), np.argmax(A, 1), A.cumsum(1), A.std(), A.var(0)",
        "return A @ a, a @ b, (A + 1) @ A.T, np.dot(A[1], b)",
        "return a[n], a[a > 0], A.reshape(-1)[3:9], A.ravel()[5], n.astype(np.int8), np.arange(1, len(a), 2)",
        "a[1:] = a[:-1]; b[:] = b[::-1] + b; A[1:, 1:] += A[:-1, :-1]",
        "a /= a[2]; b -= b.mean(); A[0], A[1] = A[1].copy(), A[0].copy(); A[:, 0].fill(7); n[n > 2] = 0",
        "t = a * 2; v = t[2:]; v[0] = 5; a[:] = 0; return t, v.sum(), a",
        "for i in range(len(A)):\n        A[i, :] = A[i, :] * 2 + b; A[i] -= A[0]; b[:i] += 1",
        "u = a * 1\n    for x in b:\n        u = u[::-1] + x\n        if x > 0:\n            u = u * 2\n    return u",
        "x, y, z = a[:3]; rows, columns = A.shape; return np.array([x, z * rows]) / columns, A.size",
        "t = np.zeros((2, a.size), a.dtype); t[1] = a; t.reshape(-1)[0] = 3; return t, np.ones_like(a * n)",
        "return a[: n[0]].copy(), a[n[1] : n[2] + 3].sum(), (a[n[0] :] * 2).sum()",
    ],
)
def test_against_numpy(rng, body):
    a, b, A = (np.float64(rng.integers(-8, 8, shape)) + 0.5 for shape in (7, 7, (4, 7)))
    as_numpy_does(f"def f(a, b, A, n):\n    {body}", a, b, A, np.int32([3, 1, 4, 1, 5, 0, 2]), rtol=1e-12)


@pytest.mark.parametrize("step", ["1", "-1", "3", "-2", "step"])
def test_every_slice(step):
    kernel = parse(f"""
    def digest(x, start, stop, step):
        total = 0
        for item in x[start:stop:{step}]:
            total = total * 10 + item
        return total, x[start::{step}].sum(), len(x[:stop:{step}])
    """)
    for size, start, stop in itertools.product((0, 1, 5), range(-7, 8), range(-7, 8)):
        x, stride = np.arange(1, size + 1), eval(step, {"step": 2})
        digits = int("".join(map(str, [0, *x[start:stop:stride]])))
        assert kernel(x, start, stop, 2) == (digits, x[start::stride].sum(), len(x[:stop:stride]))


def test_an_index_stays_inside_its_view():
    kernel = parse("def f(x, n):\n    inner = x[1:-1]\n    for i in range(n):\n        inner[i] = -1")
    x = np.arange(5)
    run(kernel, x, 3)
    for call in (kernel, kernel.py_func):
        with pytest.raises(IndexError):
            call(x, 4)
    assert x.tolist() == [0, -1, -1, -1, 4]


def test_an_expression_is_one_loop_without_temporaries():
    kernel = parse("def f(a, b, out):\n    out[1:] = np.exp(a[1:] * b[:-1]) - 4.1 * out[1:]")
    function = kernel.specialize(np.ones(5), np.ones(5), np.ones(5)).function
    assert (len(find(Block, function.body)), function.temporaries) == (1, ())


def test_shapes_broadcast_or_raise_before_anything_is_written():
    text = "def f(A, B, out):\n    out[0, 0] = 5\n    for _ in range(len(out)):\n        out += A * B"
    for shapes in [((3, 4), (3, 4)), ((3, 1), (1, 4)), ((1, 1), (3, 4))]:
        as_numpy_does(text, *(np.arange(np.prod(shape)).reshape(shape) for shape in (*shapes, (3, 4))))
    out = np.zeros((3, 4))
    with pytest.raises(ValueError, match="shapes do not match"):
        parse(text)(np.ones((3, 4)), np.ones((3, 5)), out)
    assert not out.any()


def test_the_largest_of_nothing_is_an_error():
    with pytest.raises(ValueError, match="empty"):
        parse("def f(a):\n    return a[1:].max()")(np.ones(1))


@pytest.mark.parametrize(
    ("body", "advice"),
    [
        ("if a > 0:\n        pass", ".any()"),
        ("a[:2] = a[:3]", "broadcast"),
        ("a[np.zeros((2, 2), int)] = 1", "Write a loop"),
        ("a[a[:, None] > 0] = 1", "same shape"),
        ("a.reshape(2, 4)[0, 0] = 1", "Index a itself"),
        ("b = a if a[0] else -a", "if statement"),
        ("np.argsort(a[:, None])", "np.argsort in a kernel: it takes a vector"),
        ("a.partition(2)", "Write anything else as loops"),
    ],
)
def test_refusals(body, advice):
    assert advice in str(refusal(f"def f(a: ks.float32[8]):\n    {body}"))
