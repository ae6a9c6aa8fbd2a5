"""What the loops of one row of attention compute, found by running them on formulas instead of numbers."""

from dataclasses import dataclass, field

from kscript.analysis.sites import Unproved
from kscript.arith.convert import to_poly
from kscript.arith.poly import Poly
from kscript.ir.build import cast, is_const
from kscript.ir.dtypes import FLOAT32
from kscript.ir.equality import equal
from kscript.ir.launches import host_can_evaluate
from kscript.ir.nodes import (
    Binary,
    Block,
    Body,
    Buffer,
    Call,
    Cast,
    Const,
    Expr,
    For,
    If,
    Load,
    Reduce,
    Select,
    Store,
    Var,
)
from kscript.ir.traverse import bottom_up, reads_memory, subexpressions, substitution, variables, written_buffers
from kscript.lower.gpu.leaves import Path, below, leaves, loops_in
from kscript.lower.queries import allocated, uses

KEY, DEPTH, COLUMN = Var("key"), Var("depth"), Var("column")
# The four reductions. DOT is that of the key KEY, and MIX that of the column COLUMN.
DOT, TOP, TOTAL, MIX = _RESULTS = [Var(name, FLOAT32) for name in ("dot", "top", "total", "mix")]
_CELL = Var("cell")
_HINT = "It needs the dot products of a query with 16-bit keys, their softmax in float32, and a weighted sum of values."


@dataclass(frozen=True, slots=True)
class Reduction:
    """Of `value` over `range(extent)`. `width` counts the results, where there are several."""

    reducer: str
    start: Const
    value: Expr
    extent: Poly
    width: Poly | None


@dataclass(frozen=True, slots=True)
class Attention:
    """For each iteration of `loops`, the last of which picks the query.

    `query`, `key` and `value` are 16-bit elements. `weight` is `exp(score - TOP)`, where the score is what `top`
    reduces. `mix` may round it to 16 bits, and may divide it by TOTAL. `stores` are for COLUMN, if they mention it.
    """

    loops: tuple[For, ...]
    dot: Reduction
    top: Reduction
    total: Reduction
    mix: Reduction
    query: Expr
    key: Expr
    value: Expr
    weight: Expr
    is_rounded: bool
    is_normalised: bool
    stores: tuple[Store, ...]


def _require(holds: object, problem: str) -> None:
    if not holds:
        raise Unproved(problem, hint=_HINT)


@dataclass(frozen=True, slots=True)
class _Contents:
    """The cells at `indices` hold `value`, for `_CELL` in `range(extent)`. The results in it are for that cell."""

    indices: tuple[Poly, ...]
    extent: Poly | None
    value: Expr
    store: Store


@dataclass(slots=True)
class _Row:
    """Inside, a DOT or a MIX is a load from its entry in `vectors`, so that it keeps its index."""

    body: Body
    contents: dict[Buffer, _Contents] = field(default_factory=dict)
    reductions: dict[Var, Reduction] = field(default_factory=dict)
    vectors: dict[Var, Buffer] = field(default_factory=lambda: {v: Buffer(v.name, FLOAT32, ()) for v in (DOT, MIX)})

    def run(self, block: Block, path: Path) -> None:
        _require(not block.guard and all(is_const(lp.start, 0) for lp in loops_in(path)), "its loops are not whole")
        match block.body:
            case (If(condition, (Store() as one,), (Store() as other,)),):
                _require(equal(Load(one.buffer, one.indices), Load(other.buffer, other.indices)), "it branches")
                self._assign(one, self._formula(Select(condition, one.value, other.value), path), path)
            case (Store() as store,):
                self._assign(store, self._formula(store.value, path), path)
            case (Reduce(reducer, (cell,), (value,), False),):
                self._reduce(reducer, cell, self._formula(value, path), path)
            case _:
                _require(False, f'block "{block.name}" is not a single assignment')

    def _place(self, cell: Load, path: Path) -> tuple[For | None, tuple[Poly, ...], list[For]]:
        """The loop that picks the cell, its indices in terms of `_CELL`, and the loops that come back to it."""
        loops, used = loops_in(below(path, cell.buffer)), variables(cell)
        picking = [loop for loop in loops if loop.var in used]
        indices = tuple(to_poly(index).substitute({lp.var: Poly.of(_CELL) for lp in picking}) for index in cell.indices)
        _require(len(picking) == indices.count(Poly.of(_CELL)) <= 1, f"{cell.buffer.name} is not a plain vector")
        return (picking[0] if picking else None), indices, [loop for loop in loops if loop not in picking]

    def _read(self, cell: Load, path: Path, own_writes: int = 0) -> Expr:
        (loop, indices, others), known = self._place(cell, path), self.contents.get(cell.buffer)
        for other in others:
            writes = sum(use.writes and use.cell.buffer is cell.buffer for use in uses(other.body))
            _require(writes == own_writes, f"{cell.buffer.name} is used while loop {other.name} changes it")
        is_known = known and (known.indices, known.extent) == (indices, loop and to_poly(loop.stop))
        _require(is_known, f"{cell.buffer.name} is not read over the range that it is written over")
        assert known is not None
        return substitution({_CELL: loop.var})(known.value) if loop else known.value

    def _formula(self, expr: Expr, path: Path) -> Expr:
        written = written_buffers(self.body)
        return bottom_up(lambda e: self._read(e, path) if isinstance(e, Load) and e.buffer in written else e)(expr)

    def _assign(self, store: Store, value: Expr, path: Path, repeats: int = 0) -> None:
        loop, indices, others = self._place(Load(store.buffer, store.indices), path)
        extent, earlier = to_poly(loop.stop) if loop else None, self.contents.get(store.buffer)
        is_whole = earlier is None or (earlier.indices, earlier.extent) == (indices, extent)
        _require(len(others) == repeats and is_whole, f"{store.buffer.name} is not written once for each cell")
        rename = substitution({loop.var: _CELL} if loop else {})
        store = Store(store.buffer, tuple(map(rename, store.indices)), store.value, store.span)
        self.contents[store.buffer] = _Contents(indices, extent, rename(value), store)

    def _reduce(self, reducer: str, cell: Load, value: Expr, path: Path) -> None:
        start, reducing = self._read(cell, path, own_writes=1), self._place(cell, path)[2]
        free = [loop for loop in loops_in(path) if loop not in reducing]
        _require(len(reducing) == 1 >= len(free) and isinstance(start, Const), f"{cell.buffer.name} is no such sum")
        assert isinstance(start, Const)
        is_sum = reducer == "add" and start.value == 0 and value.dtype.is_float and value.dtype.bits <= 32
        is_top = reducer in ("max", "greatest") and cell.dtype is value.dtype is FLOAT32 and not free
        _require(is_sum or is_top, f"{cell.buffer.name} is not a maximum or a sum in float32")
        result = TOP if is_top else TOTAL if not free else MIX if TOP in variables(value) else DOT
        roles = (DEPTH, KEY) if result is DOT else (KEY, COLUMN)
        value = self.settled(
            substitution({lp.var: var for lp, var in zip(reducing + free, roles, strict=False)})(value)
        )
        found = Reduction(reducer, start, value, to_poly(reducing[0].stop), to_poly(free[0].stop) if free else None)
        first = self.reductions.setdefault(result, found)
        is_repeat = (first.reducer, first.start.value, first.extent) == (reducer, start.value, found.extent)
        _require(is_repeat and first.width == found.width and equal(first.value, value), "it has too many reductions")
        whole = Load(self.vectors[result], (free[0].var,)) if free else result
        self._assign(Store(cell.buffer, cell.indices, cell, cell.span), cast(whole, cell.dtype), path, repeats=1)

    def settled(self, expr: Expr) -> Expr:
        def rule(node: Expr) -> Expr:
            for result, index in ((DOT, KEY), (MIX, COLUMN)):
                if isinstance(node, Load) and node.buffer is self.vectors[result]:
                    _require(node.indices[0] is index, "its sums are used in other loops")
                    return result
            return node

        return bottom_up(rule)(expr)


def _factors(expr: Expr, sign: int = 1, is_rounded: bool = False) -> list[tuple[Expr, int, bool]]:
    """Each factor with its power, and whether it passes through 16 bits. A 16-bit input stays whole."""
    is_narrow = expr.dtype.bits == 16
    if is_narrow and variables(expr).isdisjoint(_RESULTS):
        return [(expr, sign, False)]
    if isinstance(expr, Cast) and expr.value.dtype.is_float and expr.value.dtype.bits <= 32 >= expr.dtype.bits:
        return _factors(expr.value, sign, is_rounded or is_narrow) if expr.dtype.is_float else [(expr, sign, False)]
    if isinstance(expr, Binary) and expr.op in ("mul", "div"):
        return _factors(expr.left, sign, is_rounded) + _factors(
            expr.right, sign if expr.op == "mul" else -sign, is_rounded
        )
    return [] if is_const(expr, 1) else [(expr, sign, is_rounded)]


def _inputs(expr: Expr) -> list[Expr]:
    return [each for each, power, _ in _factors(expr) if power == 1 and each.dtype.bits == 16 and each.dtype.is_float]


def _chain(outer: For) -> list[For]:
    loops = [outer]
    while not loops[-1].intrinsic:
        (inner, *rest) = loops[-1].body
        _require(isinstance(inner, For) and not rest, "the loops around it hold other statements too")
        assert isinstance(inner, For)
        loops.append(inner)
    bounds = [loop.stop for loop in loops]
    is_box = host_can_evaluate(*bounds) and all(var.role != "index" for var in variables(*bounds))
    _require(is_box and all(is_const(loop.start, 0) for loop in loops), "its rows do not run from 0 to a size")
    return loops


def _stores(row: _Row, loops: list[For], width: Poly | None) -> list[Store]:
    stores = []
    for buffer in (buffer for buffer in row.contents if buffer not in allocated(row.body)):
        known, rename = row.contents[buffer], substitution({_CELL: COLUMN})
        value = row.settled(rename(known.value))
        is_own = all(Poly.of(loop.var) in known.indices for loop in loops) and known.extent in (None, width)
        _require(is_own and DOT not in variables(value), f"{buffer.name} does not hold one result for each row")
        stores.append(Store(buffer, tuple(map(rename, known.store.indices)), value, known.store.span))
    return stores


def attention_in(outer: For) -> Attention:
    """`outer` is the first of the loops around the marked one, with leaves and allocations inside."""
    loops = _chain(outer)
    row, query_index = _Row(loops[-1].body), loops[-1].var
    cells = [use.cell for use in uses(row.body)]
    _require(not any(reads_memory(*cell.indices) for cell in cells), "its indices depend on data")
    for block, path in leaves(row.body):
        row.run(block, path)
    _require(len(row.reductions) == len(_RESULTS), "it is not attention")
    dot, top, total, mix = (row.reductions[result] for result in _RESULTS)

    _require(dot.width == top.extent == total.extent == mix.extent, "its loops over the keys differ")
    slope, widths = top.extent.linear_in(query_index), (dot.extent, mix.width or Poly.of(0))
    outside = {loop.var for loop in loops}
    is_plain = not top.extent.has_data and all(var.role != "index" or var in outside for var in top.extent.variables)
    _require(is_plain and slope and slope[0].constant is not None, "the number of keys is not linear in the row")
    _require(all(width.is_fixed for width in widths), "the lengths of its vectors vary")

    product = dot.value.value if isinstance(dot.value, Cast) else dot.value
    sides = [product.left, product.right] if isinstance(product, Binary) and product.op == "mul" else []
    operands = [each for side in sides if len(_factors(side)) == 1 for each in _inputs(side)]
    values = [each for each in _inputs(mix.value) if variables(each).isdisjoint(_RESULTS)]
    _require(len(operands) == 2 and len(values) == 1, "its factors are not 16-bit floats")
    (query, key), (value,) = sorted(operands, key=lambda operand: KEY in variables(operand)), values
    _require(query.dtype is key.dtype is value.dtype, "its factors are not all of one type")
    _require(KEY not in variables(query) and query_index not in variables(key, value), "its rows share no keys")
    _require(variables(dot.value).isdisjoint(_RESULTS), "its products depend on its sums")
    _require(variables(top.value).isdisjoint(_RESULTS[1:]), "its scores depend on its sums")

    weight = Call("exp", (Binary("sub", top.value, TOP),), FLOAT32)
    summed, mixed = _factors(total.value), [each for each in _factors(mix.value) if each[0] is not value]
    divisors = [each for each in mixed if each[0] is TOTAL and each[1] == -1][:1]
    mixed = [each for each in mixed if each not in divisors]
    for factors in (summed, mixed):
        _require(len(factors) == 1 == factors[0][1] and equal(factors[0][0], weight), "its weights are no softmax")
    narrow = {node.dtype for node in subexpressions(mix.value) if node.dtype.bits == 16 and TOP in variables(node)}
    is_rounded = mixed[0][2] and narrow == {value.dtype}
    stores = tuple(_stores(row, loops, mix.width))
    return Attention(
        tuple(loops), dot, top, total, mix, query, key, value, summed[0][0], is_rounded, bool(divisors), stores
    )
