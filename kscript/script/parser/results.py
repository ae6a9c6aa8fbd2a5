"""What a kernel returns: arrays and numbers that the call allocates, and parameters that it hands back."""

import ast

from kscript.errors import KernelError
from kscript.ir import promotion
from kscript.ir.containers import ContainerType
from kscript.ir.nodes import Buffer, HandedBack, Load, Result, Store
from kscript.ir.promotion import Value
from kscript.ir.traverse import has_fixed_shape, is_fixed
from kscript.script.parser import arrays, containers
from kscript.script.parser.context import Context
from kscript.script.parser.values import Array, Computed, Container, describe


class Results:
    def __init__(self, context: Context, passed: list[object], node: ast.stmt) -> None:
        """`passed` are the values of the kernel's own parameters."""
        self.allocated: list[Result] = []
        self.handed_back: list[HandedBack] = []
        self._context, self._passed = context, passed
        self._node = (
            node.value if isinstance(node, ast.Return) and node.value else ast.copy_location(ast.Constant(None), node)
        )
        self._span = context.span(self._node)

    def add(self, thing: object) -> None:
        match thing:
            case Value():
                self._number(thing)
            case Container(buffer, part=""):
                self._hand_back(buffer, as_array=False)
            case Computed((Load(length),), of_list=Container(buffer)):
                self._context.body = [
                    stmt for stmt in self._context.body if getattr(stmt, "buffer", None) is not length
                ]
                self._hand_back(buffer, as_array=True)
            case Array(buffer, locate=None) if buffer in self._context.parameters:
                self._hand_back(buffer, as_array=False)
            case Array() | Computed():
                self._array(thing)
            case _:
                problem = (
                    f"a kernel returns arrays, numbers, lists and dicts, or one tuple of them, not {describe(thing)}"
                )
                raise KernelError(problem, self._span)

    def _is_free(self, buffer: Buffer) -> bool:
        is_plain = buffer.scope == "global" and not buffer.alignments and buffer not in self._context.parameters
        return is_plain and has_fixed_shape(buffer) and all(result.buffer is not buffer for result in self.allocated)

    def _hand_back(self, buffer: Buffer, as_array: bool) -> None:
        param = [*self._passed, *self._context.made].index(buffer)
        self.handed_back.append(HandedBack(len(self.allocated) + len(self.handed_back), param, as_array))

    def _number(self, value: Value) -> None:
        expr = promotion.concrete(value)
        if isinstance(expr, Load) and not expr.indices and self._is_free(expr.buffer):
            buffer = expr.buffer
        else:
            buffer = Buffer("result", expr.dtype, ())
            self._context.emit(Store(buffer, (), expr, self._span))
        self.allocated.append(Result(buffer, scalar=True, weak=value.weak))

    def _array(self, array: Array | Computed) -> None:
        context, span = self._context, self._span
        if isinstance(array, Array) and array.locate is None and self._is_free(array.buffer):
            self.allocated.append(Result(array.buffer))
        elif is_fixed(*array.shape):
            self.allocated.append(
                Result(arrays.stored(context, arrays.as_operand(context, array, span), "result", span).buffer)
            )
        elif len(array.shape) == 1:  # Only a list can get its length as the kernel runs.
            items = containers.new(context, self._node, "List", ContainerType(array.dtype))
            containers.extend(context, self._node, items, array)
            self._hand_back(items.buffer, as_array=True)
        else:
            raise KernelError(
                "the shape of this result depends on data or loops, which only an array of rank 1 may do",
                span,
                hint="Make it as large as it may get, and return the count beside it.",
            )
