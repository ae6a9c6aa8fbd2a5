"""Replacing a temporary by the formula that fills it."""

from collections.abc import Hashable
from dataclasses import replace

from kscript.analysis.accesses import Access, Uses, accesses, reads, uses_by_buffer, writes
from kscript.analysis.inits import hoist_inits
from kscript.analysis.order import Pair
from kscript.analysis.rewrite import loops_in, map_blocks, replace_blocks
from kscript.analysis.sites import Unproved, variables_of
from kscript.analysis.storage import home_depth, is_stored_once, sharing_depth, writer_axes
from kscript.analysis.validate import validate
from kscript.arith.convert import is_pure, structure, to_expr, to_poly
from kscript.arith.poly import Poly
from kscript.arith.simplify import rejoin
from kscript.ir.limits import MAX_EXPRESSION_DEPTH, MAX_NODES
from kscript.ir.nodes import Allocate, Block, Body, Buffer, Expr, Function, If, Load, Prefetch, Select, Store, Var
from kscript.ir.traverse import (
    bottom_up,
    expressions,
    find,
    map_bodies,
    operands,
    rewrite_expressions,
    statements,
    substitution,
)
from kscript.schedule.edit import site_for
from kscript.schedule.handles import outputs
from kscript.schedule.placement import consumers, producers, reverse_compute_at, without_storage_marks
from kscript.schedule.primitive import Proposal, primitive


def _run(body: Body, values: dict[Buffer, Expr]) -> dict[Buffer, Expr]:
    """The expression that each buffer holds after `body`, which writes one cell of each."""
    for stmt in body:
        fill_in = bottom_up(lambda expr: values.get(expr.buffer, expr) if isinstance(expr, Load) else expr)  # noqa: B023
        match stmt:
            case Allocate(buffer, inner) if not buffer.shape:
                values = _run(inner, values)
            case Store(buffer, _, value):
                values = {**values, buffer: fill_in(value)}
            case If(condition, then, otherwise):
                test, one, other = fill_in(condition), _run(then, values), _run(otherwise, values)
                both = (buffer for buffer in one if buffer in other)
                values = {b: one[b] if one[b] is other[b] else Select(test, one[b], other[b]) for b in both}
            case _:
                raise Unproved("it is not a formula: it has a loop, an update or an assert")
    return values


def _formula(kernel: Function, block: Block) -> tuple[Buffer, tuple[Var, ...], Expr]:
    """The buffer that the block fills, and the value of its cell at the returned indices."""
    if block.init or any(axis.kind == "R" for axis in block.axes):
        raise Unproved("it is a reduction", block.span, hint="compute_at can move it next to its consumer.")
    written = outputs(kernel, block)
    if len(written) != 1 or written[0] not in kernel.temporaries:
        seen = [buffer.name for buffer in written if buffer not in kernel.temporaries]
        problem = f"it writes {seen[0]}, which the caller sees" if seen else "it does not write exactly one buffer"
        raise Unproved(problem, block.span, hint="reverse_compute_inline merges a block into its producer.")
    (buffer,) = written
    own = [use for use in accesses(site_for(kernel, block).domain) if use.touch.buffer is buffer]
    for use in uses_by_buffer(hoist_inits(kernel))[buffer]:
        is_own = use.site.block.name == block.name
        if is_own != use.touch.writes or (is_own and use.over_axes.indices != own[0].indices):
            problem = (
                f"it reads {buffer.name} itself" if use.touch.reads and is_own else f"{buffer.name} is also written"
            )
            raise Unproved(problem + ("" if is_own else f' by block "{use.site.block.name}"'), use.touch.span)
    value = _run(block.body, {}).get(buffer)
    cell = tuple(Var(f"cell_{axis}") for axis in range(len(buffer.shape)))
    axes = writer_axes(own[0], tuple(map(Poly.of, cell)))
    if value is None or len(axes) < len(block.axes):
        problem = "writes only some of its cells" if value is None else f"may write a cell of {buffer.name} many times"
        raise Unproved(f"it {problem}", own[0].touch.span)
    return buffer, cell, substitution({axis: to_expr(index) for axis, index in axes.items()})(value)


def _tidy_indices(expr: Expr) -> Expr:
    if not isinstance(expr, Load):
        return expr
    indices = (
        index if not operands(index) or not is_pure(index) else to_expr(rejoin(to_poly(index)))
        for index in expr.indices
    )
    return Load(expr.buffer, tuple(indices), expr.span)


def _check_size(block: Block) -> None:
    measured: dict[Expr, tuple[int, int]] = {}

    def measure(expr: Expr) -> tuple[int, int]:
        if expr not in measured:
            inner = [measure(operand) for operand in operands(expr)]
            measured[expr] = 1 + sum(size for size, _ in inner), 1 + max((depth for _, depth in inner), default=0)
        return measured[expr]

    for size, depth in (measure(expr) for stmt in statements([block]) for expr in expressions(stmt)):
        if size > MAX_NODES // 10 or depth > MAX_EXPRESSION_DEPTH:
            raise Unproved(f'the formula in block "{block.name}" would grow too large', hint="Use compute_at instead.")


def _in_one_block(first: Access, second: Access) -> bool:
    return first.site.block.name == second.site.block.name


def _turn(store: Access, read: Access, uses: Uses, kernel: Function) -> tuple[list[Var], bool] | None:
    """The loops that decide which of the two comes first, and whether the store does within one iteration."""
    depth = 0 if is_stored_once(uses) else sharing_depth(kernel, uses)
    loops = Pair(store, read, depth, True).deciding_loops()
    is_tangled = _in_one_block(store, read) and not (store.touch.place.certain and not store.touch.place.loops)
    return None if loops is None else (loops, is_tangled or uses.index(store) < uses.index(read))


def _check_inputs_stand(before: Function, after: Function, block: Block, buffer: Buffer, changed: set[str]) -> None:
    """Each write to an input of the formula must fall on the same side of the read as before."""
    old_uses, new_uses = uses_by_buffer(before), uses_by_buffer(after)
    home = old_uses[buffer][0].path[: home_depth(old_uses[buffer]) or 0]
    for old_read in accesses(site_for(before, block)):
        source = old_read.touch.buffer
        if not old_read.touch.reads or old_read.touch.private_depth is not None or source not in new_uses:
            continue
        moved = [read for read in reads(new_uses[source]) if read.site.block.name in changed]
        for old_store, new_store in zip(writes(old_uses[source]), writes(new_uses[source]), strict=True):
            was = _turn(old_store, old_read, old_uses[source], before)
            for read in moved if was else ():
                now = _turn(new_store, read, new_uses[source], after)
                looped = _in_one_block(new_store, read) and (
                    new_store.touch.place.loops or not read.touch.place.certain
                )
                if now and was and (now != was or looped or not set(was[0]) <= set(variables_of(home))):
                    raise Unproved(
                        f'block "{old_store.site.block.name}" may change {source.name} between the place where it is '
                        f'read now and block "{read.site.block.name}"',
                        old_read.touch.span,
                        old_store.touch.span,
                    )


@primitive('inline block "{block}"')
def compute_inline(kernel: Function, block: Block) -> Proposal:
    """Put an elementwise producer's formula wherever its buffer is read, and drop the buffer."""
    buffer, cell, formula = _formula(kernel, block)
    made: dict[Hashable, Expr] = {}

    def expand(expr: Expr) -> Expr:
        if not isinstance(expr, Load) or expr.buffer is not buffer:
            return expr
        if (key := structure(expr)) not in made:
            made[key] = bottom_up(_tidy_indices)(substitution(dict(zip(cell, expr.indices, strict=True)))(formula))
        return made[key]

    def inline(other: Block, _: object) -> Block | None:
        if other is block or any(hint.buffer is buffer for hint in find(Prefetch, other.body)):
            return None
        new = map_bodies(other, lambda body: rewrite_expressions(body, bottom_up(expand)))
        assert isinstance(new, Block)
        if new is not other:
            _check_size(new)
            changed.update((new.name, f"{new.name}_init"))
        return new

    changed: set[str] = set()
    temporaries = tuple(other for other in kernel.temporaries if other is not buffer)
    after = without_storage_marks(replace(kernel, body=map_blocks(kernel.body, inline)), [buffer])
    after = replace(after, temporaries=temporaries)
    _check_inputs_stand(hoist_inits(kernel), hoist_inits(after), block, buffer, changed)
    return Proposal(after)


@primitive('inline block "{block}" into its producer')
def reverse_compute_inline(kernel: Function, block: Block) -> Proposal:
    """Merge an elementwise consumer into the loops of its producer, whose name the merged block keeps."""
    candidates = [other for other in producers(kernel, block) if set(outputs(kernel, other)) <= set(kernel.temporaries)]
    if not candidates:
        raise Unproved("it reads no temporary that an earlier block writes", block.span)
    producer = candidates[-1]
    if any(axis.kind == "R" for each in (block, producer) for axis in each.axes):
        raise Unproved(f'it or its producer "{producer.name}" is a reduction', hint="Use reverse_compute_at instead.")
    if others := [other.name for other in consumers(kernel, producer) if other is not block]:
        raise Unproved(f'block "{others[0]}" also reads what "{producer.name}" writes', hint="Use compute_inline.")
    around = [level.var for level in site_for(kernel, producer).path if level.index is None]
    moved = kernel
    if around:
        innermost = next(loop for loop in loops_in(kernel.body) if loop.var is around[-1])
        moved = reverse_compute_at(kernel, block, innermost).kernel
        validate(kernel, moved)
    merged = compute_inline(moved, producer).kernel
    result = site_for(merged, block).block
    return Proposal(replace_blocks(merged, {result: replace(result, name=producer.name)}))
