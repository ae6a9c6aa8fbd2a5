"""A kernel's parameters as a C function has them, and the program that checks them and works out the shapes."""

from collections.abc import Collection, Iterator
from functools import reduce
from itertools import combinations
from typing import NamedTuple

from kscript.ir.build import ZERO, all_of, any_of
from kscript.ir.dtypes import INT64
from kscript.ir.nodes import Assert, Binary, Buffer, Compare, Const, Expr, Function, Stmt, Store, Var
from kscript.ir.program import ArrayArgument, Program
from kscript.ir.traverse import substitution, written_buffers
from kscript.lower.arguments import solve_sizes


class CSignature(NamedTuple):
    """The C function takes `parameters`, then `results`, then `sizes`. The pairs `in_place` may be one array."""

    name: str
    parameters: tuple[Buffer | Var, ...]
    results: tuple[Buffer, ...]
    sizes: tuple[Var, ...]
    written: Collection[Buffer]
    in_place: Collection[tuple[Buffer, Buffer]]

    @property
    def values(self) -> tuple[Buffer | Var, ...]:
        return (*self.parameters, *self.results, *self.sizes)

    @property
    def arrays(self) -> list[Buffer]:
        return [value for value in self.values if isinstance(value, Buffer)]

    def table_offset(self, array: Buffer) -> int:
        """Where the table that `measuring_program` fills has this array's shape, which its strides follow."""
        return 2 * sum(len(earlier.shape) for earlier in self.arrays[: self.arrays.index(array)])

    @property
    def table_length(self) -> int:
        return 2 * sum(len(array.shape) for array in self.arrays)


def c_signature(function: Function, in_place: Collection[tuple[int, int]]) -> CSignature:
    """`in_place` holds the positions of inputs and outputs."""
    parameters, results = [param.value for param in function.params], [each.buffer for each in function.results]
    arrays = {position: value for position, value in enumerate(parameters) if isinstance(value, Buffer)}
    sizes = tuple(solution.size for solution in solve_sizes(function))
    written, pairs = {*written_buffers(function.body), *results}, [(arrays[a], arrays[b]) for a, b in in_place]
    return CSignature(function.name, tuple(parameters), tuple(results), sizes, written, pairs)


def _require(message: str, *alternatives: Expr) -> Assert:
    return Assert(any_of(alternatives), message, "value")


def measuring_program(signature: CSignature) -> Program:
    """Takes each value of the C function as a scalar, with an address for an array, and then the table to fill."""
    scalars = {
        value: Var(value.name, INT64 if isinstance(value, Buffer) else value.dtype, "scalar")
        for value in signature.values
    }
    in_scalars = substitution({value: scalar for value, scalar in scalars.items() if isinstance(value, Var)})
    shapes = {array: tuple(map(in_scalars, array.shape)) for array in signature.arrays}
    table = Buffer("table", INT64, (Const(signature.table_length),))

    def span(array: Buffer, axis: int = 0) -> Expr:
        return reduce(lambda total, length: Binary("mul", total, length), shapes[array][axis:], _item_bytes(array))

    def is_empty(array: Buffer) -> Expr:
        return Compare("eq", span(array), ZERO)

    def statements() -> Iterator[Stmt]:
        for size in signature.sizes:
            yield _require(f"the size {size.name} is negative", Compare("ge", scalars[size], ZERO))
        for array, shape in shapes.items():
            lengths = all_of(Compare("ge", length, ZERO) for length in shape)
            yield _require(f"these sizes give {array.name} a negative length", lengths)
            yield _require(f"{array.name} is a null pointer", Compare("ne", scalars[array], ZERO), is_empty(array))
            strides = (span(array, axis + 1) for axis in range(len(shape)))
            for at, number in enumerate((*shape, *strides), signature.table_offset(array)):
                yield Store(table, (Const(at),), number)
        for one, other in combinations(shapes, 2):
            if one in signature.written or other in signature.written:
                ways = [is_empty(one), is_empty(other)]
                for low, high in ((one, other), (other, one)):
                    ways.append(Compare("le", Binary("add", scalars[low], span(low)), scalars[high]))
                    if (low, high) in signature.in_place:
                        pairs = zip((scalars[low], *shapes[low]), (scalars[high], *shapes[high]), strict=True)
                        ways.append(all_of(Compare("eq", *pair) for pair in pairs))
                yield _require(f"{one.name} and {other.name} overlap in memory, and one of them is written", *ways)

    return Program("measure", (*scalars.values(), ArrayArgument(table, (), (), True)), (), (), tuple(statements()))


def _item_bytes(array: Buffer) -> Expr:
    return Const(array.dtype.bytes)
