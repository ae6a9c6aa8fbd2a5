"""The layout of a shared tile that tensor cores read: panels up to 128 bytes wide, with each row's chunks permuted.

Eight rows then have any one chunk in different banks. It is also the layout that wgmma and tensor copies assume.
"""

from collections.abc import Sequence

from kscript.analysis.products import Matrix
from kscript.analysis.sites import Unproved
from kscript.arith.convert import to_expr, to_poly
from kscript.arith.poly import Poly
from kscript.ir.nodes import Binary, Body, Buffer, Const, Expr, Load
from kscript.ir.traverse import replace_buffers, rewrite_accesses
from kscript.lower.queries import constant_bytes

CHUNK = 8  # elements of 16 bits
WIDEST_PANEL = 64


class Swizzled:
    """`tile` replaces the buffer of `matrix`. Its `minor` axis is the one that is adjacent in memory."""

    def __init__(self, matrix: Matrix, unit: int) -> None:
        self.buffer = buffer = matrix.buffer
        self.major, self.minor = sorted(matrix.axes)
        self.height, self.length = (to_poly(buffer.shape[axis]).constant or 1 for axis in (self.major, self.minor))
        if constant_bytes(buffer) is None or self.length % unit or self.height % CHUNK:
            hint = "Use compute_at to fill it under the loop over the depth, and make the tiles larger."
            raise Unproved(f"the rows of the tile {buffer.name} must be a multiple of {unit} long", hint=hint)
        self.width = min(self.length & -self.length, WIDEST_PANEL)
        self._others = [axis for axis in range(len(buffer.shape)) if axis not in matrix.axes]
        panels = map(Const, (self.length // self.width, self.height, self.width))
        self.tile = Buffer(
            buffer.name, buffer.dtype, (*(buffer.shape[axis] for axis in self._others), *panels), "shared"
        )

    def start(self, indices: Sequence[Poly]) -> Load:
        """Where a cell would be if chunks were not permuted, as instructions that permute them take it."""
        column = indices[self.minor]
        places = (
            *(indices[axis] for axis in self._others),
            column // self.width,
            indices[self.major],
            column % self.width,
        )
        return Load(self.tile, tuple(map(to_expr, places)))

    def cell(self, indices: Sequence[Expr]) -> Load:
        row, column = to_poly(indices[self.major]), to_poly(indices[self.minor])
        chunks = self.width // CHUNK
        chunk = Binary("xor", to_expr(column // CHUNK % chunks), to_expr(row // (CHUNK // chunks) % chunks))
        last = Binary("add", Binary("mul", chunk, Const(CHUNK)), to_expr(column % CHUNK))
        return Load(self.tile, (*self.start(list(map(to_poly, indices))).indices[:-1], last))

    def apply(self, body: Body) -> Body:
        def redirect(old: Load) -> Load:
            return Load(self.tile, self.cell(old.indices).indices, old.span) if old.buffer is self.buffer else old

        return replace_buffers(rewrite_accesses(body, redirect), {self.buffer: self.tile})
