"""An estimate of the memory that a loop touches, at given sizes."""

from collections.abc import Mapping, Sequence
from math import prod

from kscript.analysis.accesses import Access, Uses, uses_by_buffer
from kscript.analysis.regions import extremes
from kscript.analysis.sites import Path, feeding
from kscript.analysis.storage import sharing_depth
from kscript.arith.convert import to_expr, to_poly
from kscript.arith.poly import Poly
from kscript.ir.evaluate import evaluate
from kscript.ir.nodes import Function, Var


def _value(poly: Poly, values: Mapping[Var, int], unknown: int) -> int:
    try:
        return int(evaluate(to_expr(poly), values))
    except KeyError:  # it depends on data
        return unknown


def middle_iteration(path: Path, sizes: Mapping[Var, int]) -> tuple[dict[Var, int], dict[Var, int]]:
    """The sizes with each loop halfway through its range, and the extent of each loop there."""
    values, extents = dict(sizes), {}
    for level in path:
        for var, bounds in level.ranges.items():
            start = _value(bounds[0], values, 0)
            extents[var] = max(_value(bounds[1], values, start + 1) - start, 0)
            values[var] = start + max(extents[var] - 1, 0) // 2
    return values, extents


def _box(access: Access, depth: int, values: Mapping[Var, int], shape: Sequence[int]) -> list[range]:
    box = []
    for index, size in zip(access.over_axes.indices, shape, strict=True):
        span = extremes(index, access, depth)
        low, high = (_value(span[0], values, 0), _value(span[1], values, size - 1)) if span else (0, size - 1)
        box.append(range(max(low, 0), min(high + 1, size)))
    return box


def _cells(uses: Uses, depth: int, sizes: Mapping[Var, int]) -> int:
    """The box around all the accesses, unless they are too few to fill it."""
    shape = [_value(to_poly(size), sizes, 1) for size in uses[0].touch.buffer.shape]
    boxes, counts = [], {}
    for access in uses:
        values, extents = middle_iteration(access.path, sizes)
        boxes.append(_box(access, min(depth, len(access.site.path)), values, shape))
        moving = feeding(access.path, access.indices)
        inner = (var for level in access.path[depth:] if level.index is None for var in level.ranges)
        count = prod(extents[var] for var in inner if var in moving)
        counts[access.indices] = count if access.touch.place.certain else prod(shape)
    sides = (max(side.stop for side in axis) - min(side.start for side in axis) for axis in zip(*boxes, strict=True))
    return min(prod(max(side, 0) for side in sides), sum(counts.values()))


def bytes_touched(function: Function, loop: Var, sizes: Mapping[Var, int]) -> int:
    """By all iterations of `loop`. A temporary that they each reuse counts once. The inits must be hoisted."""
    total = 0
    for buffer, uses in uses_by_buffer(function).items():
        if inside := tuple(use for use in uses if use.site.depth_of(loop) and (use.touch.reads or use.touch.writes)):
            depth = next(n for n, level in enumerate(inside[0].path) if loop in level.ranges)
            total += buffer.dtype.bytes * _cells(inside, max(depth, sharing_depth(function, uses)), sizes)
    return total
