"""Names whose meaning depends on the path taken: arrays that are swapped or replaced, and locals that may be unset."""

import random
import textwrap

import numpy as np
import pytest

import kscript as ks
from language.support import as_numpy_does, assert_same, parse, refusal, run

BODIES = {
    "swap": """
        u, v = a.copy(), np.zeros_like(a)
        for _ in range(n):
            v[1:] = u[1:] + u[:-1]
            u, v = v, u
        return u, v""",
    "parameter": """
        for _ in range(n):
            a = a[::-1] * 2 + 1
        return a""",
    "fresh": """
        for _ in range(n):
            new = np.zeros_like(a)
            new[1:] = a[:-1] + 1
            a = new
        return a""",
    "previous": """
        u, change = a + 1, np.int64(0)
        for _ in range(n):
            before = u
            u = u // 2
            change = np.abs(u - before).sum()
        return change""",
    "branch": """
        if n:
            b = a * 2
        else:
            b = np.ones(len(a), a.dtype)
        b[0] = 7
        return b""",
    "early return": """
        if n == 0:
            return np.zeros(0, a.dtype), -1
        return a[a > 2], n""",
    "lists": """
        level = [1]
        for _ in range(n):
            following = []
            for node in level:
                following.extend((2 * node, 2 * node + 1))
            level = following
        return np.array(level)""",
}


@pytest.mark.parametrize("name", BODIES)
def test_as_in_python(name):
    for n in (0, 3):
        as_numpy_does("def f(a, n):" + BODIES[name], np.arange(5) ** 2, n)


@pytest.mark.parametrize(
    ("body", "problem"),
    [
        ("for _ in range(n):\n        a[0] += 1\n        a = a * 2", "is an argument, and a is written"),
        ("u = a * 2; v = a * 3\n    if n:\n        u = v\n    u[0] = 1\n    return v", "another name"),
        ("u = a * 2\n    for x in u:\n        u = u + x", "still needs"),
        ("u = a * 2\n    for _ in range(n):\n        u = u / 2", "on another path it is an array of rank 1 of int64"),
        ("if n:\n        return np.ones((1, 1))\n    return np.ones((n, n))", "shape of the result"),
        ("for _ in range(n):\n        a = a[1:]", "must keep its shape"),
        ("t = 1\n    if n:\n        t = a\n    return t", "depends on the path"),
    ],
)
def test_a_copy_that_python_could_tell_is_refused(body, problem):
    assert problem in str(refusal(f"def f(a: ks.int64[N], n: int):\n    {body}"))


def test_a_name_keeps_its_shape():
    kernel = parse("def f(a, n):\n    for _ in range(n):\n        a = a[::2]\n    return a")
    with pytest.raises(ValueError, match="must keep its shape"):
        kernel(np.ones(3), 1)


def test_a_local_that_may_be_unassigned():
    @ks.kernel
    def last_positive(x):
        for i in range(len(x)):
            if x[i] > 0:
                found = i
        return found, i

    assert run(last_positive, np.array([1, 5, -2])) == (1, 2)
    for function in (last_positive, last_positive.py_func):
        with pytest.raises(UnboundLocalError, match="found"):
            function(np.array([-1]))


def random_statement(rng, depth):
    x, y, z = (rng.choice("auvvww") for _ in range(3))
    if depth and rng.random() < 0.3:
        head = rng.choice(["for _ in range(n):", "if n > 1:", f"if {x}[0] % 2:", f"for e in {x}:"])
        body = "\n".join(random_statement(rng, depth - 1) for _ in range(rng.randint(1, 3)))
        return f"{head}\n{textwrap.indent(body, '    ')}"
    value = rng.choice([y, f"{y} * 2 + {z}", f"{y}.copy()", f"{y}[::-1]"])
    return rng.choice([f"{x} = {value}", f"{x}, {y} = {value}, {x}", f"{x} = {z} = {value}", f"{x}[1] += {y}[2]"])


def test_random_aliasing_is_right_or_refused():
    """The printed kernel has every copy written out, so running it shows what the compiled one does."""
    rng, accepted = random.Random(0), 0
    for _ in range(60):
        lines = ["u, v, w = a + 1, a * 3, -a", *(random_statement(rng, 2) for _ in range(3)), "return v * 7 + w"]
        text = "def f(a: ks.int64[3], n: int):\n" + textwrap.indent("\n".join(lines), "    ")
        try:
            printed = ks.parse(text).script()
        except ks.KernelError:
            continue
        exec(text, scope := {"ks": ks})
        translated, accepted = ks.parse(printed).py_func, accepted + 1
        for n in range(3):
            ours, theirs = np.array([1, 20, 301]), np.array([1, 20, 301])
            assert_same((translated(ours, n), ours), (scope["f"](theirs, n), theirs))
    assert accepted > 30
