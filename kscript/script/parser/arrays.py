"""Array expressions. The operators are those of `kscript.ops`, and here they become loops.

An elementwise result stays a formula until it is stored, so a whole expression runs as one loop nest.
"""

import ast
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeVar

from kscript import ops, te
from kscript.arith.convert import to_condition, to_expr, to_poly
from kscript.arith.poly import Poly
from kscript.errors import KernelError, Span
from kscript.ir import promotion
from kscript.ir.build import is_const
from kscript.ir.dtypes import DType
from kscript.ir.equality import equal
from kscript.ir.nodes import Assert, Binary, Buffer, Compare, Const, Expr, For, Load, Stmt, Store, Var
from kscript.ir.printer import expression
from kscript.ir.promotion import Value
from kscript.ir.traverse import rewrite_statements, subexpressions, variables
from kscript.ops.sizes import Dim, Judge, Shape, Size, as_dim, as_poly, judged_by
from kscript.script.parser import containers, temporaries
from kscript.script.parser.context import Context
from kscript.script.parser.values import Array, Computed, Container, as_number, whole
from kscript.te.function import stages_for
from kscript.te.loops import stage_loops
from kscript.te.tensor import Stage

_Result = TypeVar("_Result")


def require_equal(context: Context, span: Span, left: Poly, right: Poly, problem: str) -> None:
    if context.known.proves(left - right, right - left):
        return
    first, second = sorted((to_expr(left), to_expr(right)), key=expression)
    message = f"{problem}: the sizes {expression(first)} and {expression(second)} differ"
    gap = to_expr(to_poly(trip_count(first)) - to_poly(trip_count(second)))
    if isinstance(gap, Const) and gap.value:
        raise KernelError(message, span)
    context.require_of_shapes(Assert(Compare("eq", first, second), message, "value", span=span))


@dataclass(frozen=True, slots=True)
class _Checker(Judge):
    """Takes it that the shapes fit, and has the kernel check that they do."""

    context: Context
    span: Span

    def equal(self, left: Poly, right: Poly) -> bool:
        require_equal(self.context, self.span, left, right, "these shapes do not match")
        return True

    def holds(self, fact: Poly) -> bool:
        """Operators ask only whether something is amiss."""
        if not self.context.known.proves(-fact - 1):
            message = "this operation has no result on an empty array"
            self.context.require_of_shapes(Assert(to_condition(-fact - 1), message, "value", span=self.span))
        return False


def checked(context: Context, span: Span, operator: Callable[..., _Result], *args: Any, **options: Any) -> _Result:
    """Apply an operator. What it needs of symbolic sizes is checked as the kernel runs."""
    try:
        with judged_by(_Checker(context, span)):
            return operator(*args, **options)
    except (ValueError, TypeError) as error:
        raise KernelError(str(error), span) from None


def is_array(thing: object) -> bool:
    return isinstance(thing, (Array, Computed)) and bool(thing.shape)


def is_integer_array(thing: object) -> bool:
    return isinstance(thing, (Array, Computed)) and not thing.dtype.is_float


def dimensions(shape: Sequence[Expr]) -> Shape:
    return tuple(as_dim(to_poly(size)) for size in shape)


def as_operand(context: Context, thing: object, span: Span) -> ops.Array:
    if isinstance(thing, Container):
        thing = containers.as_computed(context, thing, span)
    if isinstance(thing, Computed):
        return thing.formula
    if isinstance(thing, tuple):
        thing = temporaries.from_numbers(context, thing, None, "items", span)
    if not isinstance(thing, Array) or not thing.shape:
        return ops.scalar(te.Formula(context.settle_number(as_number(thing), "operand", span)))
    array = thing
    return ops.Array(
        dimensions(array.shape),
        array.dtype,
        lambda index: te.Formula(Value(array.load(tuple(map(to_expr, index)), span))),
    )


def computed(formula: ops.Array, span: Span) -> Computed:
    return Computed(tuple(to_expr(as_poly(size)) for size in formula.shape), formula, span)


def _ready_to_broadcast(context: Context, formula: ops.Array, shapes: Sequence[Shape], span: Span) -> ops.Array:
    """A slice such as `A[:, :1]` may be empty, so only beside a longer axis is its length taken to be 1."""

    def is_short(size: Dim) -> bool:
        return context.known.proves(Poly.of(1) - as_poly(size))

    sizes = list(formula.shape)
    for axis in range(-len(sizes), 0):
        if isinstance(sizes[axis], Size) and is_short(sizes[axis]):
            beside = (shape[axis] for shape in shapes if len(shape) >= -axis)
            if not all(map(is_short, beside)) and _Checker(context, span).equal(as_poly(sizes[axis]), Poly.of(1)):
                sizes[axis] = 1
    return ops.Array(sizes, formula.dtype, formula.__getitem__)


def elementwise(context: Context, name: str, node: ast.expr, *things: object) -> Computed | Value:
    """One of numpy's functions, by its name."""
    span, operands = context.span(node), [as_operand(context, thing, context.span(node)) for thing in things]
    operands = [_ready_to_broadcast(context, each, [x.shape for x in operands], span) for each in operands]
    result = checked(context, span, ops.ELEMENTWISE[name], *(each if each.ndim else each[()] for each in operands))
    if name == "power":  # Its formula refuses some exponents, but not until an element is asked for.
        checked(context, span, result.__getitem__, [Poly.of(0)] * result.ndim)
    return computed(result, span) if result.ndim else result[()].value


def _is_clamped(size: Expr) -> bool:
    return isinstance(size, Binary) and size.op == "max" and (is_const(size.left, 0) or is_const(size.right, 0))


def trip_count(size: Expr) -> Expr:
    """A loop needs no `max(size, 0)`, and is easier to reason about without."""
    return (
        (size.right if is_const(size.left, 0) else size.left)
        if isinstance(size, Binary) and _is_clamped(size)
        else size
    )


def _emit(context: Context, stage: Stage, span: Span) -> None:
    def finish(stmt: Stmt) -> Stmt:
        if isinstance(stmt, For):
            return replace(stmt, stop=trip_count(stmt.stop), span=span)
        return replace(stmt, span=span) if isinstance(stmt, Store) else stmt

    for stmt in rewrite_statements(stage_loops(stage), finish):
        context.emit(stmt)


def _stage(target: Array, formula: ops.Array, span: Span) -> Stage:
    indices = tuple(Var(f"i{axis}") for axis in range(len(target.shape)))
    value = formula[map(Poly.of, indices)].astype(target.dtype)
    return Stage(indices, target.shape, (target.load(indices, span),), (value,))


def _reads_another_cell(stage: Stage) -> bool:
    """Whether an iteration may read a cell that a different one writes."""
    (target,), moving = stage.cells, set(stage.indices)
    return any(
        not equal(read, written) and not moving.isdisjoint(variables(read, written))
        for load in subexpressions(stage.formulas[0].value.expr)
        if isinstance(load, Load) and load.buffer is target.buffer
        for read, written in zip(load.indices, target.indices, strict=True)
    )


def _fill(context: Context, target: Array, formula: ops.Array, span: Span) -> None:
    stage = _stage(target, formula, span)
    for earlier in stages_for(stage.formulas):
        for buffer in earlier.buffers:
            temporaries.declare(context, buffer)
        _emit(context, earlier, span)
    _emit(context, stage, span)


def stored(context: Context, formula: ops.Array, name: str, span: Span, dtype: DType | None = None) -> Array:
    """A new temporary that holds an operator's result."""
    buffer = Buffer(name, dtype or formula.dtype, computed(formula, span).shape)
    temporaries.declare(context, buffer)
    _fill(context, whole(buffer), formula, span)
    return whole(buffer)


def evaluated(context: Context, formula: ops.Array, node: ast.expr) -> Array | Value:
    """The result of an operator that loops, computed at once so that nothing repeats it."""
    name, span = context.target_names.get(node, ("total",))[0], context.span(node)
    if formula.ndim:
        return stored(context, formula, name, span)
    buffer = context.new_scalar(name, formula.dtype, assigned_once=True)
    _fill(context, whole(buffer), formula, span)
    return Value(Load(buffer, (), span))


def assign(context: Context, target: Array, thing: object, span: Span) -> None:
    """`target[...] = thing`, as if all of the right side were computed first."""
    context.check_writable(target)
    overwrite(context, target, thing, span)


def overwrite(context: Context, target: Array, thing: object, span: Span) -> None:
    if isinstance(thing, Value):
        thing = promotion.cast(thing, target.dtype)
    shape = dimensions(target.shape)
    formula = _ready_to_broadcast(context, as_operand(context, thing, span), [shape], span)
    spread = checked(context, span, ops.broadcast_to, formula, shape=shape)
    if _reads_another_cell(_stage(target, spread, span)):
        saved = as_operand(context, stored(context, formula, f"{target.buffer.name}_new", span, target.dtype), span)
        spread = checked(context, span, ops.broadcast_to, saved, shape=shape)
    _fill(context, target, spread, span)
