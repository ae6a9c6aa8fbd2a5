"""One pass for a softmax's maximum and the sums that depend on it."""

from dataclasses import dataclass, replace

from kscript.analysis.inits import hoisted_site, init_depth, reduction_loops
from kscript.analysis.rewrite import blocks_in, replace_blocks
from kscript.analysis.sites import Site, Unproved, site_of
from kscript.analysis.tiles import loop_values
from kscript.analysis.validate import validate
from kscript.arith.convert import to_expr, to_poly
from kscript.arith.poly import Atom, Poly
from kscript.ir.build import all_of, cast, is_const, number
from kscript.ir.equality import equal
from kscript.ir.nodes import (
    Axis,
    Binary,
    Block,
    Buffer,
    Call,
    Cast,
    Compare,
    Const,
    Expr,
    For,
    Function,
    Load,
    Reduce,
    Select,
    Store,
    Var,
)
from kscript.ir.traverse import (
    bottom_up,
    find,
    operands,
    rewrite_expressions,
    subexpressions,
    substitution,
    variables,
    written_buffers,
)
from kscript.schedule.edit import fresh_name, insert_after, insert_before, site_for, with_temporaries
from kscript.schedule.nests import nest_following, same_axes
from kscript.schedule.primitive import Proposal, primitive
from kscript.schedule.reductions import over_axes

_HINT = "It needs a maximum `m` of `x`, and a sum from 0 of `exp(x - m)`, perhaps times a factor, with no temporary."


@dataclass(frozen=True, slots=True)
class _Sum:
    """A sum that reads the maximum only at `peak`. `axes` maps the maximum's axes to its own."""

    block: Block
    peak: Load
    axes: dict[Var, Var]


def _update(block: Block, *reducers: str) -> Reduce | None:
    """The block's only statement, if it reduces floats along one axis into a cell that plain axes pick."""
    match block.body, block.init:
        case (Reduce(reducer, (cell,)) as update,), (Store(),) if reducer in reducers and cell.dtype.is_float:
            spatial = [axis.var for axis in block.axes if axis.kind == "S"]
            picking = [index for index in cell.indices if not isinstance(index, Const)]
            return (
                update if len(spatial) == len(block.axes) - 1 == len(picking) and set(spatial) == set(picking) else None
            )
    return None


def _reducing(block: Block) -> Axis:
    return next(axis for axis in block.axes if axis.kind != "S")


def _factors(value: Expr) -> list[Expr]:
    if isinstance(value, Cast) and value.value.dtype.is_float:
        return _factors(value.value)
    if isinstance(value, Binary) and value.op in ("mul", "div"):
        return _factors(value.left) + (_factors(value.right) if value.op == "mul" else [])
    return [value]


def _as_sum(block: Block, top: Block) -> _Sum | None:
    update, maximum = _update(block, "add"), _update(top, "max", "greatest")
    start = block.init[0] if block.init else None
    if update is None or maximum is None or not isinstance(start, Store) or not is_const(start.value, 0):
        return None
    cell = maximum.cells[0]
    for factor in _factors(update.values[0]):
        match factor:
            case Call("exp", (Binary("sub", score, Load(cell.buffer, indices) as peak),)):
                pairs = [*zip(cell.indices, indices, strict=True), (_reducing(top).var, _reducing(block).var)]
                axes = {old: new for old, new in pairs if isinstance(old, Var) and isinstance(new, Var)}
                translate, own = substitution(axes), {axis.var: axis for axis in block.axes}
                rest = bottom_up(lambda e: Const(1.0, e.dtype) if e is factor else e)(update.values[0])  # noqa: B023
                if (
                    len(set(axes.values()) & own.keys()) == len(top.axes)
                    and equal(translate(cell), peak)
                    and equal(translate(maximum.values[0]), score)
                    and _count(update.values[0], factor) == 1
                    and not any(isinstance(e, Load) and e.buffer is cell.buffer for e in subexpressions(rest))
                    and all(
                        to_poly(translate(bound)) == to_poly(twin)
                        for axis in top.axes
                        for bound, twin in (
                            (axis.start, own[axes[axis.var]].start),
                            (axis.stop, own[axes[axis.var]].stop),
                        )
                    )
                ):
                    return _Sum(block, peak, axes)
    return None


def _count(value: Expr, node: Expr) -> int:
    """How many expressions in `value` have `node` as an operand, or 1 if it is `value`."""
    return (value is node) + sum(operands(expr).count(node) for expr in subexpressions(value))


def _with_peak(total: _Sum, peak: Expr) -> Block:
    swap = bottom_up(lambda expr: peak if expr is total.peak else expr)
    return replace(total.block, body=rewrite_expressions(total.block.body, swap))


def _follows(axes: dict[Var, Var], host: dict[Var, Var]) -> dict[Var, tuple[Var, int, Poly]]:
    return {own: (host[axis], 1, Poly.of(0)) for axis, own in axes.items()}


def _gather(kernel: Function, top: Block, sums: list[_Sum], host: Site, depth: int) -> tuple[Function, list[_Sum]]:
    """Move the maximum and as many sums as can go into the host's loop, proving all but their reads of it."""
    identity = {axis.var: axis.var for axis in top.axes}
    host_axes = next((total.axes for total in sums if total.block.name == host.block.name), identity)
    blind = {total.block: _with_peak(total, number(0, total.peak.dtype)) for total in sums}
    joined: list[_Sum] = []
    last, refusal = host.block.name, None
    for total in sorted(sums, key=lambda total: total.block.name != host.block.name):
        before = replace_blocks(kernel, {site_for(kernel, total.block).block: _rebodied(kernel, blind[total.block])})
        is_host = total.block.name == host.block.name
        mover = site_for(before, top if is_host else total.block).block
        nest = nest_following(mover, host, depth, _follows(identity if is_host else total.axes, host_axes))
        insert = insert_before if is_host else insert_after
        after = insert(replace_blocks(before, {mover: None}), host, depth, nest, [last])
        try:
            validate(before, after)
        except Unproved as reason:
            if is_host:
                raise
            refusal = reason
            continue
        kernel, last = after, total.block.name
        joined.append(total)
    if refusal and not joined:
        raise refusal
    return kernel, joined


def _rebodied(kernel: Function, block: Block) -> Block:
    """The block of this name as it now stands in `kernel`, with the body of `block`."""
    return replace(site_for(kernel, block).block, body=block.body)


def _add_before(kernel: Function, owner: Block, loop: For, name: str, store: Store) -> Function:
    """Run `store` for each cell of `owner`, just before it in each iteration of `loop`."""
    site = site_for(kernel, owner)
    start, stop = (over_axes(site, bound, {}) for bound in (loop.start, loop.stop))
    step = Axis(Var(f"v{loop.name}"), start, stop, loop.var, "O")
    axes = (*(axis for axis in site.block.axes if axis.kind == "S"), step)
    depth = site.depth_of(loop.var) or 0
    reducing = reduction_loops(site)
    guard = tuple(condition for condition in site.block.guard if reducing.isdisjoint(variables(condition)))
    host = site_of(replace(site.block, axes=axes, guard=guard), site.path, site.root)
    nest = nest_following(Block(fresh_name(kernel, name), axes, (store,)), host, depth, same_axes(axes))
    return insert_before(kernel, site, depth, nest, [owner.name])


@primitive('reduce block "{block}" online over loop {loop}')
def online_reduce(kernel: Function, block: Block, loop: For) -> Proposal:
    """Find a softmax's maximum and its sums in one pass of `loop`, rescaling the sums whenever the maximum grows.

    `block` is the maximum or one of the sums, and `loop` its outermost reduction loop. Split that loop first, and
    give the outer piece, to rescale once a tile and leave the inner piece free to be vectorized.
    """
    blocks = blocks_in(kernel.body)
    tops = [block] if _update(block, "max", "greatest") else [other for other in blocks if _as_sum(block, other)]
    sums = [total for top in tops[-1:] for other in blocks[blocks.index(top) :] if (total := _as_sum(other, top))]
    if not sums:
        raise Unproved("it is not part of a softmax", block.span, hint=_HINT)
    top, host = tops[-1], hoisted_site(site_for(kernel, block))
    cell = find(Reduce, top.body)[0].cells[0]
    if others := [other.name for other in blocks if other is not top and cell.buffer in written_buffers([other])]:
        raise Unproved(f'block "{others[0]}" also writes {cell.buffer.name}')
    step = loop_values(host).get(loop.var)
    in_order = step is not None and all(not isinstance(f, Atom) or f.kind == "floordiv" for f in step.factors())
    if not in_order or host.path[init_depth(host) :][:1] != tuple(lv for lv in host.path if lv.var is loop.var):
        raise Unproved(f"{loop.name} is not the outermost piece of its reduction loop")
    kernel, sums = _gather(kernel, top, sums, host, host.depth_of(loop.var) or 0)

    previous = Buffer(fresh_name(kernel, f"{cell.buffer.name}_before"), cell.dtype, cell.buffer.shape, "local")
    kernel = _add_before(kernel, top, loop, previous.name, Store(previous, cell.indices, cell))
    kernel = with_temporaries(kernel, previous)
    lowest = Const(float("-inf"), cell.dtype)
    for total in sums:
        # While every score so far is -inf, each term is 0. Only if that lasts to the end is the sum NaN.
        axis, peak = _reducing(total.block), total.peak
        is_early = all_of([Compare("lt", axis.var, to_expr(to_poly(axis.stop) - 1)), Compare("eq", peak, lowest)])
        guarded = _with_peak(total, Select(is_early, number(0, peak.dtype), peak))
        kernel = replace_blocks(kernel, {site_for(kernel, guarded).block: _rebodied(kernel, guarded)})
        old, own = Load(previous, peak.indices), find(Reduce, guarded.body)[0].cells[0]
        growth = Call("exp", (Binary("sub", old, peak),), peak.dtype)
        scale = cast(Select(Compare("eq", old, lowest), number(1, peak.dtype), growth), own.dtype)
        rescale = Store(own.buffer, own.indices, Binary("mul", own, scale), own.span)
        kernel = _add_before(kernel, guarded, loop, f"{guarded.name}_rescale", rescale)
    return Proposal(kernel)
