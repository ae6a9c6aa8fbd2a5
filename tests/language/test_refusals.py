"""What a kernel cannot hold gets an error at the culprit that says what to write instead."""

import pytest

import kscript as ks
from kscript.ir import limits
from language.support import N, parse, refusal, underlined


def plain(x):
    return x


@ks.inline
def forever(x):
    return forever(x) + 1


@pytest.mark.parametrize(
    ("body", "culprit", "advice"),
    [
        ("y = (v for v in x)", "(v for v in x)", "for loop"),
        ("x[0] = y", "y", "not defined"),
        ("x[0] = ks.sqr(2)", "ks.sqr", "Did you mean sqrt"),
        ("x[0] = ks.Select(True, 1, 2)", "ks.Select", "if_then_else"),
        ("x[0] = plain(1)", "plain(1)", "@ks.inline"),
        ("print(x[0])", "print(x[0])", "cannot print"),
        ("x[N / 2] = 0", "N / 2", "//"),
        ("x[0, 1] = 0", "x[0, 1]", "rank 1"),
        ("x[0] = M", "M", "M: int"),
        ("b[0] = b[0] + 300", "b[0] + 300", "does not fit in uint8"),
        ("x[0] = x[0] << 1", "x[0] << 1", "integers"),
        ("x[:8] = ks.int8(b) ** -1", "ks.int8(b) ** -1", "negative"),
        ("stack = [(1, 2)]\n    stack.pop()", "[(1, 2)]", "y * width + x"),
        ("x[0] = 1j", "1j", "complex"),
        ("x = 1", "x", "x[i] ="),
        ("x[0] + 1", "x[0] + 1", "not used"),
        ("b[8] = 0", "b[8]", "8"),
        ("for i in range(8):\n        b[i + 1] = 0", "b[i + 1]", "8"),
        ("for i in range(8):\n        b[i] = b[i - 1]", "b[i - 1]", "-1"),
        ("t = np.empty(4)\n    x[0] = t[1]", "t[1]", "writ"),
        ("if N > 1:\n        t = x[1:]\n    x[0] = t[0]", "t", "before the branch"),
        ("for i in ks.parallel(N):\n        break", "break", "range"),
        ("for i in range(0, N, 0):\n        pass", "range(0, N, 0)", "zero"),
        ("for i, j in range(N):\n        pass", "i, j", ""),
        ("try:\n        pass\n    except Exception:\n        pass", "try:", "`if`"),
        ("with open('x'):\n        pass", "open('x')", "ks.block"),
        ("ks.where(N > 1)", "ks.where(N > 1)", "with ks.block"),
        ("if N > 1:\n        return 1", "return 1", "Add a return"),
        ("x[0] = (1 +", "(", "not valid Python"),
    ],
)
def test_an_error_points_at_its_cause(body, culprit, advice):
    error = refusal(f"def f(x: ks.float32[N], b: ks.uint8[8]):\n    {body}", plain=plain)
    assert underlined(error) == culprit
    assert advice in error.message + error.hint


def test_an_error_shows_file_line_source_and_caret():
    with pytest.raises(ks.KernelError) as caught:

        @ks.kernel
        def f(größe: ks.float32[N]):
            größe[0] = größe[1] + ks.nothing

    place, carets = str(caught.value).splitlines()[1:3]
    assert place.startswith(f"  test_refusals.py:{caught.value.lineno}")
    assert place[carets.index("^") :] == "ks.nothing"
    assert carets.count("^") == len("ks.nothing")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (f"def f(x: ks.float32[{'1, ' * (limits.MAX_RANK + 1)}]):\n    pass", "axes"),
        ("def f(x: float):\n    return " + " + ".join("x" * 1500), "nests"),
        ("def f(x: float):\n    return " + "(" * 500 + "x" + ")" * 500, "nested"),
        (
            "def f(x: int):\n"
            + "".join(f"{' ' * depth}if x > {depth}:\n" for depth in range(1, 90))
            + " " * 90
            + "pass",
            "nest",
        ),
        ("def f(x: float):\n    return forever(x)", "recursion"),
        ("def f(x: float):\n    return " + "(" * 40 + "x" + ") ** 4" * 40, "nodes"),
        ("def f():\n    return 9 ** 9 ** 9", "64 bits"),
        ("def f(x: ks.float32[N]):\n    for i in ks.unroll(100_000):\n        x[0] = x[0] * 2 + 1", "unroll"),
    ],
    ids=["rank", "expression", "parentheses", "statements", "inlining", "nodes", "constant", "unrolling"],
)
def test_limits(text, message):
    assert message in str(refusal(text, forever=forever))


def test_a_long_expression_within_the_limit_compiles():
    assert parse("def f(x: float):\n    return " + " + ".join("x" * 900))(2.0) == 1800
