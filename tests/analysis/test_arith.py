"""The index simplifier, the interval prover and the solver, against evaluation at every point."""

from itertools import product

from hypothesis import given, settings
from hypothesis import strategies as st

from kscript.arith.convert import to_expr, to_poly
from kscript.arith.intervals import Context
from kscript.arith.poly import Poly
from kscript.arith.sets import follows
from kscript.arith.simplify import simplify_condition, simplify_index
from kscript.arith.solve import solve
from kscript.ir.evaluate import evaluate
from kscript.ir.nodes import Binary, Compare, Const, Select, Var

N, I, J = Var("N", role="size"), Var("i"), Var("j")  # noqa: E741
CONTEXT = Context().with_range(I, Poly.of(0), Poly.of(N)).with_range(J, Poly.of(-1), Poly.of(3))
POINTS = [{N: n, I: i, J: j} for n in (1, 2, 3, 7) for i, j in product(range(n), range(-1, 3))]
QUICK = settings(max_examples=300, derandomize=True, deadline=None, database=None)

constants = st.integers(-5, 9).map(Const)
comparisons = st.sampled_from(["lt", "le", "gt", "ge", "eq", "ne"])
indices = st.recursive(
    st.sampled_from([N, I, J]) | constants,
    lambda inner: st.one_of(
        st.builds(Binary, st.sampled_from(["add", "sub", "mul", "floordiv", "mod", "min", "max"]), inner, inner),
        st.builds(Binary, st.sampled_from(["mul", "floordiv", "mod"]), inner, constants),
        st.builds(Select, st.builds(Compare, comparisons, inner, inner), inner, inner),
    ),
    max_leaves=8,
)


def values(expr):
    return [evaluate(expr, point) for point in POINTS]


@QUICK
@given(indices)
def test_simplifying_keeps_the_value(index):
    assert values(simplify_index(index, CONTEXT)) == values(index)


@QUICK
@given(st.builds(Compare, comparisons, indices, indices))
def test_simplifying_keeps_the_truth(condition):
    assert values(simplify_condition(condition, CONTEXT)) == values(condition)


@QUICK
@given(indices)
def test_only_true_claims_are_proved(index):
    lowest = min(values(index))
    assert not CONTEXT.proves(to_poly(index) - lowest - 1)
    assert not follows(to_poly(index) - lowest - 1, CONTEXT)


@QUICK
@given(indices)
def test_bounds_hold(index):
    for bound, sign in ((CONTEXT.upper, 1), (CONTEXT.lower, -1)):
        if (limit := bound(to_poly(index), [I, J])) is not None:
            assert limit.variables <= {N}
            assert all(
                sign * (end - value) >= 0 for end, value in zip(values(to_expr(limit)), values(index), strict=True)
            )


@QUICK
@given(st.lists(indices, min_size=1, max_size=3))
def test_solutions_recover_the_variables(cell):
    results = [Var(f"r{n}") for n in range(len(cell))]
    solved = solve([(to_poly(index), Poly.of(r)) for index, r in zip(cell, results, strict=True)], [I, J], CONTEXT)
    for point in POINTS:
        known = {N: point[N]} | {r: evaluate(index, point) for index, r in zip(cell, results, strict=True)}
        assert all(evaluate(to_expr(value), known) == point[var] for var, value in solved.items())


def test_usual_facts_are_proved_and_usual_indices_solved():
    n, i, j = map(Poly.of, (N, I, J))
    assert CONTEXT.proves(n * 4 - 1 - (i * 4 + j + 1), (n + 7) // 8 - 1 - i // 8, n * n - 1 - (i * n + i))
    assert solve([(i * 4 + j, Poly.of(Var("r")))], [I, J], CONTEXT).keys() == {I, J}
    assert solve([(i // 4, Poly.of(Var("r"))), (i % 4, Poly.of(Var("s")))], [I], CONTEXT).keys() == {I}
    assert not solve([(i * 3 + j, Poly.of(Var("r")))], [I, J], CONTEXT)
