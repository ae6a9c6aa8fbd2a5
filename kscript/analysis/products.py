"""Recognises three loops as a product of two tiles, of a kind that tensor cores can compute."""

from collections.abc import Sequence
from dataclasses import dataclass

from kscript.analysis.sites import Unproved
from kscript.arith.convert import is_pure, to_poly
from kscript.arith.poly import Poly
from kscript.ir.build import is_const
from kscript.ir.dtypes import BFLOAT16, FLOAT16, FLOAT32
from kscript.ir.nodes import Binary, Block, Body, Buffer, Cast, Expr, For, Load, LoopKind, Reduce, Var
from kscript.ir.tensor_cores import TENSOR_INTRINSICS


@dataclass(frozen=True, slots=True)
class Matrix:
    """Two axes of a buffer, from `origin` on."""

    buffer: Buffer
    origin: tuple[Poly, ...]
    axes: tuple[int, int]


@dataclass(frozen=True, slots=True)
class Product:
    """`total[row, column] += left[row, k] * right[column, k]`, where `shape` counts rows, columns and values of k."""

    total: Matrix
    left: Matrix
    right: Matrix
    shape: tuple[int, int, int]


def perfect_nest(outer: For) -> tuple[list[For], Block]:
    loops = [outer]
    while len(loops[-1].body) == 1 and isinstance(loops[-1].body[0], For):
        loops.append(loops[-1].body[0])
    match loops[-1].body:
        case (Block() as block,) if len(loops) == 3 and all(loop.kind is not LoopKind.THREAD for loop in loops):
            return loops, block
    raise Unproved(
        "it must be the first of three loops, over a tile's rows, columns and depth, that hold one block alone",
        hint="Use split and reorder to make those loops innermost.",
    )


def as_matrix(cell: Load, loops: Sequence[Var]) -> Matrix | None:
    """The cell, if each of the two loops steps through one axis of it."""
    origin, axes = list(map(to_poly, cell.indices)), []
    for var in loops:
        moved = [axis for axis, index in enumerate(origin) if var in index.variables]
        if len(moved) != 1 or var in (origin[moved[0]] - Poly.of(var)).variables:
            return None
        origin[moved[0]] -= Poly.of(var)
        axes.append(moved[0])
    return (
        Matrix(cell.buffer, tuple(origin), (axes[0], axes[1]))
        if axes[0] != axes[1] and is_pure(*cell.indices)
        else None
    )


def _narrow(value: Expr) -> Expr:
    return value.value if isinstance(value, Cast) and value.dtype is FLOAT32 else value


def factors_of(body: Body) -> tuple[Load, Load, Load] | None:
    """The cell and the factors of a sum of products of 16-bit floats."""
    match body:
        case (Reduce("add", (cell,), (value,), False),):
            match _narrow(value):
                case Binary("mul", left, right):
                    one, other = _narrow(left), _narrow(right)
                    if isinstance(one, Load) and isinstance(other, Load) and one.dtype is other.dtype:
                        return (cell, one, other) if one.dtype in (FLOAT16, BFLOAT16) else None
    return None


def find_product(loops: Sequence[For], body: Body, intrinsic: str) -> Product:
    """`body` is that of the block, in terms of the loops."""
    if (found := factors_of(body)) is None:
        raise Unproved("its block must be `C[...] += A[...] * B[...]`, with both factors float16 or both bfloat16")
    cell, *factors = found
    if cell.dtype is not FLOAT32 or cell.buffer.scope != "local":
        raise Unproved("the sums must be in a local float32 buffer", cell.span, hint='Use cache_write(..., "local").')
    if far := [factor for factor in factors if factor.buffer.scope != "shared"]:
        raise Unproved(f"{far[0].buffer.name} is not shared", far[0].span, hint='Use cache_read(..., "shared").')

    def place_in_total(loop: For) -> int:
        return next(
            (n for n, index in enumerate(cell.indices) if loop.var in to_poly(index).variables), len(cell.indices)
        )

    row, column, depth = ordered = sorted(loops, key=place_in_total)
    total = as_matrix(cell, (row.var, column.var))
    for one, other in (factors, factors[::-1]):
        left, right = as_matrix(one, (row.var, depth.var)), as_matrix(other, (column.var, depth.var))
        if total and left and right and all(is_const(loop.start, 0) for loop in loops):
            origins = (index for matrix in (total, left, right) for index in matrix.origin)
            if all(index.variables.isdisjoint(loop.var for loop in loops) for index in origins):
                return Product(total, left, right, _shape(ordered, intrinsic))
    raise Unproved("each loop must step by 1 through one axis of two of the three buffers", cell.span)


def _shape(loops: Sequence[For], intrinsic: str) -> tuple[int, int, int]:
    rows, columns, depth = extents = [to_poly(loop.stop).constant or 0 for loop in loops]
    for loop, extent, unit in zip(loops, extents, TENSOR_INTRINSICS[intrinsic].shape, strict=True):
        if extent <= 0 or extent % unit:
            raise Unproved(f"{intrinsic} needs the extent of loop {loop.name} to be a multiple of {unit}")
    return rows, columns, depth
