"""`with ks.block():`, what may be declared in it, and the marks that a schedule leaves in a loop."""

import ast
from collections.abc import Callable
from dataclasses import replace
from functools import partial

from kscript.errors import KernelError
from kscript.ir.build import ZERO, conjuncts
from kscript.ir.launches import MOST_STAGES
from kscript.ir.nodes import (
    Axis,
    AxisKind,
    Block,
    Body,
    Checked,
    Expr,
    Prefetch,
    Reduce,
    Stmt,
    Store,
    Var,
)
from kscript.ir.promotion import Value
from kscript.ir.tensor_cores import TENSOR_INTRINSICS
from kscript.ir.traverse import read_buffers, rewrite_statements, substitution, written_buffers
from kscript.ir.updates import as_update
from kscript.script import functions
from kscript.script.parser import calls, expressions, indexing, statements
from kscript.script.parser.context import Context, OpenBlock, OpenLoop
from kscript.script.parser.flow import assigned_names, merge_scopes
from kscript.script.parser.values import as_array, as_constant, as_integer, as_number, as_text, weak

_AXIS_KINDS: dict[str, AxisKind] = {"S": "S", "R": "R", "O": "O"}


def _open_block(context: Context, node: ast.Call) -> OpenBlock:
    block = context.frame.enclosing[-1] if context.frame.enclosing else None
    if not isinstance(block, OpenBlock) or block.body is not context.body:
        raise context.error(f"{ast.unparse(node.func)} belongs directly inside `with ks.block():`", node)
    return block


def _over_loops(context: Context, block: OpenBlock, expr: Expr, what: str) -> Expr:
    if context.reads_memory(expr):
        hint = "Use a local or an if statement for what depends on data."
        raise KernelError(f"{what} is made of loop variables and sizes, but this reads data", hint=hint)
    return substitution({axis.var: axis.binding for axis in block.axes})(expr)


def _add_axis(
    context: Context, node: ast.Call, name: str, bounds: tuple[Expr, Expr], value: Expr, kind: AxisKind
) -> Value:
    block = _open_block(context, node)
    over_axes = substitution({axis.binding: axis.var for axis in block.axes if isinstance(axis.binding, Var)})
    start, stop = map(over_axes, bounds)
    axis = Axis(Var(name), start, stop, _over_loops(context, block, value, "an axis"), kind)
    block.axes.append(axis)
    context.bounds[axis.var] = start, stop
    return weak(axis.var)


def _axis_name(context: Context, node: ast.Call, position: int) -> str:
    names = context.target_names.get(node, ())
    return (position < len(names) and names[position]) or "v"


def _axis(kind: AxisKind, context: Context, node: ast.Call, /, extent: object, value: object) -> Value:
    start, stop = extent if isinstance(extent, tuple) and len(extent) == 2 else (weak(ZERO), extent)
    bounds = as_integer(start, "an axis's start"), as_integer(stop, "an axis's extent")
    return _add_axis(context, node, _axis_name(context, node, 0), bounds, as_integer(value, "an axis"), kind)


def _remap(context: Context, node: ast.Call, kinds: object, loops: object) -> object:
    letters = as_text(kinds, "the kinds of the axes")
    if not isinstance(loops, tuple) or len(loops) != len(letters) or not set(letters) <= set(_AXIS_KINDS):
        raise KernelError(
            "ks.axis.remap takes one letter for each loop in its list",
            hint='S is spatial, R reduces and O is ordered: ks.axis.remap("SSR", [i, j, k]).',
        )
    axes = []
    for position, (letter, loop) in enumerate(zip(letters, loops, strict=True)):
        var = as_number(loop).expr
        if var not in context.bounds:
            hint = "For any other value, write ks.axis.spatial(extent, value) or ks.axis.reduce(extent, value)."
            raise KernelError("ks.axis.remap takes the variables of loops with a step of 1", hint=hint)
        name = _axis_name(context, node, position)
        axes.append(_add_axis(context, node, name, context.bounds[var], var, _AXIS_KINDS[letter]))
    return axes[0] if len(axes) == 1 else tuple(axes)


def _where(context: Context, node: ast.Call) -> None:
    block = _open_block(context, node)
    if len(node.args) != 1 or node.keywords:
        raise KernelError("ks.where takes one condition", hint="To pick a value, write `x if condition else y`.")
    if block.body:
        raise KernelError("ks.where guards the whole block, so it must come before the block's statements")
    block.guard += conjuncts(_over_loops(context, block, expressions.condition(context, node.args[0]).expr, "a guard"))


def _declare_regions(writes: bool, context: Context, node: ast.Call) -> None:
    block = _open_block(context, node)
    nodes = [part for arg in node.args for part in (arg.elts if isinstance(arg, (ast.List, ast.Tuple)) else [arg])]
    regions = [indexing.region(context, part) for part in nodes]
    if writes:
        block.writes = [*(block.writes or ()), *regions]
    else:
        block.reads = [*(block.reads or ()), *regions]


def _atomic(context: Context, node: ast.Call) -> None:
    _open_block(context, node).atomic = context.span(node)


def _open_loop(context: Context, node: ast.Call) -> OpenLoop:
    loop = context.frame.enclosing[-1] if context.frame.enclosing else None
    if not isinstance(loop, OpenLoop):
        raise KernelError(f"{ast.unparse(node.func)} belongs directly inside a loop")
    return loop


def _pipeline(context: Context, node: ast.Call, /, stages: object) -> None:
    if not 1 <= (count := as_constant(stages, "the number of stages")) <= MOST_STAGES:
        raise KernelError(f"the number of stages must be from 1 to {MOST_STAGES}, not {count}")
    _open_loop(context, node).stages = count


def _tensorize(context: Context, node: ast.Call, /, intrinsic: object) -> None:
    if (name := as_text(intrinsic, "an intrinsic")) not in TENSOR_INTRINSICS:
        raise KernelError(f"there is no intrinsic {name!r}; the intrinsics are {', '.join(TENSOR_INTRINSICS)}")
    _open_loop(context, node).intrinsic = name


def _store_at(context: Context, node: ast.Call, /, *buffers: object) -> None:
    loop = _open_loop(context, node)
    for array in map(as_array, buffers):
        if array.buffer not in context.temporaries:
            raise KernelError(f"ks.store_at takes a temporary made at the top of the kernel, not {array.buffer.name}")
        loop.stores.append(array.buffer)


def _prefetch(context: Context, node: ast.Call) -> None:
    if len(node.args) != 1 or node.keywords:
        raise KernelError("ks.prefetch takes one element, such as A[i, j]")
    cell = indexing.cell(context, node.args[0])
    context.emit(Prefetch(cell.buffer, tuple(at.value if isinstance(at, Checked) else at for at in cell.indices)))


def _atomically(context: Context, block: OpenBlock) -> Body:
    updates = []

    def mark(stmt: Stmt) -> Stmt:
        update = as_update(stmt) if isinstance(stmt, Store) and stmt.buffer not in context.scalars else stmt
        if not isinstance(update, Reduce):
            return stmt
        updates.append(update)
        return replace(update, atomic=True)

    body = rewrite_statements(tuple(block.body), mark)
    if not updates:
        raise KernelError("this block has no update, such as `h[k] += 1`, for ks.atomic to apply to", block.atomic)
    return body


def _block_options(_: Context, node: ast.Call, name: object = "", streaming: object = None) -> tuple[str, bool]:
    return as_text(name, "a block's name"), streaming is not None and bool(as_constant(streaming, "streaming"))


def _block(context: Context, stmt: ast.With, node: ast.Call) -> None:
    name, streaming = calls.apply(_block_options, context, node)
    frame = context.frame
    before = dict(frame.scope)
    with context.nested() as body:
        block = OpenBlock(body)
        frame.enclosing.append(block)
        statements.translate(context, stmt.body)
        frame.enclosing.pop()
    ends = [frame.scope, before] if block.guard else [frame.scope]
    frame.scope, frame.reachable = merge_scopes(context.key(stmt), ends, assigned_names(stmt.body)), True
    if not name:
        written = [buffer for buffer in written_buffers(body) if buffer not in context.scalars]
        name = written[0].name if written else "block"
    whole = _atomically(context, block) if block.atomic else tuple(body)
    result = Block(name, tuple(block.axes), whole, block.init or (), tuple(block.guard), streaming, context.span(node))
    if block.reads is not None or block.writes is not None:
        context.declarations.append((result, block.reads, block.writes))
    context.emit(result)


def _init(context: Context, stmt: ast.With, node: ast.Call) -> None:
    block, frame = _open_block(context, node), context.frame
    if block.init is not None or node.args or node.keywords:
        raise context.error("a block has one `with ks.init():`, without arguments", node)
    with context.nested() as body:
        statements.translate(context, stmt.body)
    if late := context.scalars & set(read_buffers(body)) & set(written_buffers(block.body)):
        name = min(buffer.name for buffer in late)
        raise context.error(f"an init runs before the reduction starts, when {name} has no value yet", node)
    block.init, frame.reachable = tuple(body), True
    for name in assigned_names(stmt.body):  # an init runs at another time, so its locals stay inside it
        frame.scope.pop(name, None)
        frame.init_locals.add(name)


def with_statement(context: Context, stmt: ast.With) -> None:
    node = stmt.items[0].context_expr
    if isinstance(node, ast.Call) and len(stmt.items) == 1 and stmt.items[0].optional_vars is None:
        callee = expressions.evaluate(context, node.func)
        if callee is functions.block:
            return _block(context, stmt, node)
        if callee is functions.init:
            return _init(context, stmt, node)
    raise context.error("in a kernel, `with` takes one ks.block(...) or ks.init(), and no `as`", node)


HANDLERS: dict[object, Callable[..., object]] = {
    functions.axis.remap: _remap,
    functions.axis.spatial: partial(_axis, "S"),
    functions.axis.reduce: partial(_axis, "R"),
    functions.axis.ordered: partial(_axis, "O"),
    functions.atomic: _atomic,
    functions.store_at: _store_at,
    functions.pipeline: _pipeline,
    functions.tensorize: _tensorize,
}

# These read their arguments' syntax themselves.
DECLARATIONS: dict[int, Callable[[Context, ast.Call], object]] = {
    id(functions.where): _where,
    id(functions.reads): partial(_declare_regions, False),
    id(functions.writes): partial(_declare_regions, True),
    id(functions.prefetch): _prefetch,
}
