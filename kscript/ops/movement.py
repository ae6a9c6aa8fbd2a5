"""Operators that only move elements: views, joins, padding and gathers."""

from collections.abc import Iterator, Sequence
from itertools import accumulate, pairwise

from kscript import te
from kscript.arith.convert import to_expr, to_poly
from kscript.arith.poly import Poly, maximum, minimum
from kscript.ir import promotion
from kscript.ir.dtypes import INT64
from kscript.ir.nodes import Checked, Load, Var
from kscript.ir.traverse import subexpressions
from kscript.ops.array import ORIGIN, Array, Index, Kind, if_all, number, of_tensor, operator, placeholder, to_tensor
from kscript.ops.sizes import Dim, Shape, as_poly, axes_of, broadcast_shapes, is_one, shown, volume
from kscript.te import Formula
from kscript.te.formula import origins_of
from kscript.te.tensor import Stage

Span = tuple[Dim, Dim, int]  # the first index, the count and the step


@operator(Kind.MOVEMENT)
def arange(*, length: Dim) -> Array:
    return Array((length,), INT64, lambda at: number(at[0]).astype(INT64))


@operator(Kind.MOVEMENT)
def size(*, value: Dim) -> Array:
    return Array((), INT64, lambda _: number(as_poly(value)).astype(INT64))


@operator(Kind.MOVEMENT)
def broadcast_to(x: Array, *, shape: Shape) -> Array:
    added = len(shape) - x.ndim
    kept = [not is_one(old) and old == new for old, new in zip(x.shape, shape[max(added, 0) :], strict=False)]
    if added < 0 or not all(keep or old == 1 for keep, old in zip(kept, x.shape, strict=True)):
        raise ValueError(f"cannot broadcast an array of shape {shown(x.shape)} to {shown(shape)}")
    return Array(
        shape, x.dtype, lambda at: x[(i if keep else ORIGIN for i, keep in zip(at[added:], kept, strict=True))]
    )


@operator(Kind.MOVEMENT)
def transpose(x: Array, *, axes: Sequence[int] | None = None) -> Array:
    order = tuple(reversed(range(x.ndim))) if axes is None else axes_of(axes, x.ndim)
    if len(order) != x.ndim:
        raise ValueError(f"the axes {order} do not match an array of rank {x.ndim}")
    return Array((x.shape[axis] for axis in order), x.dtype, lambda at: x[(at[order.index(n)] for n in range(x.ndim))])


def _reshape_groups(old: Shape, new: Shape) -> Iterator[tuple[range, range]]:
    """The shortest runs of axes on the two sides that hold the same elements."""
    old_ends, new_ends = (
        {total: end for end, total in enumerate(accumulate(map(as_poly, shape), Poly.__mul__), 1)}
        for shape in (old, new)
    )
    cuts = [(0, 0), *((end, new_ends[total]) for total, end in old_ends.items() if total in new_ends)]
    for (old_start, new_start), (old_stop, new_stop) in pairwise([*cuts, (len(old), len(new))]):
        yield range(old_start, old_stop), range(new_start, new_stop)


def merges_axes(old: Shape, new: Shape) -> bool:
    """Whether reading through this reshape takes divisions."""
    return any(sum(not is_one(old[axis]) for axis in axes) > 1 for axes, _ in _reshape_groups(old, new))


@operator(Kind.MOVEMENT)
def reshape(x: Array, *, shape: Shape) -> Array:
    if volume(shape) != volume(x.shape):
        raise ValueError(f"cannot reshape an array of shape {shown(x.shape)} into shape {shown(shape)}")
    groups = list(_reshape_groups(x.shape, shape))

    def element(at: Index) -> Formula:
        index = [ORIGIN] * x.ndim
        for old_axes, new_axes in groups:
            rank = sum((at[axis] * as_poly(volume(shape[axis + 1 : new_axes.stop])) for axis in new_axes), ORIGIN)
            long_axes = [axis for axis in old_axes if not is_one(x.shape[axis])]
            for axis in reversed(long_axes):
                index[axis] = rank if axis == long_axes[0] else rank % as_poly(x.shape[axis])
                rank //= as_poly(x.shape[axis])
        return x[index]

    return Array(shape, x.dtype, element)


@operator(Kind.MOVEMENT)
def slice(x: Array, *, spans: Sequence[Span]) -> Array:
    def element(at: Index) -> Formula:
        return x[(i * step + as_poly(first) for i, (first, _, step) in zip(at, spans, strict=True))]

    return Array((count for _, count, _ in spans), x.dtype, element)


@operator(Kind.MOVEMENT)
def windows(x: Array, *, window: Shape, strides: Sequence[int], dilations: Sequence[int]) -> Array:
    """The axes of the window's places, followed by those within it."""
    axes = list(zip(x.shape, window, strides, dilations, strict=True))
    counts = [(length - (extent - 1) * gap - 1) // stride + 1 for length, extent, stride, gap in axes]
    if any(count < 0 for count in counts):
        raise ValueError(f"a window of shape {shown(window)} does not fit in an array of shape {shown(x.shape)}")

    def element(at: Index) -> Formula:
        return x[(at[axis] * strides[axis] + at[x.ndim + axis] * dilations[axis] for axis in range(x.ndim))]

    return Array((*counts, *window), x.dtype, element)


def _replaced(index: Index, axis: int, place: Poly) -> Index:
    return (*index[:axis], place, *index[axis + 1 :])


@operator(Kind.PIECEWISE)
def concatenate(*parts: Array, axis: int) -> Array:
    first = parts[0]
    for part in parts:
        if part.ndim != first.ndim or any(part.shape[n] != first.shape[n] for n in range(first.ndim) if n != axis):
            raise ValueError(f"cannot join shapes {shown(first.shape)} and {shown(part.shape)} along axis {axis}")
    filled = [part for part in parts if as_poly(part.shape[axis]) != 0] or [first]
    starts: list[Dim] = [0, *accumulate(part.shape[axis] for part in filled)]

    def search(at: Index, low: int, high: int) -> Formula:
        if high - low == 1:
            return filled[low][_replaced(at, axis, at[axis] - as_poly(starts[low]))]
        middle = (low + high) // 2
        before = as_poly(starts[middle]) - 1 - at[axis]
        return if_all([before], lambda: search(at, low, middle), lambda: search(at, middle, high))

    shape = (*first.shape[:axis], starts[-1], *first.shape[axis + 1 :])
    return Array(shape, first.dtype, lambda at: search(at, 0, len(filled)))


def side_by_side(parts: Sequence[Array], shape: Shape) -> te.Tensor:
    """`concatenate` along the last axis, with loops for each part, so that no vector has to choose between them."""
    joined, start = placeholder(shape, parts[0].dtype, "joined"), ORIGIN
    for part in (part for part in parts if as_poly(part.shape[-1]) != 0):
        stage = to_tensor(part, "part").stage
        assert stage is not None
        (*rows, column), (formula,) = stage.cells[0].indices, stage.formulas
        cell = Load(joined.buffer, (*rows, to_expr(to_poly(column) + start)))
        after_others = Formula(formula.value, {**formula.origins, **({joined.buffer: joined} if joined.stage else {})})
        joined = te.Tensor(joined.buffer, shape, Stage(stage.indices, stage.extents, (cell,), (after_others,)))
        start += as_poly(part.shape[-1])
    return joined


def _within(index: Poly, length: Poly, before: Dim, after: Dim) -> list[Poly]:
    """The facts that keep a padded index in its array. A side without padding needs none."""
    return [fact for fact, width in ((index, before), (length - 1 - index, after)) if as_poly(width) != 0]


def _folded(index: Poly, length: Poly, mode: str, is_near: bool) -> Poly:
    if mode == "edge":
        return minimum(maximum(index, ORIGIN), length - 1)
    if mode == "wrap":
        return index % length
    repeated = int(mode == "symmetric")
    period = (length - 1 + repeated) * 2
    inside = maximum(index, -index - repeated) if is_near else index % period
    return minimum(inside, period - repeated - inside)


@operator(Kind.PIECEWISE)
def pad(x: Array, fill: Array, *, widths: Sequence[tuple[Dim, Dim]], mode: str = "constant") -> Array:
    """`mode` is one of numpy's: constant, edge, reflect, symmetric or wrap."""
    axes = list(zip(x.shape, widths, strict=True))
    padded = [as_poly(before + after) != 0 for before, after in widths]
    if mode != "constant" and any(grows and length < 1 for length, grows in zip(x.shape, padded, strict=True)):
        raise ValueError(f"cannot extend an empty axis in the mode {mode!r}")
    near = [mode in ("reflect", "symmetric") and length > max(width) for length, width in axes]

    def element(at: Index) -> Formula:
        index = [place - as_poly(before) for place, (before, _) in zip(at, widths, strict=True)]
        if mode != "constant":
            places = zip(index, x.shape, padded, near, strict=True)
            return x[(_folded(i, as_poly(n), mode, is_near) if grows else i for i, n, grows, is_near in places)]
        if as_poly(volume(x.shape)) == 0:
            return fill[()]
        facts = (fact for i, (n, width) in zip(index, axes, strict=True) for fact in _within(i, as_poly(n), *width))
        return if_all(facts, lambda: x[index], lambda: fill[()])

    return Array((before + length + after for length, (before, after) in axes), x.dtype, element)


@operator(Kind.PIECEWISE)
def assign(x: Array, part: Array, *, spans: Sequence[Span]) -> Array:
    """`x` with `part` in place of its slice by `spans`."""

    def element(at: Index) -> Formula:
        facts, index = [], []
        for place, length, (first, count, step) in zip(at, x.shape, spans, strict=True):
            distance = (place - as_poly(first)) * (1 if step > 0 else -1)
            index.append(distance // abs(step))
            if as_poly(count) != as_poly(length):
                facts += [distance, as_poly(count) - 1 - index[-1], -(distance % abs(step))]
        return if_all(facts, lambda: part[index], lambda: x[at])

    return Array(x.shape, x.dtype, element)


def _read_at(x: Array, index: Sequence[Poly | Formula]) -> Formula:
    """The element at an index with some places that come from data, and are checked."""

    def checked(place: Formula, axis: int) -> Poly:
        value, length = promotion.index(place.value, "an index"), to_expr(as_poly(x.shape[axis]))
        return to_poly(Checked(value, length, True, f"axis {axis}"))

    data = {axis: place for axis, place in enumerate(index) if isinstance(place, Formula)}
    places = [place if isinstance(place, Poly) else checked(place, axis) for axis, place in enumerate(index)]
    element = x[places]
    used = set(subexpressions(element.value.expr))
    for unused in (places[axis] for axis in data if to_expr(places[axis]) not in used):
        # A value that is the same all along the axis has dropped its index, which must be checked all the same.
        element = te.if_then_else(number(unused) >= 0, element, te.const(0, x.dtype))
    return Formula(element.value, origins_of(element, *data.values()))


@operator(Kind.GATHER)
def take(x: Array, *indices: Array, axis: int) -> Array:
    """numpy's indexing with integer arrays, on the axes from `axis` on."""
    shape = broadcast_shapes(*(index.shape for index in indices))
    spread, stop = [broadcast_to(index, shape=shape) for index in indices], axis + len(shape)

    def element(at: Index) -> Formula:
        return _read_at(x, [*at[:axis], *(index[at[axis:stop]] for index in spread), *at[stop:]])

    return Array((*x.shape[:axis], *shape, *x.shape[axis + len(indices) :]), x.dtype, element)


@operator(Kind.WINDOW)
def scatter(x: Array, updates: Array, *indices: Array, axis: int, op: str | None = None) -> Array:
    """`x` with `updates` in the cells that `take` would read, in order. `op` combines them with what is there."""
    copied = to_tensor(x, "scattered")
    cells = take(of_tensor(copied), *indices, axis=axis)
    places = tuple(Var(f"i{n}") for n in range(cells.ndim))
    cell, update = (array[map(Poly.of, places)] for array in (cells, updates))
    assert isinstance(cell.value.expr, Load)
    formula = Formula((update if op is None else te.call(op, cell, update)).value, origins_of(cell, update))
    stage = Stage(places, tuple(to_expr(as_poly(size)) for size in cells.shape), (cell.value.expr,), (formula,))
    return of_tensor(te.Tensor(copied.buffer, x.shape, stage))


@operator(Kind.GATHER)
def take_along_axis(x: Array, indices: Array, *, axis: int) -> Array:
    if x.ndim != indices.ndim:
        raise ValueError("`indices` and `arr` must have the same number of dimensions")
    shape = broadcast_shapes((*x.shape[:axis], 1, *x.shape[axis + 1 :]), indices.shape)
    source = broadcast_to(x, shape=(*shape[:axis], x.shape[axis], *shape[axis + 1 :]))
    spread = broadcast_to(indices, shape=shape)
    return Array(shape, x.dtype, lambda at: _read_at(source, [*at[:axis], spread[at], *at[axis + 1 :]]))
