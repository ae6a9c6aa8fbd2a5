"""Calls. A function is recognised by identity, so it may be imported under any name."""

import ast
import inspect
import math
from collections.abc import Callable, Mapping
from functools import cache, partial, reduce
from types import FunctionType, MethodType
from typing import Any, Literal, TypeAlias

import numpy as np

from kscript import ops
from kscript.errors import KernelError
from kscript.ir import promotion
from kscript.ir.dtypes import BFLOAT16, BOOL, FLOAT64, INT64
from kscript.ir.nodes import Call, Checked, Var
from kscript.ir.operations import NUMPY_NAMES, OPERATIONS
from kscript.ir.promotion import Value, literal
from kscript.ir.reducers import REDUCERS
from kscript.script import annotations, elementwise, functions, routines
from kscript.script.annotations import ElementType
from kscript.script.containers import Container as ContainerClass
from kscript.script.containers import is_container_class
from kscript.script.elementwise import MATH_AS_NUMPY
from kscript.script.parser import (
    array_calls,
    arrays,
    blocks,
    containers,
    expressions,
    indexing,
    inlining,
    library,
    ranges,
    temporaries,
)
from kscript.script.parser.context import Context
from kscript.script.parser.values import (
    Array,
    ArrayType,
    Computed,
    Container,
    Method,
    as_array,
    as_constant,
    as_element_type,
    as_integer,
    as_number,
    describe,
    weak,
)

# A handler takes the context, the call's node, and then the call's own arguments, evaluated.
Handler: TypeAlias = Callable[..., object]


def _check_count(node: ast.Call, args: tuple[object, ...], count: int) -> None:
    if len(args) != count:
        raise KernelError(f"{ast.unparse(node.func)} takes {count} argument{'s' * (count > 1)}, but gets {len(args)}")


def _numbers(node: ast.Call, args: tuple[object, ...], count: int) -> list[Value]:
    _check_count(node, args, count)
    return [as_number(arg) for arg in args]


def operation(name: str, context: Context, node: ast.Call, /, *args: object) -> Value:
    values = _numbers(node, args, OPERATIONS[name].arity)
    result = context.compute(OPERATIONS[name].apply, *values)
    constants = [value.constant for value in values]
    if None in constants or not isinstance(result.expr, Call):
        return result
    if result.dtype.is_float:
        constants = [promotion.cast(value, FLOAT64, weak=True).constant for value in values]
    if result.expr.name in elementwise.__all__:
        return literal(getattr(elementwise, result.expr.name)(*constants))
    return literal(float(getattr(np, result.expr.name)(*constants)))


def _vector(context: Context, node: ast.Call, thing: object) -> object:
    """What Python's sum, min, max, any and all take."""
    if isinstance(thing, Container) and thing.is_dict:
        return containers.construct("List", None, context, node, thing)
    if not (isinstance(thing, (Container, tuple)) or (isinstance(thing, (Array, Computed)) and len(thing.shape) == 1)):
        raise KernelError(f"an array of rank 1, a list or a tuple is needed here, but this is {describe(thing)}")
    return thing


def _builtin(name: str, context: Context, node: ast.Call, items: object, /) -> object:
    return array_calls.METHODS[name](context, node, _vector(context, node, items))


def _extreme(op: Literal["min", "max"], context: Context, node: ast.Call, /, *args: object) -> object:
    if len(args) == 1 and not isinstance(args[0], tuple):
        return array_calls.METHODS[op](context, node, _vector(context, node, args[0]))
    args = args[0] if len(args) == 1 and isinstance(args[0], tuple) else args
    if not args:
        raise KernelError(f"{op} takes two or more numbers, or an array")
    return reduce(partial(promotion.binary, op), map(as_number, args))


def _whole(rounding: Literal["floor", "ceil", "trunc", "rint"], _: Context, node: ast.Call, /, *args: object) -> Value:
    return promotion.whole(rounding, *_numbers(node, args, 1))


def _float(_: Context, node: ast.Call, value: object, /) -> Value:
    if not isinstance(value, str):
        return promotion.cast(as_number(value), FLOAT64, weak=True)
    try:
        return literal(float(value))
    except ValueError:
        raise KernelError(f"{value!r} is not a number") from None


def _bool(_: Context, node: ast.Call, value: object, /) -> Value:
    return promotion.cast(promotion.truth(as_number(value)), BOOL, weak=True)


def cast(context: Context, node: ast.Call, x: object, dtype: object) -> object:
    if arrays.is_array(x):
        return array_calls.METHODS["astype"](context, node, x, dtype)
    return promotion.cast(as_number(x), as_element_type(dtype))


def item(_: Context, node: ast.Call, value: Value, /) -> Value:
    dtype = value.dtype
    return promotion.cast(value, FLOAT64 if dtype.is_float else BOOL if dtype is BOOL else INT64, weak=True)


def _length(_: Context, node: ast.Call, thing: object, /) -> Value:
    if isinstance(thing, tuple):
        return literal(len(thing))
    if isinstance(thing, Container):
        return containers.length(thing)
    if not isinstance(thing, (Array, Computed)) or not thing.shape:
        raise KernelError(f"{describe(thing)} has no length")
    return weak(thing.shape[0])


def _divmod(context: Context, node: ast.Call, /, *args: object) -> tuple[Value, Value]:
    return operation("floordiv", context, node, *args), operation("mod", context, node, *args)


def _logarithm(context: Context, node: ast.Call, /, *args: object) -> object:
    if len(args) == 2:
        return library.run(routines.numeric.log_to_base, context, node, *args)
    return operation("log", context, node, *args)


def _tuple(_: Context, node: ast.Call, items: object, /) -> object:
    if not isinstance(items, tuple):
        raise KernelError(f"the length of a tuple must be known, so {describe(items)} cannot become one")
    return items


def _result_type(_: Context, node: ast.Call, first: object, /, *others: object) -> ElementType:
    def as_value(thing: object) -> Value:
        if isinstance(thing, Value):
            return thing
        return Value(Var("", thing.dtype if isinstance(thing, (Array, Computed)) else as_element_type(thing)))

    return ElementType(promotion.common_type(*map(as_value, (first, *others))))


def _sorted(context: Context, node: ast.Call, items: object, /) -> Container:
    copy = containers.construct("List", None, context, node, items)
    library.run(routines.ordering.sort_in_place, context, node, copy)
    return copy


def _limits(kind: Callable[[Any], object], _: Context, node: ast.Call, dtype: object, /) -> object:
    element = as_element_type(dtype)
    if element is BOOL or element is BFLOAT16 or element.is_float != (kind is np.finfo):
        raise KernelError(f"{ast.unparse(node.func)} does not describe {element}")
    return kind(element.numpy)


def _buffer_type(_: Context, node: ast.Call, shape: object, dtype: object = "float32") -> ArrayType:
    return indexing.array_type(shape, as_element_type(dtype))


def _checked(context: Context, node: ast.Call, value: object, size: object, from_end: object = None) -> Value:
    wraps = from_end is not None and bool(as_constant(from_end, "from_end"))
    index = as_integer(value, "an index")
    return weak(Checked(index, as_integer(size, "a size"), wraps, "ks.checked", context.span(node)))


def _best(reducer: str, _: Context, node: ast.Call, best: object, candidate: object) -> object:
    paired = isinstance(best, tuple)
    sides = [side if isinstance(side, tuple) else (side,) for side in (best, candidate)]
    if paired != isinstance(candidate, tuple) or any(len(side) != 1 + paired for side in sides):
        raise KernelError(f"ks.{reducer} takes two numbers, or two (value, index) pairs")
    columns = [[as_number(part) for part in column] for column in zip(*sides, strict=True)]
    rows = [[promotion.coerce(column[row], promotion.common_type(*column)) for column in columns] for row in (0, 1)]
    results = [
        Value(expr, column[0].weak and column[1].weak)
        for expr, column in zip(REDUCERS[reducer].combine(*rows), columns, strict=True)
    ]
    return tuple(results) if paired else results[0]


def _operation_names() -> dict[object, str]:
    names: dict[object, str] = {getattr(np, name): operation for name, operation in NUMPY_NAMES.items()}
    for module in (elementwise, math):
        names |= {getattr(module, name): name for name in OPERATIONS if name in vars(module) and name != "if_then_else"}
    return names | {abs: "abs", pow: "power", math.pow: "float_power"}


@cache
def _handlers() -> Mapping[int, Handler]:
    handlers: dict[object, Handler] = {
        **{function: partial(operation, name) for function, name in _operation_names().items()},
        **{function: partial(_builtin, function.__name__) for function in (sum, any, all)},
        **array_calls.HANDLERS,
        **dict.fromkeys((min, elementwise.min), partial(_extreme, "min")),
        **dict.fromkeys((max, elementwise.max), partial(_extreme, "max")),
        divmod: _divmod,
        **dict.fromkeys((int, math.trunc), partial(_whole, "trunc")),
        math.floor: partial(_whole, "floor"),
        math.ceil: partial(_whole, "ceil"),
        round: partial(_whole, "rint"),
        float: _float,
        bool: _bool,
        len: _length,
        np.iinfo: partial(_limits, np.iinfo),
        np.finfo: partial(_limits, np.finfo),
        annotations.Buffer: _buffer_type,
        elementwise.cast: cast,
        functions.checked: _checked,
        functions.greatest: partial(_best, "greatest"),
        functions.least: partial(_best, "least"),
        math.log: _logarithm,
        tuple: _tuple,
        np.dtype: lambda context, node, dtype, /: ElementType(as_element_type(dtype)),
        np.result_type: _result_type,
        sorted: _sorted,
        list: partial(containers.construct, "List", None),
        dict: partial(containers.construct, "Dict", None),
        **library.HANDLERS,
        **temporaries.HANDLERS,
        **blocks.HANDLERS,
    }
    return {id(function): handler for function, handler in handlers.items()}


def arguments(context: Context, node: ast.Call, *owner: object) -> tuple[list[object], dict[str, object]]:
    """By position, after the `owner` of a method, and by keyword."""
    for keyword in node.keywords:
        if keyword.arg is None:
            raise context.error("a kernel cannot hold `**`", keyword.value, hint="Name each argument.")
    things = expressions.evaluate_all(context, [*node.args, *(keyword.value for keyword in node.keywords)], owner)
    count = len(things) - len(node.keywords)
    return things[:count], {str(word.arg): thing for word, thing in zip(node.keywords, things[count:], strict=True)}


def apply(handler: Callable[..., Any], context: Context, node: ast.Call, *owner: object) -> Any:
    args, keywords = arguments(context, node, *owner)
    try:
        return handler(context, node, *args, **keywords)
    except TypeError:
        try:
            inspect.signature(handler).bind(context, node, *args, **keywords)
        except TypeError as mismatch:
            raise context.error(f"in this call of {ast.unparse(node.func)}: {mismatch}", node) from None
        raise


@cache
def _array_functions() -> Mapping[int, str]:
    """The operator of `ops` that each function stands for on arrays."""
    names: dict[object, str] = {
        vars(np)[name]: name for name in ops.ELEMENTWISE if name in vars(np) and name != "where"
    }
    for operation in elementwise.__all__:
        if (name := expressions.NUMPY_FUNCTIONS.get(operation, operation)) in ops.ELEMENTWISE and name != "where":
            names[vars(elementwise)[operation]] = name
    names |= {vars(math)[name]: vars(np)[name].__name__ for name in MATH_AS_NUMPY}
    return {id(function): name for function, name in (names | {abs: "absolute"}).items()}


def _elementwise(callee: object, context: Context, node: ast.Call, /, *args: object, out: object = None) -> object:
    if out is not None:
        arrays.assign(context, as_array(out), _elementwise(callee, context, node, *args), context.span(node))
        return out
    if callee is np.clip and None in args:
        return library.run(routines.numeric.limit, context, node, *args)
    name, on_numbers = _array_functions()[id(callee)], _handlers().get(id(callee))
    if on_numbers and not any(map(arrays.is_array, args)):
        return on_numbers(context, node, *args)
    known = NUMPY_NAMES.get(name, name)
    _check_count(node, args, OPERATIONS[known].arity if known in OPERATIONS else vars(np)[name].nin)
    if callee is vars(elementwise).get(known) and known not in ("abs", "min", "max", "pow"):
        # Unlike numpy's, the math functions of ks take every integer to float64.
        args = tuple(cast(context, node, x, FLOAT64) if arrays.is_integer_array(x) else x for x in args)
    if getattr(callee, "__module__", None) == "math":
        numbers = [x if x.dtype.is_float else promotion.cast(x, FLOAT64, x.weak) for x in map(as_number, args)]
        result = as_number(arrays.elementwise(context, name, node, *numbers))
        return Value(result.expr, all(number.weak for number in numbers))
    return arrays.elementwise(context, name, node, *args)


def _bound_handler(callee: object) -> Handler | None:
    """For the callees that are not in a table, because they carry something with them."""
    if isinstance(callee, Method):
        return callee.handler
    if isinstance(callee, ElementType) or (isinstance(callee, type) and issubclass(callee, np.generic)):
        return lambda context, node, value, /: cast(
            context, node, _float(context, node, value) if isinstance(value, str) else value, callee
        )
    if isinstance(callee, type) and issubclass(callee, ContainerClass):
        return partial(containers.construct, callee.kind, callee.declared)
    if isinstance(callee, MethodType) and is_container_class(callee.__self__):
        return containers.CONSTRUCTORS.get(callee.__name__)
    return partial(_elementwise, callee) if id(callee) in _array_functions() else None


def _pick(context: Context, node: ast.Call) -> object:
    if len(node.args) != 3 or node.keywords:
        raise KernelError(f"{ast.unparse(node.func)} takes a condition and two values, by position")
    test = expressions.evaluate(context, node.args[0])
    if not arrays.is_array(test):
        return expressions.conditional(context, promotion.truth(as_number(test)), *node.args[1:])
    sides = (partial(expressions.evaluate, context, side) for side in node.args[1:])
    return arrays.elementwise(context, "where", node, *context.in_order([lambda: test, *sides]))


def _refusal(callee: object, name: str) -> KernelError:
    if ranges.is_iterator(callee):
        return KernelError(f"{name}(...) belongs at the head of a loop", hint=f"Write `for i in {name}(...):`.")
    if callee is functions.block or callee is functions.init:
        return KernelError(f"{name}(...) opens a block of statements", hint=f"Write `with {name}(...):`.")
    if callee is print:
        return KernelError("a kernel cannot print", hint="Write the value into an array, and print that.")
    if callee is annotations.sizes:
        return KernelError("sizes are declared outside the kernel", hint="Move this line above the function.")
    if isinstance(callee, FunctionType) and not callee.__module__.startswith("numpy"):
        return KernelError(f"{name} is a plain Python function", hint="Decorate it with @ks.inline to call it here.")
    if type(callee).__module__.startswith("numba."):
        return KernelError(f"{name} is compiled by Numba", hint="Decorate it with @ks.kernel to call it here.")
    if not callable(callee):
        return KernelError(f"{name} is {describe(callee)}, which cannot be called")
    return KernelError(
        f"a kernel cannot call {name}",
        hint="Write it as loops over elements, here or in an @ks.inline helper. For numpy code without loops, "
        "@ks.function knows more of numpy.",
    )


def call(context: Context, node: ast.Call) -> object:
    callee = expressions.evaluate(context, node.func)
    if callee is np.where and len(node.args) == 1:
        callee = np.nonzero
    if handler := _bound_handler(callee) or _handlers().get(id(callee)):
        return apply(handler, context, node, *[callee.owner] if isinstance(callee, Method) else ())
    if callee is elementwise.if_then_else or callee is np.where:
        return _pick(context, node)
    if declare := blocks.DECLARATIONS.get(id(callee)):
        return declare(context, node)
    if inlining.can_inline(callee):
        return inlining.call(context, node, callee)
    raise _refusal(callee, ast.unparse(node.func))
