"""What a kernel's IR says about its calls: its `Interface`, and the sizes that given shapes stand for."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from math import prod

from kscript.driver.work import statements_run
from kscript.ir.evaluate import evaluate
from kscript.ir.nodes import Buffer, Const, Expr, Function, Param, Var
from kscript.ir.traverse import subexpressions, variables, written_buffers
from kscript.lower.arguments import Solution, solve_sizes
from kscript.runtime.arguments import Array
from kscript.runtime.interface import Interface, Output, Parameter

_LONG_CALL = 100_000  # statements


def _elements_of_long_call(function: Function) -> int:
    sizes = [solution.size for solution in solve_sizes(function)]
    for bits in range(0, 20 if sizes else 1, 2):
        values = dict.fromkeys(sizes, 1 << bits)
        statements = statements_run(function.body, values)
        if statements is None or statements >= _LONG_CALL:
            if statements is None or not bits:
                return 0
            shapes = ([evaluate(length, values) for length in buffer.shape] for buffer in function.arguments)
            with suppress(KeyError):  # a result whose shape is a scalar parameter
                return min(sum(map(prod, shapes)), _LONG_CALL)
    return _LONG_CALL


def interface_of(function: Function) -> Interface:
    written = written_buffers(function.body)

    def describe(param: Param) -> Parameter:
        value, default = param.value, None if param.default is None else param.default.value
        rank = len(value.shape) if isinstance(value, Buffer) else None
        return Parameter(param.name, value.dtype, rank, value in written, param.keyword_only, default)

    outputs = (
        Output(result.buffer.dtype, None if result.scalar else len(result.buffer.shape), result.weak)
        for result in function.results
    )
    parameters, large = (
        tuple(describe(param) for param in function.params if not param.made),
        _elements_of_long_call(function),
    )
    has_containers = any(buffer.container for buffer in function.arguments)
    handed_back = tuple((back.position, back.param) for back in function.handed_back)
    return Interface(
        function.name, parameters, tuple(outputs), function.returns_tuple, large, has_containers, handed_back
    )


def _shape_error(
    name: str, buffer: Buffer, shape: tuple[int, ...], sizes: Mapping[Var, int], solutions: Sequence[Solution]
) -> ValueError:
    from kscript.ir.printer import expression

    def shown(lengths: Sequence[object]) -> str:
        return f"({', '.join(map(str, lengths))}{',' * (len(lengths) == 1)})"

    def known(length: Expr) -> object:
        return evaluate(length, sizes) if variables(length) <= sizes.keys() else expression(length)

    declared, expected = shown(list(map(expression, buffer.shape))), shown(list(map(known, buffer.shape)))
    message = f"{name}: {buffer.name} must have shape {declared}{f' = {expected}' * (expected != declared)}"
    used = set(subexpressions(*buffer.shape))
    origins = [
        f"{solution.size.name} = {sizes[solution.size]} from axis {solution.axis} of {solution.buffer.name}"
        for solution in solutions
        if solution.size in used and solution.size in sizes
    ]
    return ValueError(f"{message}, but got {shape}" + f"; {', '.join(origins)}" * bool(origins))


def bind_sizes(function: Function, arrays: Sequence[Array]) -> dict[Var, int]:
    """The sizes and integer scalars of a call, given an array for each parameter. Refuses shapes that do not fit."""
    given = {param.value: array for param, array in zip(function.params, arrays, strict=True)}
    sizes = {value: int(array) for value, array in given.items() if isinstance(value, Var) and value.dtype.is_integer}
    solutions = solve_sizes(function)
    for solution in solutions:
        shape = given[solution.buffer].shape
        length = shape[solution.axis]
        size = evaluate(solution.value(Const(length)), sizes)
        if size < 0 or evaluate(solution.buffer.shape[solution.axis], sizes | {solution.size: size}) != length:
            raise _shape_error(function.name, solution.buffer, shape, sizes, solutions)
        sizes[solution.size] = size
    for buffer, array in given.items():
        if isinstance(buffer, Buffer) and array.shape != tuple(evaluate(length, sizes) for length in buffer.shape):
            raise _shape_error(function.name, buffer, array.shape, sizes, solutions)
    return sizes
