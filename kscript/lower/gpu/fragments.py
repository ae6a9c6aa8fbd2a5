"""The sums of a tensorized product live in the registers of a warp or a warpgroup, in the layout that hardware sets.

Each thread has, of every 16 x 8 piece in its warp's rows, two adjacent cells in row `lane // 4` and two more 8 below.
"""

from collections.abc import Collection
from dataclasses import replace
from typing import TypeGuard

from kscript.analysis.products import Matrix, as_matrix
from kscript.analysis.sites import Unproved
from kscript.arith.convert import to_expr, to_poly
from kscript.arith.poly import Poly
from kscript.ir.build import ZERO, is_const
from kscript.ir.launches import WARP
from kscript.ir.nodes import Allocate, Block, Body, Buffer, Const, For, Load, LoopKind, Stmt, Var
from kscript.ir.traverse import rewrite_accesses, substitute
from kscript.lower.gpu.threads import LANES, Threads
from kscript.lower.queries import constant_bytes, extent_of, uses

_MOST_REGISTERS = 192


def unrolled(var: Var, count: int, *body: Stmt) -> For:
    return For(var, ZERO, Const(count), body, LoopKind.UNROLLED)


class Fragment:
    """`registers` replaces the buffer of `total`."""

    def __init__(self, total: Matrix, threads: Threads) -> None:
        self._total, self._threads = total, threads
        lanes, buffer = threads.extent(LANES), total.buffer
        self.slab = lanes // 2  # rows in one instruction
        height, self._width = (to_poly(buffer.shape[axis]).constant or 0 for axis in total.axes)
        if constant_bytes(buffer) != 4 * height * self._width or height % self.slab or self._width % 8:
            hint = "Use reverse_compute_at to copy the sums out under the loop that is bound to threadIdx.y."
            raise Unproved(f"{buffer.name} must hold just one tile at a time", hint=hint)
        if (count := height * self._width // lanes) > _MOST_REGISTERS:
            raise Unproved(
                f"{buffer.name} would take {count} registers of each thread, and {_MOST_REGISTERS} is the limit"
            )
        self.registers = Buffer(buffer.name, buffer.dtype, (Const(count),), "local")
        threads.copies[self.registers] = threads.axes

    def first_register(self, matrix: Matrix, slab: Poly, column: Poly) -> Poly:
        """Of the piece that is some slabs and columns after the origin of `matrix`."""
        row, start = (matrix.origin[axis] for axis in self._total.axes)
        if row % self.slab != 0 or start % 8 != 0:
            raise Unproved(f"a tile of {matrix.buffer.name} must start at multiples of {self.slab} rows and 8 columns")
        return (row // self.slab + slab) * (self._width // 2) + (start + column) // 2

    def distribute(self, body: Body, ordered: Collection[Var]) -> Body:
        """Let each thread run its own cells' iterations of the other loops that use the sums."""
        result: list[Stmt] = []
        for stmt in body:
            if not any(use.cell.buffer is self._total.buffer for use in uses([stmt])):
                result.append(replace(stmt, buffer=self.registers) if self._is_allocation(stmt) else stmt)
            elif isinstance(stmt, For) and (own := self._own_cells(stmt, ordered)):
                result += own
            elif isinstance(stmt, (For, Allocate)):
                result += self.distribute((replace(stmt, body=self.distribute(stmt.body, ordered)),), ordered)
            else:
                assert isinstance(stmt, Block)
                problem = f'block "{stmt.name}" must visit the tile of {self._total.buffer.name} cell by cell'
                raise Unproved(problem, stmt.span, hint="Leave it in two plain loops, over the rows and the columns.")
        return tuple(result)

    def _is_allocation(self, stmt: Stmt) -> TypeGuard[Allocate]:
        return isinstance(stmt, Allocate) and stmt.buffer is self._total.buffer

    def _own_cells(self, outer: For, ordered: Collection[Var]) -> Body:
        inner = outer.body[0]
        if len(outer.body) > 1 or not isinstance(inner, For) or not all(isinstance(each, Block) for each in inner.body):
            return ()
        cells = [use.cell for use in uses(inner.body) if use.cell.buffer is self._total.buffer]
        for rows, columns in ((outer, inner), (inner, outer)):
            matrices = [as_matrix(cell, (rows.var, columns.var)) for cell in cells]
            height, width = extent_of(rows) or 1, extent_of(columns) or 1
            is_free = all(
                is_const(lp.start, 0) and lp.var not in ordered and not lp.thread_axis for lp in (rows, columns)
            )
            if (
                is_free
                and height % self.slab == width % 8 == 0
                and all(m and m.axes == self._total.axes for m in matrices)
            ):
                return self._by_lanes(inner.body, rows, columns)
        return ()

    def _by_lanes(self, body: Body, rows: For, columns: For) -> Body:
        slab, half, piece, cell = (Var(name) for name in ("slab", "half", "piece", "cell"))
        lane = Poly.of(self._threads.id(LANES))

        def in_registers(old: Load) -> Load:
            matrix = old.buffer is self._total.buffer and as_matrix(old, (rows.var, columns.var))
            if not matrix:
                return old
            first = self.first_register(matrix, Poly.of(slab), Poly.of(piece) * 8)
            return Load(self.registers, (to_expr(first + Poly.of(half) * 2 + Poly.of(cell)),), old.span)

        row = Poly.of(slab) * self.slab + lane // WARP * 16 + Poly.of(half) * 8 + lane % WARP // 4
        column = Poly.of(piece) * 8 + lane % 4 * 2 + Poly.of(cell)
        body = substitute(rewrite_accesses(body, in_registers), {rows.var: to_expr(row), columns.var: to_expr(column)})
        pair = For(cell, ZERO, Const(2), body, LoopKind.VECTORIZED)
        pieces = unrolled(piece, (extent_of(columns) or 0) // 8, pair)
        slabs = unrolled(slab, (extent_of(rows) or 0) // self.slab, unrolled(half, 2, pieces))
        return self._threads.mark(frozenset([LANES]), (slabs,))
