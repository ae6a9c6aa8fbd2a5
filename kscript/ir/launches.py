"""How a lowered GPU program is laid out.

Outside the loops that are bound to threads it runs on the host. A launch is a perfect nest of such loops around
the code that every thread runs. There, buffers have constant sizes, a vectorized loop is one aligned copy, and an
`Effect` is one of these, each with its cells and, after the semicolon, its values:

- barrier
- seldom, which does nothing but keep the branch that it is in from becoming selects
- shuffle: result; value, lane to XOR with
- pack: word; two float32 values, a value of the 16-bit type that they are rounded to
- quick_exp2: result, within 2 ULP unless it is subnormal; float32 value
- copy_async: shared destination, global source; bytes, whether to read rather than fill with zeros
- commit_copies
- wait_copies: no cell; how many groups may be pending
- load_matrices: 4 registers, this thread's row in shared memory; whether to transpose
- mma: 4 sums, 4 registers of the left factor, 2 of the right; a value of the factors' type
- wgmma: sums, left tile or 4 registers, right tile; columns, whether to add, each tile's transposition and panel
- begin_products: the registers that the products read
- commit_products
- wait_products: all the sums; how many groups may be pending
- fence_proxy
- init_barrier: memory barrier
- expect_bytes: memory barrier; bytes
- wait_barrier: memory barrier; parity of the phase
- copy_tensor: shared destination, memory barrier, global array; its shape, the box's shape, the box's corner
"""

from dataclasses import dataclass

from kscript.ir.dtypes import BOOL, FLOAT64, INT64
from kscript.ir.nodes import (
    Allocate,
    Binary,
    Body,
    Buffer,
    Call,
    Checked,
    Const,
    Expr,
    For,
    Load,
    LoopKind,
    Reduce,
    Unary,
    Var,
)
from kscript.ir.traverse import bound_inside, find, reads_memory, subexpressions, variables, written_buffers

WARP = 32
WIDEST_ACCESS = 16  # bytes; a dense argument starts at a multiple of this
MOST_THREADS = 1024
MOST_STAGES = 8

BLOCK_AXES = ("blockIdx.x", "blockIdx.y", "blockIdx.z")
THREAD_AXES = ("threadIdx.x", "threadIdx.y", "threadIdx.z")
VIRTUAL_AXES = ("vthread.x", "vthread.y", "vthread.z")
AXIS_LIMITS = dict(zip((*BLOCK_AXES, *THREAD_AXES), ((1 << 31) - 1, 65535, 65535, 1024, 1024, 64), strict=True))


@dataclass(frozen=True, slots=True)
class Launch:
    """Several loops on one axis are its row-major digits."""

    loops: tuple[For, ...]
    body: Body

    def along(self, axis: str) -> list[For]:
        return [loop for loop in self.loops if loop.thread_axis == axis]


def launch_at(outermost: For) -> Launch:
    loops, body = [outermost], outermost.body
    while len(body) == 1 and isinstance(body[0], For) and body[0].kind is LoopKind.THREAD:
        loops, body = [*loops, body[0]], body[0].body
    return Launch(tuple(loops), body)


def host_can_evaluate(*exprs: Expr) -> bool:
    """Whether Python's own numbers give the value that the device would."""

    def is_plain(node: Expr) -> bool:
        if isinstance(node, (Load, Checked)) or (isinstance(node, Call) and node.name != "abs"):
            return False
        if isinstance(node, (Binary, Call)) and node.dtype is FLOAT64:
            return isinstance(node, Call) or node.op in ("add", "sub", "mul")
        return not isinstance(node, (Binary, Unary, Call)) or node.dtype in (INT64, BOOL)

    return all(isinstance(node, (Var, Const)) or is_plain(node) for node in subexpressions(*exprs))


def shared_bytes_of(buffer: Buffer) -> int:
    """The room that a flat buffer takes in shared memory."""
    (size,) = buffer.shape
    assert isinstance(size, Const)
    return -(-int(size.value) * buffer.dtype.bytes // WIDEST_ACCESS) * WIDEST_ACCESS


def can_be_gathered(update: Reduce, body: Body) -> bool:
    """Whether threads that run a block's `body` can each keep their own part of `update`, to be combined later."""
    indices = [index for cell in update.cells for index in cell.indices]
    updated = {cell.buffer for cell in update.cells}
    private = {allocation.buffer for allocation in find(Allocate, body)}
    is_fixed = not reads_memory(*indices) and variables(*indices).isdisjoint(bound_inside(body))
    return is_fixed and set(written_buffers(body)) - private == updated
