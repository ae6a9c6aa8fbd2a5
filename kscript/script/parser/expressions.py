"""Python expressions: names, operators and the lazy conditionals."""

import ast
from collections.abc import Callable, Sequence
from functools import partial
from types import ModuleType

import numpy as np

from kscript.errors import KernelError
from kscript.ir import promotion
from kscript.ir.dtypes import BOOL
from kscript.ir.limits import MAX_EXPRESSION_DEPTH
from kscript.ir.nodes import CompareOp, Const, Expr, If, Load, Store, Var
from kscript.ir.operations import NUMPY_NAMES
from kscript.ir.promotion import Operator, Value, literal
from kscript.script import annotations, routines
from kscript.script.annotations import ElementType, SizeExpr
from kscript.script.parser import array_calls, arrays, calls, containers, indexing, library, refusals, sums
from kscript.script.parser.context import Context, too_deep
from kscript.script.parser.values import (
    Array,
    ArrayType,
    Computed,
    Container,
    Method,
    as_element_type,
    as_number,
    describe,
    weak,
)

_OPERATORS: dict[type[ast.operator], Operator] = {
    **{ast.Add: "add", ast.Sub: "sub", ast.Mult: "mul", ast.Div: "div", ast.FloorDiv: "floordiv", ast.Mod: "mod"},
    **{ast.Pow: "pow", ast.BitAnd: "and", ast.BitOr: "or", ast.BitXor: "xor", ast.LShift: "shl", ast.RShift: "shr"},
}
NUMPY_FUNCTIONS = {operation: name for name, operation in NUMPY_NAMES.items()}
_UNARY_FUNCTIONS = {ast.UAdd: "positive", ast.USub: "negative", ast.Invert: "invert"}
_COMPARISONS: dict[type[ast.cmpop], CompareOp] = {
    **{ast.Lt: "lt", ast.LtE: "le", ast.Gt: "gt", ast.GtE: "ge", ast.Eq: "eq", ast.NotEq: "ne"}
}


def evaluate(context: Context, node: ast.expr) -> object:
    """What `node` stands for. The statements that must run first are emitted."""
    context.expression_depth += 1
    try:
        if context.expression_depth > MAX_EXPRESSION_DEPTH:
            raise too_deep()
        thing = context.evaluated[context.frames[-1].path, node] = _evaluate(context, node)
        return thing
    except KernelError as error:
        context.locate(error, node)
        raise
    finally:
        context.expression_depth -= 1


def _evaluate(context: Context, node: ast.expr) -> object:
    match node:
        case ast.Name():
            return _name(context, node)
        case ast.Constant():
            return lift(context, node.value)
        case ast.Subscript():
            return indexing.subscript(context, node)
        case ast.BinOp():
            return arithmetic(context, node, *evaluate_all(context, (node.left, node.right)))
        case ast.Attribute():
            return _attribute(context, node)
        case ast.Call():
            return calls.call(context, node)
        case ast.List() if node in context.elements.annotated:
            return containers.display(context, node)
        case ast.Dict():
            return containers.display(context, node)
        case ast.ListComp():
            return containers.comprehension(context, node)
        case ast.Slice():
            return slice(*(part and evaluate(context, part) for part in (node.lower, node.upper, node.step)))
        case ast.Tuple() | ast.List():
            return tuple(evaluate_all(context, node.elts))
        case ast.Compare():
            return _comparisons(context, node, evaluate(context, node.left), 0)
        case ast.UnaryOp():
            return _unary(context, node)
        case ast.BoolOp():
            return _logical(context, node.op, node.values, number)
        case ast.IfExp():
            return conditional(context, condition(context, node.test), node.body, node.orelse)
    raise refusals.unsupported(node)


def evaluate_all(context: Context, nodes: Sequence[ast.expr], earlier: tuple[object, ...] = ()) -> list[object]:
    """Several expressions from left to right, after those evaluated `earlier`, with `*tuple` spread out."""

    def step(node: ast.expr) -> Callable[[], object]:
        return lambda: evaluate(context, node)  # `partial` would use up the C stack, which Python 3.12 keeps short

    steps = [step(node.value if isinstance(node, ast.Starred) else node) for node in nodes]
    first, *things = context.in_order([lambda: earlier, *steps])
    results = list(first) if isinstance(first, tuple) else []
    for node, thing in zip(nodes, things, strict=True):
        if not isinstance(node, ast.Starred):
            results.append(thing)
        elif isinstance(thing, tuple):
            context.spend(len(thing))
            results += thing
        else:
            raise context.error(f"`*` spreads a tuple, but this is {describe(thing)}", node)
    return results


def _as_number(context: Context, thing: object, node: ast.expr) -> Value:
    try:
        return as_number(thing)
    except KernelError as error:
        context.locate(error, node)
        raise


def number(context: Context, node: ast.expr) -> Value:
    return _as_number(context, evaluate(context, node), node)


def condition(context: Context, node: ast.expr) -> Value:
    """Whether `node` is true. A weak constant is known now, and the code that it rules out is not translated."""
    if isinstance(node, ast.BoolOp):
        return _logical(context, node.op, node.values, condition)
    thing = evaluate(context, node)
    if thing is None or isinstance(thing, (str, tuple)):
        return literal(bool(thing))
    if isinstance(thing, Container):
        return promotion.truth(containers.length(thing))
    return promotion.truth(_as_number(context, thing, node))


def lift(context: Context, thing: object) -> object:
    """A Python object from outside the kernel, as the kernel sees it."""
    match thing:
        case int() | float() | np.generic() if not isinstance(thing, str):
            return promotion.constant(thing)
        case SizeExpr():
            return promotion.size_value(thing, partial(_size, context))
        case annotations.Buffer():
            return indexing.array_type(lift(context, thing.shape), thing.dtype)
        case tuple() | list() if not hasattr(thing, "_fields"):
            context.spend(len(thing))
            return tuple(lift(context, part) for part in thing)
        case np.ndarray():
            raise KernelError(
                "a kernel cannot capture an array", hint="Pass it as a parameter, or make a small table a tuple."
            )
        case complex():
            raise KernelError("there are no complex numbers in a kernel", hint="Keep the two parts in two floats.")
    return thing


def _size(context: Context, name: str) -> Expr:
    sizes = context.frame.sizes
    if name not in sizes:
        if not context.frame.in_signature:
            raise KernelError(
                f"no parameter has the size {name} in its shape, so a call cannot tell its value",
                hint=f"Use it in a parameter's shape, or pass it as a scalar: `{name}: int`.",
            )
        sizes[name] = Var(name, role="size")
    return sizes[name]


def _name(context: Context, node: ast.Name) -> object:
    frame = context.frame
    if binding := frame.scope.get(node.id):
        return context.read(binding, node)
    if node.id in frame.local_names:
        raise KernelError(f"{node.id} is read before it is assigned")
    if node.id not in frame.source.names:
        raise refusals.unknown_name(node.id, [*frame.scope, *frame.source.names], frame.in_signature)
    return lift(context, frame.source.names[node.id])


def _methods(owner: Array | Computed | Container) -> dict[str, Callable[..., object]]:
    if isinstance(owner, Container) and owner.is_dict:
        return containers.DICT_METHODS
    own, written = (
        (containers.LIST_METHODS, routines.LIST_METHODS)
        if isinstance(owner, Container)
        else (array_calls.METHODS, routines.ARRAY_METHODS)
    )
    return own | {name: partial(library.run, routine) for name, routine in written.items()}


def _attribute(context: Context, node: ast.Attribute) -> object:
    owner = evaluate(context, node.value)
    match owner, node.attr:
        case Array() | Computed(), name if name in array_calls.ATTRIBUTES:
            return array_calls.ATTRIBUTES[name](context, node, owner)
        case Value() | Array() | Computed(), "dtype":
            return ElementType(owner.dtype)
        case Value(), "astype":
            return Method(calls.cast, owner)
        case Value(), "item":
            return Method(calls.item, owner)
        case ElementType(), "type":
            return owner
        case Array() | Computed() | Container(), name:
            if name in (methods := _methods(owner)):
                return Method(methods[name], owner)
            offered = [] if isinstance(owner, Container) else ["dtype", *array_calls.ATTRIBUTES]
            offered += (method for method in methods if method[0] != "_")
            hint = f"It has {', '.join(offered)}. Write anything else as loops."
            raise KernelError(f"in a kernel, {describe(owner)} has no attribute {name}", hint=hint)
        case Value() | ArrayType() | tuple(), _ if not hasattr(owner, "_fields"):
            raise KernelError(f"in a kernel, {describe(owner)} has no attribute {node.attr}")
    if node.attr.startswith("__") or not hasattr(owner, node.attr):
        choices = list(vars(owner)) if isinstance(owner, (ModuleType, type)) else []
        raise refusals.unknown_attribute(ast.unparse(node.value), node.attr, choices)
    return lift(context, getattr(owner, node.attr))


def arithmetic(context: Context, node: ast.BinOp, left: object, right: object) -> object:
    op = _OPERATORS.get(type(node.op))
    if op is None:
        return array_calls.matmul(context, node, left, right)
    if arrays.is_array(left) or arrays.is_array(right):
        return arrays.elementwise(context, NUMPY_FUNCTIONS[op], node, left, right)
    if op == "mul" and isinstance(node.left, ast.List):
        return containers.repeated(context, node, left, right)
    if op == "add" and isinstance(left, tuple) and isinstance(right, tuple):
        context.spend(len(left) + len(right))
        return left + right
    sides = [_as_number(context, left, node.left), _as_number(context, right, node.right)]
    if node in context.totals:
        sums.safeguard(context, node, sides)
    return context.compute(partial(promotion.binary, op), *sides)


def _unary(context: Context, node: ast.UnaryOp) -> Value | Computed:
    if isinstance(node.op, ast.Not):
        return promotion.logical_not(condition(context, node.operand))
    thing = evaluate(context, node.operand)
    if arrays.is_array(thing):
        return arrays.elementwise(context, _UNARY_FUNCTIONS[type(node.op)], node, thing)
    value = _as_number(context, thing, node.operand)
    if isinstance(node.op, ast.UAdd):
        return value
    return promotion.negative(value) if isinstance(node.op, ast.USub) else promotion.invert(value)


def _side(thing: object) -> Value:
    if arrays.is_array(thing) or isinstance(thing, (Container, tuple)):
        hint = "Write an if statement, or np.where to pick each element."
        raise KernelError(f"a conditional expression picks a number, but this is {describe(thing)}", hint=hint)
    return as_number(thing)


def choose(context: Context, test: Value, then: Callable[[], object], otherwise: Callable[[], object]) -> object:
    """Evaluate only the side that `test` picks."""
    if test.constant is not None:
        return then() if test.constant else otherwise()
    with context.nested() as then_body:
        first = _side(then())
    with context.nested() as otherwise_body:
        second = _side(otherwise())
    chosen = promotion.select(test, first, second)
    if not then_body and not otherwise_body:
        return chosen
    buffer = context.new_scalar("chosen", chosen.dtype)
    for body, value in ((then_body, first), (otherwise_body, second)):
        with context.nested() as store:
            context.emit(Store(buffer, (), promotion.coerce(value, chosen.dtype)))
        body += store
    context.emit(If(test.expr, tuple(then_body), tuple(otherwise_body)))
    return Value(Load(buffer, ()), chosen.weak)


def conditional(context: Context, test: Value, then: ast.expr, otherwise: ast.expr) -> object:
    return choose(context, test, *(partial(evaluate, context, side) for side in (then, otherwise)))


def _short_circuit(context: Context, op: ast.boolop, first: Value, rest: Callable[[], object]) -> Value:
    is_and = isinstance(op, ast.And)
    decided = Value(Const(not is_and, BOOL), first.weak) if first.dtype is BOOL else first
    sides = (rest, lambda: decided) if is_and else (lambda: decided, rest)
    return as_number(choose(context, promotion.truth(first), *sides))


def _logical(
    context: Context, op: ast.boolop, nodes: Sequence[ast.expr], operand: Callable[[Context, ast.expr], Value]
) -> Value:
    if len(nodes) > MAX_EXPRESSION_DEPTH:
        raise too_deep()
    first = operand(context, nodes[0])
    if len(nodes) == 1:
        return first
    return _short_circuit(context, op, first, lambda: _logical(context, op, nodes[1:], operand))


def _comparisons(context: Context, node: ast.Compare, left: object, position: int) -> Value | Computed:
    if len(node.ops) > MAX_EXPRESSION_DEPTH:
        raise too_deep()
    left, right = context.in_order([lambda: left, partial(evaluate, context, node.comparators[position])])
    op = node.ops[position]
    if isinstance(op, (ast.In, ast.NotIn)) and isinstance(right, Container) and right.part in ("", "keys"):
        first: Value | Computed = containers.contains(context, node, right, left)
        first = first if isinstance(op, ast.In) else promotion.logical_not(as_number(first))
    elif isinstance(op, (ast.In, ast.NotIn)) and arrays.is_array(right):
        matches = arrays.elementwise(context, "equal", node, as_number(left), right)
        first = weak(as_number(array_calls.METHODS["any"](context, node, matches)).expr)
        first = first if isinstance(op, ast.In) else promotion.logical_not(first)
    elif type(op) in _COMPARISONS and (arrays.is_array(left) or arrays.is_array(right)):
        first = arrays.elementwise(context, NUMPY_FUNCTIONS[_COMPARISONS[type(op)]], node, left, right)
    else:
        first = _compare(context, op, left, right)
    if position + 1 == len(node.ops):
        return first
    return _short_circuit(
        context, ast.And(), as_number(first), lambda: _comparisons(context, node, right, position + 1)
    )


def _any(context: Context, tests: Sequence[Callable[[], Value]]) -> Value:
    if len(tests) > MAX_EXPRESSION_DEPTH:
        raise too_deep()
    if len(tests) < 2:
        return tests[0]() if tests else literal(False)
    return _short_circuit(context, ast.Or(), tests[0](), lambda: _any(context, tests[1:]))


def _compare(context: Context, op: ast.cmpop, left: object, right: object) -> Value:
    match op:
        case ast.Is() | ast.IsNot() if not (isinstance(left, Value) and isinstance(right, Value)):
            return literal((left == right) == isinstance(op, ast.Is))
        case ast.In() | ast.NotIn() if isinstance(right, tuple):
            found = _any(context, [partial(_compare, context, ast.Eq(), left, option) for option in right])
            return found if isinstance(op, ast.In) else promotion.logical_not(found)
        case ast.Is() | ast.IsNot() | ast.In() | ast.NotIn():
            raise KernelError(
                "`is` compares with None, and `in` looks in an array, a tuple, a list or a dict",
                hint="Use `==`, or write a loop.",
            )
        case ast.Eq() | ast.NotEq() if isinstance(left, tuple) and isinstance(right, tuple):
            tests = [partial(_compare, context, ast.NotEq(), *pair) for pair in zip(left, right, strict=False)]
            differ = _any(context, tests) if len(left) == len(right) else literal(True)
            return differ if isinstance(op, ast.NotEq) else promotion.logical_not(differ)
        case ast.Eq() | ast.NotEq() if isinstance(left, ElementType) or isinstance(right, ElementType):
            return literal((as_element_type(left) is as_element_type(right)) == isinstance(op, ast.Eq))
        case ast.Eq() | ast.NotEq() if not any(isinstance(side, (Value, Array, Container)) for side in (left, right)):
            return literal((left == right) == isinstance(op, ast.Eq))
    return promotion.compare(_COMPARISONS[type(op)], as_number(left), as_number(right))
