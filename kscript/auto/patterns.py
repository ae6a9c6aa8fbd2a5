"""How accesses move through memory as a loop advances, and what a block costs."""

from functools import lru_cache
from math import prod

from kscript.analysis.accesses import Access
from kscript.analysis.regions import unclamped
from kscript.analysis.sites import CACHE_SIZE
from kscript.arith.convert import is_pure, to_poly
from kscript.arith.poly import Factor, Poly, product
from kscript.ir.dtypes import INT64
from kscript.ir.intrinsics import MATH
from kscript.ir.nodes import Binary, Body, Buffer, Call, Const, Expr, For, Var, While
from kscript.ir.traverse import bodies, expressions, subexpressions

USUAL_EXTENT = 64  # stands for a length that is not known
SCATTERED = 8  # the cost of a vector access lane by lane, against 1 for a contiguous one
_SHUFFLED_STRIDE = 4
_MATH_OPERATIONS = 20
_DIVISION_OPERATIONS = 6


def _strides(buffer: Buffer) -> list[Poly]:
    if buffer.strides is not None:
        return [to_poly(stride) for stride in buffer.strides]
    return [product([to_poly(length) for length in buffer.shape[axis + 1 :]]) for axis in range(len(buffer.shape))]


def mentions(access: Access, var: Var) -> bool:
    return any(var in index.variables for index in access.indices)


@lru_cache(4 * CACHE_SIZE)
def step(access: Access, var: Var) -> Poly | None:
    """How many elements further the access is in the next iteration of `var`; None if that varies."""
    total = Poly.of(0)
    for index, stride in zip(access.indices, _strides(access.touch.buffer), strict=True):
        linear = unclamped(index).linear_in(var)
        if linear is None:
            return None
        total += linear[0] * stride
    return total


def is_window(index: Poly) -> bool:
    """Whether two loops slide over the same cells, as in `i + r`, and unlike `i * N + j`."""
    steps = [term for term in index.terms if len(term) == 1 and isinstance(term[0], Var) and term[0].role == "index"]
    return sum(abs(index.terms[term]) < SCATTERED for term in steps) > 1


def is_contiguous(access: Access, var: Var) -> bool:
    return step(access, var) in (1, -1)


@lru_cache(CACHE_SIZE)
def _usual_strides(buffer: Buffer) -> dict[Factor, int]:
    """Guesses for the strides that only a call knows: they grow away from a contiguous axis, or else from the last."""
    strides = _strides(buffer) if buffer.strides else []
    is_dense = [stride in (1, -1) for stride in strides]
    unknown = [stride.factor for stride in (strides if is_dense[:1] == [True] else strides[::-1]) if stride.factor]
    least = USUAL_EXTENT if any(is_dense) else _SHUFFLED_STRIDE
    return {factor: least * USUAL_EXTENT**rank for rank, factor in enumerate(unknown)}


def distance(access: Access, var: Var) -> float:
    """The size of `step`, with usual values for sizes and strides."""
    moved, usual = step(access, var), _usual_strides(access.touch.buffer)
    if moved is None:
        return USUAL_EXTENT
    return sum(abs(scale) * prod(usual.get(each, USUAL_EXTENT) for each in term) for term, scale in moved.terms.items())


def lane_cost(access: Access, var: Var) -> int:
    """The cost of the access when `var` runs across the lanes of a vector."""
    if step(access, var) is not None:
        return int(stride) if (stride := distance(access, var)) <= _SHUFFLED_STRIDE else SCATTERED
    from_data = access.indices[-1].part_with(())
    return SCATTERED if any(var in index.variables for index in (*access.indices[:-1], from_data)) else _SHUFFLED_STRIDE


def is_costly(expr: Expr) -> bool:
    return expr.dtype.is_float and _weight(expr) >= _DIVISION_OPERATIONS


def _weight(expr: Expr) -> int:
    if isinstance(expr, Call):
        return _MATH_OPERATIONS if expr.name in MATH else _DIVISION_OPERATIONS if expr.name == "sqrt" else 1
    if isinstance(expr, Binary) and expr.op in ("div", "floordiv", "mod"):
        return _DIVISION_OPERATIONS
    return 0 if isinstance(expr, (Var, Const)) else 1


@lru_cache(CACHE_SIZE)
def operations(body: Body) -> int:
    """Roughly how many instructions one run of these statements takes. Index arithmetic is free."""
    total = 0
    for stmt in body:
        nodes = list(subexpressions(*expressions(stmt)))
        total += sum(_weight(expr) for expr in nodes if not (isinstance(expr, Binary) and _is_index(expr)))
        repeats = 1
        if isinstance(stmt, (For, While)):
            extent = (to_poly(stmt.stop) - to_poly(stmt.start)).constant if isinstance(stmt, For) else None
            repeats = USUAL_EXTENT if extent is None else max(extent, 0)
        total += repeats * sum(map(operations, bodies(stmt)))
    return total


def _is_index(expr: Binary) -> bool:
    return expr.dtype is INT64 and expr.op in ("add", "sub", "mul") and is_pure(expr)
