"""The launch: a block takes 128 queries through tiles of keys, and rescales its sums as the maximum grows."""

import math
from dataclasses import replace

from kscript.analysis.products import Matrix, Product
from kscript.analysis.sites import Unproved
from kscript.arith.convert import to_expr, to_poly
from kscript.arith.poly import Poly, ceil_div, maximum, minimum
from kscript.errors import ScheduleError
from kscript.ir.build import ZERO, all_of, cast, number
from kscript.ir.dtypes import FLOAT16, FLOAT32, UINT32
from kscript.ir.launches import WARP
from kscript.ir.nodes import (
    Binary,
    Body,
    Buffer,
    Call,
    Compare,
    Const,
    Effect,
    Expr,
    For,
    If,
    Load,
    LoopKind,
    Reduce,
    Select,
    Stmt,
    Store,
    Var,
)
from kscript.ir.tensor_cores import ATTENTION, ATTENTION_DEPTH, TENSOR_INTRINSICS, best_product
from kscript.ir.traverse import bottom_up, substitution
from kscript.lower.gpu.attention.formulas import COLUMN, DEPTH, DOT, KEY, Attention, attention_in
from kscript.lower.gpu.attention.rows import CELL, HALF, PIECE, Rows, assign, below, each_cell, registers
from kscript.lower.gpu.barriers import BARRIER
from kscript.lower.gpu.fragments import Fragment, unrolled
from kscript.lower.gpu.leaves import allocating
from kscript.lower.gpu.swizzle import CHUNK, WIDEST_PANEL, Swizzled
from kscript.lower.gpu.tensorize import check_target, fence_tiles, multiply
from kscript.lower.gpu.threads import LANES, Threads
from kscript.lower.scopes import Scope
from kscript.lower.simplify import simplify
from kscript.target import Target

_THREADS, (_QUERIES, _KEYS, _STEP) = TENSOR_INTRINSICS[ATTENTION].threads, TENSOR_INTRINSICS[ATTENTION].shape
_LOWEST = -(2.0**128 - 2.0**104)  # A maximum of -inf would make NaN of the weights of masked keys.
_LOG2_E = Const(1.4426950216293335, FLOAT32)
_HEADROOM = 2.0**14  # keeps the small parts of a weight clear of float16's subnormals


def attention_launch(outer: For, scope: Scope, target: Target, fastmath: bool) -> Stmt:
    try:
        check_target(ATTENTION, target)
        return _Launch(attention_in(outer), scope, best_product(target), fastmath).built()
    except Unproved as reason:
        problem = f"cannot tensorize the loops from {outer.name} on as attention: {reason.message}."
        raise ScheduleError(problem, outer.span, hint=reason.hint) from None


def _room_for(length: Poly, unit: int, scope: Scope) -> int:
    return next((n for n in range(unit, ATTENTION_DEPTH, unit) if scope.proves(-length + n)), ATTENTION_DEPTH)


def _thread_loop(name: str, extent: Poly | int, axis: str) -> For:
    return For(
        Var(name), ZERO, Const(extent) if isinstance(extent, int) else to_expr(extent), (), LoopKind.THREAD, axis
    )


def _quick_exp(cell: Load, value: Expr) -> Effect:
    return Effect("quick_exp2", (cell,), (Binary("mul", value, _LOG2_E),))


class _Launch:
    """A weight that the kernel does not round is multiplied in several 16-bit `parts`, which add up to it."""

    def __init__(self, attention: Attention, scope: Scope, intrinsic: str, fastmath: bool) -> None:
        self._attention, self._intrinsic, self._dtype = attention, intrinsic, attention.value.dtype
        self._parts = 1 if attention.is_rounded else (2 if self._dtype is FLOAT16 else 3) - fastmath
        self._scale = _HEADROOM if self._dtype is FLOAT16 and not attention.is_rounded else 1.0
        self._keys = 2 * _KEYS if intrinsic == "wgmma" and self._parts == 1 else _KEYS
        *batches, queries = attention.loops
        count, width = to_poly(queries.stop), attention.mix.width or Poly.of(0)
        self._depth, columns = _room_for(attention.dot.extent, _STEP, scope), _room_for(width, WIDEST_PANEL, scope)

        lanes, row_tiles = TENSOR_INTRINSICS[intrinsic].threads, ceil_div(count, _QUERIES)
        column_tiles = 1 if scope.proves(-width + columns) else maximum(ceil_div(width, columns), Poly.of(1))
        own = [
            _thread_loop("column_tile", column_tiles, "blockIdx.x"),
            _thread_loop("row_tile", row_tiles, "blockIdx.x"),
            _thread_loop("worker", _THREADS // lanes, "threadIdx.y"),
            _thread_loop("lane", lanes, LANES),
        ]
        outer = tuple(replace(loop, kind=LoopKind.THREAD, thread_axis="blockIdx.x") for loop in batches)
        inner = {loop.thread_axis: loop for loop in own[1:]}
        self._threads = Threads(inner, scope.within([*outer, *own]), (*outer, own[0]))
        column_tile, row_tile, self._worker, self._lane = (Poly.of(loop.var) for loop in own)
        self._thread = self._worker * lanes + self._lane

        # The last rows go first, since under a causal mask they have the most keys.
        self._first_row, self._first_column = (row_tiles - 1 - row_tile) * _QUERIES, column_tile * columns
        row = self._first_row + self._thread // WARP * 16 + Poly.of(HALF) * 8 + self._lane % WARP // 4
        self._column = Poly.of(PIECE) * 8 + self._lane % 4 * 2 + Poly.of(CELL)
        self._rows = Rows(attention, row, self._first_column + self._column, columns, count, width)
        ends = [self._keys_of(at) for at in (self._first_row, self._first_row + _QUERIES - 1)]
        self._fewest_keys, self._most_keys = minimum(*ends), maximum(*ends)

        depth = -(-self._depth // WIDEST_PANEL) * WIDEST_PANEL
        shapes = {"queries": (1, _QUERIES, depth), "keys": (2, self._keys, depth), "values": (2, self._keys, columns)}
        buffers = [Buffer(name, self._dtype, tuple(map(Const, shape)), "shared") for name, shape in shapes.items()]
        self._tiles = [Swizzled(Matrix(buffer, (), (1, 2)), WIDEST_PANEL) for buffer in buffers]
        self._scores, self._mixes = self._sums("scores", self._keys), self._sums("mixes", columns)
        place = (to_expr(Poly.of(PIECE) * 4 + Poly.of(HALF) * 2 + Poly.of(CELL)),)
        self._score, self._mix = (Load(fragment.registers, place) for _, fragment in (self._scores, self._mixes))
        self._top, self._total = registers("top", 2, HALF), registers("total", 2, HALF)

    def _sums(self, name: str, columns: int) -> tuple[Matrix, Fragment]:
        shape = Const(self._threads.extent(LANES) // 2), Const(columns)
        matrix = Matrix(Buffer(name, FLOAT32, shape, "local"), (Poly.of(0), Poly.of(0)), (0, 1))
        return matrix, Fragment(matrix, self._threads)

    def _clamped(self, row: Poly) -> Poly:
        """Rows past the end repeat the last, and are not stored."""
        return minimum(row, self._rows.count - 1)

    def _keys_of(self, row: Poly) -> Poly:
        return self._attention.top.extent.substitute({self._attention.loops[-1].var: self._clamped(row)})

    def built(self) -> Stmt:
        attention, rows, tile = self._attention, self._rows, Var("key_tile")
        now, commit = Poly.of(tile), Effect("commit_copies")
        query = attention.query, (attention.loops[-1].var, self._first_row, rows.count)
        start = assign(self._top, max(attention.top.start.value, _LOWEST)), assign(self._total, 0.0)
        *issue, wait = self._score_products(now % 2)
        fetch = If(below((now + 1) * self._keys, self._most_keys), self._fetch(now + 1)), commit
        steady = (
            Effect("wait_copies", (), (ZERO,)),
            BARRIER,
            *allocating([self._score.buffer], *issue, *fetch, wait, *self._softmax(now), *self._mix_products(now % 2)),
        )
        body: Body = (
            self._fill(0, Poly.of(0), *query, (DEPTH, Poly.of(0), attention.dot.extent)),
            *self._fetch(Poly.of(0)),
            commit,
            unrolled(HALF, 2, *start, each_cell(rows.columns, assign(self._mix, 0.0))),
            For(tile, ZERO, to_expr(ceil_div(self._most_keys, self._keys)), steady),
            *self._finish(),
        )
        buffers = [self._top.buffer, self._total.buffer, self._mix.buffer, *(each.buffer for each in self._tiles)]
        body = allocating(buffers, *body)
        for each in self._tiles:
            body = each.apply(body)
        return self._threads.launch(simplify(fence_tiles(body), self._threads.scope))

    # Tiles

    def _fill(self, which: int, slot: Poly, element: Expr, *axes: tuple[Var, Poly, Poly]) -> Stmt:
        """Each axis is a variable of `element`, with its first value and its limit."""
        tile, step, lane = self._tiles[which], Var("step"), Var("element")
        position, chunks = Poly.of(step) * _THREADS + self._thread, tile.length // CHUNK
        places = position // chunks, position % chunks * CHUNK + Poly.of(lane)
        values = {var: first + place for (var, first, _), place in zip(axes, places, strict=True)}
        inside = all_of(below(values[var], limit) for var, _, limit in axes)
        element = substitution({var: to_expr(value) for var, value in values.items()})(element)
        store = Store(
            tile.buffer, tuple(map(to_expr, (slot, *places))), Select(inside, element, number(0, self._dtype))
        )
        copy = For(lane, ZERO, Const(CHUNK), (replace(store, streaming=True),), LoopKind.VECTORIZED)
        return unrolled(step, tile.height * chunks // _THREADS, copy)

    def _fetch(self, tile: Poly) -> Body:
        attention, keys = self._attention, (KEY, tile * self._keys, self._most_keys)
        return (
            self._fill(1, tile % 2, attention.key, keys, (DEPTH, Poly.of(0), attention.dot.extent)),
            self._fill(2, tile % 2, attention.value, keys, (COLUMN, self._first_column, self._rows.width)),
        )

    def _score_products(self, slot: Poly) -> Body:
        """The last statement waits for the others."""
        (total, fragment), zero, (queries, keys, _) = self._scores, Poly.of(0), self._tiles
        left = Matrix(queries.buffer, (zero, self._worker * fragment.slab, zero), (1, 2))
        right = Matrix(keys.buffer, (slot, zero, zero), (1, 2))
        product = Product(total, left, right, (fragment.slab, self._keys, self._depth))
        return multiply(self._intrinsic, product, fragment, (queries, keys), self._lane, adds=False)

    def _mix_products(self, slot: Poly) -> Body:
        """Two adjacent sums, packed, are just the register that the next product takes as its left factor."""
        (total, fragment), zero, values, pair = self._mixes, Poly.of(0), self._tiles[2], Var("pair")
        right = Matrix(values.buffer, (slot, zero, zero), (2, 1))
        product = Product(total, right, right, (fragment.slab, self._rows.columns, self._keys))
        packed = Buffer("weights", UINT32, (Const(self._keys // 4),), "local")
        weights = [Load(self._score.buffer, (to_expr(Poly.of(pair) * 2 + n),)) for n in (0, 1)]

        body: list[Stmt] = []
        for part in range(self._parts):
            changes = [
                assign(weight, Binary("sub", weight, cast(cast(weight, self._dtype), FLOAT32)))
                if part
                else assign(weight, Binary("mul", weight, number(self._scale, FLOAT32)))
                for weight in weights
                if part or self._scale != 1
            ]
            pack = Effect("pack", (Load(packed, (pair,)),), (*weights, number(0, self._dtype)))
            body.append(unrolled(pair, self._keys // 4, *changes, pack))
            body += multiply(self._intrinsic, product, fragment, (packed, values), self._lane)
        return allocating([packed], *body)

    # The softmax

    def _across_row(self, reducer: str, cell: Load) -> Body:
        """Four adjacent threads share a row."""
        other = registers("neighbour", 1)
        steps = ((Effect("shuffle", (other,), (cell, Const(n))), Reduce(reducer, (cell,), (other,))) for n in (1, 2))
        return allocating([other.buffer], *(stmt for step in steps for stmt in step))

    def _softmax(self, tile: Poly) -> Body:
        attention, score, top, total = self._attention, self._score, self._top, self._total
        key, row = tile * self._keys + self._column, self._rows.row
        places = {DOT: score, KEY: to_expr(key), attention.loops[-1].var: to_expr(self._clamped(row))}
        plain = substitution(places)(attention.top.value)
        masked = Select(below(key, self._keys_of(row)), plain, number(-math.inf, FLOAT32))
        at_edge, inside = (unrolled(HALF, 2, each_cell(self._keys, assign(score, value))) for value in (masked, plain))
        peak, shrink = registers("peak", 1), registers("shrink", 1)
        term = bottom_up(lambda e: score if e is attention.weight else e)(attention.total.value)
        rescaling = (
            assign(peak, top),
            each_cell(self._keys, Reduce("max", (peak,), (score,))),
            *self._across_row("max", peak),
            _quick_exp(shrink, Binary("sub", top, peak)),
            assign(top, peak),
            assign(total, Binary("mul", total, shrink)),
            each_cell(self._rows.columns, assign(self._mix, Binary("mul", self._mix, shrink))),
            each_cell(
                self._keys,
                _quick_exp(score, Binary("sub", score, peak)),
                Reduce("add", (total,), (cast(term, FLOAT32),)),
            ),
        )
        return (
            If(below(self._fewest_keys, (tile + 1) * self._keys), (Effect("seldom"), at_edge), (inside,)),
            *allocating([peak.buffer, shrink.buffer], unrolled(HALF, 2, *rescaling)),
        )

    def _finish(self) -> Body:
        attention, rows, total = self._attention, self._rows, self._total
        size = registers("size", 1)
        measure = unrolled(
            HALF,
            2,
            *self._across_row("add", total),
            each_cell(rows.columns, Reduce("add", (size,), (Call("abs", (self._mix,), FLOAT32),))),
        )
        # The weight of the maximum is 1, so a smaller total means that every key was masked.
        totals = (Load(total.buffer, (Const(half),)) for half in (0, 1))
        sound: list[Expr] = [Compare("gt", each, number(0.5, FLOAT32)) for each in totals]
        sound += Compare("lt", size, number(math.inf, FLOAT32)), below(attention.dot.extent, Poly.of(self._depth + 1))
        sound += [Compare("gt", Load(self._top.buffer, (Const(n),)), number(_LOWEST, FLOAT32)) for n in (0, 1)]
        mix: Expr = self._mix if self._scale == 1 else Binary("mul", self._mix, number(1 / self._scale, FLOAT32))
        stores = rows.stored(self._top, total, Binary("div", mix, total) if attention.is_normalised else mix)
        finish = If(all_of(sound), (unrolled(HALF, 2, *stores),), (rows.recomputed(),))
        return allocating([size.buffer], assign(size, 0.0), measure, finish)
