"""The opening of a lowered kernel: bind the sizes and strides, and decline arguments that this variant cannot serve."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import reduce

from kscript.errors import KernelError, Span
from kscript.ir.build import ONE, ZERO, is_const
from kscript.ir.dtypes import FLOAT64
from kscript.ir.nodes import (
    Allocate,
    Assert,
    Binary,
    BinaryOp,
    Body,
    Buffer,
    Call,
    Cast,
    Compare,
    Const,
    Expr,
    Function,
    Let,
    Stmt,
    Unary,
    Var,
)
from kscript.ir.program import ArrayArgument
from kscript.ir.traverse import all_expressions, find, subexpressions, variables, written_buffers

_LARGEST_PRODUCT = Const(float(1 << 63), FLOAT64)


@dataclass(frozen=True, slots=True)
class Solution:
    """An axis of a parameter that has length `factor * size + offset`, where both depend on earlier sizes only."""

    size: Var
    buffer: Buffer
    axis: int
    factor: Expr = ONE
    offset: Expr = ZERO

    def value(self, length: Expr) -> Expr:
        """The size, given the length of the axis."""
        scaled = _combine("sub", length, self.offset)
        return scaled if is_const(self.factor, 1) else Binary("floordiv", scaled, self.factor)


def _combine(op: BinaryOp, left: Expr, right: Expr) -> Expr:
    """`add`, `sub` or `mul`, with constants folded."""
    if isinstance(left, Const) and isinstance(right, Const):
        x, y = left.value, right.value
        return Const(x * y if op == "mul" else x + y if op == "add" else x - y)
    if op == "mul" and (is_const(left, 0) or is_const(right, 0)):
        return ZERO
    neutral = int(op == "mul")
    if is_const(right, neutral):
        return left
    return right if op != "sub" and is_const(left, neutral) else Binary(op, left, right)


def _linear(expr: Expr, size: Var) -> tuple[Expr, Expr] | None:
    """`expr` as a factor of `size` and an offset, if it has that form."""
    if expr is size:
        return ONE, ZERO
    if size not in variables(expr):
        return ZERO, expr
    match expr:
        case Unary("neg", value):
            return _linear(Binary("sub", ZERO, value), size)
        case Binary("add" | "sub" | "mul" as op, left, right):
            first, second = _linear(left, size), _linear(right, size)
            if first is None or second is None:
                return None
            offset = _combine(op, first[1], second[1])
            if op != "mul":
                return _combine(op, first[0], second[0]), offset
            if is_const(first[0], 0):
                return _combine("mul", left, second[0]), offset
            if is_const(second[0], 0):
                return _combine("mul", first[0], right), offset
    return None


def _sizes_in(*roots: Expr) -> list[Var]:
    return [expr for expr in subexpressions(*roots) if isinstance(expr, Var) and expr.role == "size"]


def _arrays(function: Function) -> list[Buffer]:
    return [param.value for param in function.params if isinstance(param.value, Buffer)]


def solve_sizes(function: Function) -> list[Solution]:
    """How each size follows from the arguments' shapes, in the order in which to work them out."""
    axes = [(buffer, axis, length) for buffer in _arrays(function) for axis, length in enumerate(buffer.shape)]
    solved: dict[Var, Solution] = {}
    for buffer, axis, length in axes:
        if isinstance(length, Var) and length.role == "size":
            solved.setdefault(length, Solution(length, buffer, axis))
    formulas = [entry for entry in axes if not isinstance(entry[2], (Var, Const))]

    def candidates() -> Iterator[Solution]:
        for buffer, axis, length in formulas:
            unknown = [size for size in _sizes_in(length) if size not in solved]
            form = _linear(length, unknown[0]) if len(unknown) == 1 else None
            if form is not None and not is_const(form[0], 0):
                yield Solution(unknown[0], buffer, axis, *form)

    # A factor that is not a constant may be 0 at run time, and then tells nothing, so it is the last resort.
    while best := max(candidates(), key=lambda solution: isinstance(solution.factor, Const), default=None):
        solved[best.size] = best
    return list(solved.values())


def check_sizes_are_determined(function: Function, span: Span | None = None) -> None:
    """Refuse a kernel that uses a size which no call could supply."""
    statements = (*function.requires, *function.body)
    allocated = (allocation.buffer for allocation in find(Allocate, function.body))
    lengths = [length for buffer in (*function.arguments, *function.temporaries, *allocated) for length in buffer.shape]
    used = [*_sizes_in(*lengths), *(expr for expr in all_expressions(statements) if isinstance(expr, Var))]
    known = {solution.size for solution in solve_sizes(function)}
    known.update(param.value for param in function.params if isinstance(param.value, Var))
    for size in used:
        if size.role == "size" and size not in known:
            name = size.name
            raise KernelError(
                f"the size {name} of {function.name} cannot be determined from the shapes of its arguments",
                span,
                hint=f"Give some parameter an axis such as {name}, {name} + 2 or 2 * {name}, or take `{name}: int`.",
            )


def _decline_unless(condition: Expr) -> Assert:
    return Assert(condition, "", "decline")


def _join(op: BinaryOp, conditions: list[Expr]) -> Expr:
    """Without branches, which would cost more to compile and to run than the comparisons do."""
    return reduce(lambda left, right: Binary(op, left, right), conditions)


def _shape_checks(argument: ArrayArgument, solutions: list[Solution]) -> Iterator[Stmt]:
    buffer = argument.buffer
    defining = {solution.axis for solution in solutions if solution.buffer is buffer}
    for axis, (expected, length) in enumerate(zip(buffer.shape, argument.shape, strict=True)):
        if axis in defining and isinstance(expected, Var):
            continue
        for expr in subexpressions(expected):
            if isinstance(expr, Binary) and expr.op == "mul":  # a product that wrapped could match by accident
                product = Binary("mul", Cast(FLOAT64, expr.left), Cast(FLOAT64, expr.right))
                yield _decline_unless(Compare("lt", Call("abs", (product,), FLOAT64), _LARGEST_PRODUCT))
        yield _decline_unless(Compare("eq", length, expected))


def _stride_checks(argument: ArrayArgument) -> Iterator[Stmt]:
    buffer = argument.buffer
    item = Const(buffer.dtype.bytes)
    dense: Expr = item
    matches: list[Expr] = []
    for axis in reversed(range(len(buffer.shape))):
        length, actual, expected = argument.shape[axis], argument.byte_strides[axis], dense
        if buffer.strides is not None:
            stride = buffer.strides[axis]
            if isinstance(stride, Var):
                yield Let(stride, Binary("floordiv", actual, item))
            expected = _combine("mul", stride, item)
        matches.append(Binary("or", Compare("eq", actual, expected), Compare("le", length, ONE)))
        dense = _combine("mul", dense, length)
    if len(matches) > 1:
        empty: list[Expr] = [Compare("eq", length, ZERO) for length in argument.shape]
        yield _decline_unless(_join("or", [_join("and", matches), *empty]))
    elif matches:
        yield _decline_unless(matches[0])


def bind_arguments(function: Function, may_alias: frozenset[Buffer]) -> tuple[tuple[ArrayArgument | Var, ...], Body]:
    """`Program.arguments`, and the statements that open `Program.checks`."""
    written = set(written_buffers(function.body))
    arrays = {}
    for buffer in _arrays(function):
        axes = range(len(buffer.shape))
        shape = tuple(Var(f"{buffer.name}_length_{axis}", role="size") for axis in axes)
        byte_strides = tuple(Var(f"{buffer.name}_byte_stride_{axis}", role="scalar") for axis in axes)
        arrays[buffer] = ArrayArgument(buffer, shape, byte_strides, buffer in written, buffer in may_alias)

    checks: list[Stmt] = []
    solutions = solve_sizes(function)
    for solution in solutions:
        length = arrays[solution.buffer].shape[solution.axis]
        value = solution.value(length)
        if value is not length:
            checks.append(_decline_unless(Compare("ge", value, ZERO)))
        checks.append(Let(solution.size, value))
    for argument in arrays.values():
        checks += _shape_checks(argument, solutions)
        checks += _stride_checks(argument)
    values = (param.value for param in function.params)
    return tuple(arrays[value] if isinstance(value, Buffer) else value for value in values), tuple(checks)
