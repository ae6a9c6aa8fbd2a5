"""Tensorized loops become matrix instructions: mma with ldmatrix in a warp, or wgmma in a warpgroup."""

from collections.abc import Collection
from dataclasses import replace

from kscript.analysis.products import Matrix, Product, find_product, perfect_nest
from kscript.analysis.sites import Unproved
from kscript.arith.convert import to_expr
from kscript.arith.poly import Poly
from kscript.errors import ScheduleError
from kscript.ir.build import ZERO, number
from kscript.ir.dtypes import BOOL, UINT32
from kscript.ir.launches import VIRTUAL_AXES
from kscript.ir.nodes import Allocate, Body, Buffer, Compare, Const, Effect, For, If, Load, LoopKind, Stmt, Store, Var
from kscript.ir.tensor_cores import TENSOR_INTRINSICS
from kscript.ir.traverse import find, map_bodies, rewrite_statements, variables
from kscript.lower.gpu.barriers import BARRIER
from kscript.lower.gpu.fragments import Fragment, unrolled
from kscript.lower.gpu.swizzle import CHUNK, WIDEST_PANEL, Swizzled
from kscript.lower.gpu.tensor_copies import use_tensor_copies
from kscript.lower.gpu.threads import LANES, Threads
from kscript.target import Target

_WIDEST_WGMMA = 256

Tiles = tuple[Swizzled | Buffer, Swizzled]  # A buffer has one slab of the left factor in registers, four for each step.


def tensorize_loops(body: Body, threads: Threads, target: Target, ordered: Collection[Var]) -> Body:
    marked = [loop for loop in find(For, body) if loop.intrinsic]
    if not marked:
        return body
    try:
        if len(marked) > 1 or any(loop.thread_axis in VIRTUAL_AXES for loop in find(For, body)):
            raise Unproved("a launch with tensor cores can have neither a second product nor virtual threads")
        check_target(marked[0].intrinsic, target)
        return _tensorized(body, marked[0], threads, ordered)
    except Unproved as reason:
        problem = f"cannot tensorize loop {marked[0].name}: {reason.message}."
        raise ScheduleError(problem, *reason.spans, hint=reason.hint) from None


def check_target(intrinsic: str, target: Target) -> None:
    if not TENSOR_INTRINSICS[intrinsic].runs_on(target):
        needs = TENSOR_INTRINSICS[intrinsic].arch
        hint = f"Build for ks.Target({target.kind!r}, arch={needs!r})."
        raise Unproved(f"{intrinsic} needs {needs}, and the target is {target.arch}", hint=hint)


def fence_tiles(body: Body) -> Body:
    """wgmma sees what threads have written to shared memory only after a fence."""
    names = {effect.name for effect in find(Effect, body)}
    if "wgmma" not in names or "copy_tensor" in names:
        return body
    return rewrite_statements(body, lambda stmt: (Effect("fence_proxy"), stmt) if stmt is BARRIER else stmt)


def wait_only_after_products(body: Body) -> Body:
    """If a loop that never ran led to the wait after it, ptxas would blame the sums' init and overlap no products."""
    result: list[Stmt] = []
    for stmt in body:
        loop, is_wait = result[-1] if result else None, isinstance(stmt, Effect) and stmt.name == "wait_products"
        if is_wait and isinstance(loop, For):
            result[-1] = If(Compare("lt", loop.start, loop.stop), (loop, stmt))
        else:
            result.append(map_bodies(stmt, wait_only_after_products))
    return tuple(result)


def _tensorized(body: Body, outer: For, threads: Threads, ordered: Collection[Var]) -> Body:
    loops, block = perfect_nest(outer)
    product = find_product(loops, block.body, outer.intrinsic)
    if not variables(*block.guard).isdisjoint(loop.var for loop in loops):
        hint = (
            "Fill each shared tile with one block, under the loop over the depth, or use sizes that the tiles divide."
        )
        raise Unproved("its tiles may reach past the edges, and cannot be filled with zeros there", hint=hint)
    if product.left.buffer is product.right.buffer:
        raise Unproved(f"both factors are in {product.left.buffer.name}", hint="Cache each read in a tile of its own.")
    fragment = Fragment(product.total, threads)
    unit = WIDEST_PANEL if outer.intrinsic == "wgmma" else 2 * CHUNK
    tiles = Swizzled(product.left, unit), Swizzled(product.right, unit)
    for matrix, tile in zip((product.left, product.right), tiles, strict=True):
        step = unit if tile.minor == matrix.axes[0] else 2 * CHUNK
        if matrix.origin[tile.minor] % step != 0 or matrix.origin[tile.major] % CHUNK != 0:
            raise Unproved(f"the part of {tile.buffer.name} that it reads is not aligned within the tile")
    instructions = multiply(outer.intrinsic, product, fragment, tiles, Poly.of(threads.id(LANES)))
    together = threads.mark(frozenset([LANES]), (replace(block, body=instructions),))
    body = rewrite_statements(body, lambda stmt: together if stmt is outer else stmt)
    body = fragment.distribute(body, ordered)
    if outer.intrinsic == "wgmma":
        body = use_tensor_copies(body, tiles, threads)
    return tiles[1].apply(tiles[0].apply(body))


def multiply(intrinsic: str, product: Product, fragment: Fragment, tiles: Tiles, lane: Poly, adds: bool = True) -> Body:
    """Without `adds` the sums start afresh. They are ready after the last statement."""
    if intrinsic == "wgmma":
        return _wgmma(product, fragment, tiles, adds)
    sums, each = fragment.registers, Var("sum")
    clear = For(each, ZERO, sums.shape[0], (Store(sums, (each,), number(0, sums.dtype)),), LoopKind.UNROLLED)
    return (clear,) * (not adds) + _mma(product, fragment, tiles, lane)


def _moved(matrix: Matrix, across: Poly, deeper: Poly) -> list[Poly]:
    offsets = dict(zip(matrix.axes, (across, deeper), strict=True))
    return [index + offsets.get(axis, 0) for axis, index in enumerate(matrix.origin)]


def _at(buffer: Buffer, position: Poly) -> Load:
    return Load(buffer, (to_expr(position),))


def _mma(product: Product, fragment: Fragment, tiles: Tiles, lane: Poly) -> Body:
    rows, columns, depth = (extent // 16 for extent in product.shape)
    step, row, column, half = loops = [Var(name) for name in ("step", "row", "column", "half")]
    k, i, j, h = map(Poly.of, loops)
    left = Buffer("left", UINT32, (Const(4 * rows),), "local")
    right = Buffer("right", UINT32, (Const(4),), "local")

    def load(matrix: Matrix, tile: Swizzled, into: Load, across: Poly, deeper: Poly) -> Effect:
        """Four 8 x 8 matrices. Each thread gives the address of one row."""
        transposes = tile.minor == matrix.axes[0]
        across, deeper = (across, deeper + lane % 8) if transposes else (across + lane % 8, deeper)
        source = tile.cell(list(map(to_expr, _moved(matrix, across, deeper))))
        return Effect("load_matrices", (into, source), (Const(transposes, BOOL),))

    odd, upper = lane // 8 % 2 * 8, lane // 16 * 8
    loads: Body = ()
    if isinstance(tiles[0], Buffer):
        held = _at(tiles[0], k * 4)
    else:
        held = _at(left, i * 4)
        loads = (unrolled(row, rows, load(product.left, tiles[0], held, i * 16 + odd, k * 16 + upper)),)
    load_right = load(product.right, tiles[1], _at(right, Poly.of(0)), j * 16 + upper, k * 16 + odd)
    total = _at(fragment.registers, fragment.first_register(product.total, i, j * 16 + h * 8))
    mma = Effect("mma", (total, held, _at(right, h * 2)), (number(0, product.right.buffer.dtype),))
    by_columns = unrolled(column, columns, load_right, unrolled(row, rows, unrolled(half, 2, mma)))
    return (Allocate(left, (Allocate(right, (unrolled(step, depth, *loads, by_columns),)),)),)


def _wgmma(product: Product, fragment: Fragment, tiles: Tiles, adds: bool) -> Body:
    rows, columns, depth = product.shape
    if columns > _WIDEST_WGMMA:
        raise Unproved(f"wgmma takes up to {_WIDEST_WGMMA} columns, and the tile has {columns}")
    slab, zero = Var("slab"), Poly.of(0)
    total = _at(fragment.registers, fragment.first_register(product.total, Poly.of(slab), zero))

    def operand(matrix: Matrix, tile: Swizzled | Buffer, across: Poly, step: int) -> tuple[Load, Const, Const]:
        if isinstance(tile, Buffer):
            return _at(tile, Poly.of(4 * step)), Const(False, BOOL), ZERO
        start = tile.start(_moved(matrix, across, Poly.of(16 * step)))
        return start, Const(tile.minor == matrix.axes[0], BOOL), Const(tile.height * tile.width * 2)

    products = []
    for step in range(depth // 16):
        left = operand(product.left, tiles[0], Poly.of(slab) * fragment.slab, step)
        right = operand(product.right, tiles[1], zero, step)
        values = Const(columns), Const(adds or step > 0, BOOL), *left[1:], *right[1:]
        products.append(unrolled(slab, rows // fragment.slab, Effect("wgmma", (total, left[0], right[0]), values)))
    sums = _at(fragment.registers, zero)
    written = [sums] * adds + [_at(tile, zero) for tile in tiles if isinstance(tile, Buffer)]
    return (
        Effect("begin_products", tuple(written)),
        *products,
        Effect("commit_products"),
        Effect("wait_products", (sums,), (Const(0),)),
    )
