"""A function's parameters: their annotations and defaults."""

import ast
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace

from kscript.errors import KernelError
from kscript.ir import promotion
from kscript.ir.dtypes import DTYPES
from kscript.ir.names import Names
from kscript.ir.nodes import Buffer, Const, Expr, Param, Var
from kscript.ir.promotion import Value
from kscript.script.containers import Container, is_container_class
from kscript.script.parser import containers, expressions
from kscript.script.parser.context import Context, Frame
from kscript.script.parser.elements import Elements
from kscript.script.parser.flow import Plan
from kscript.script.parser.values import ArrayType, as_scalar_type
from kscript.script.source import Source


@dataclass(frozen=True, slots=True)
class Formal:
    node: ast.arg
    default: ast.expr | None
    keyword_only: bool


def formals(source: Source) -> list[Formal]:
    args = source.tree.args
    if extra := args.vararg or args.kwarg:
        raise KernelError("a kernel has a fixed list of parameters", source.span(extra), hint="Name each one.")
    positional = [*args.posonlyargs, *args.args]
    defaults = [*[None] * (len(positional) - len(args.defaults)), *args.defaults]
    found = [Formal(node, default, False) for node, default in zip(positional, defaults, strict=True)]
    found += [Formal(node, default, True) for node, default in zip(args.kwonlyargs, args.kw_defaults, strict=True)]
    seen = set()
    for formal in found:
        if formal.node.arg in seen:
            raise KernelError(f"two parameters are called {formal.node.arg}", source.span(formal.node))
        seen.add(formal.node.arg)
    return found


@contextmanager
def _outside(context: Context, source: Source, sizes: dict[str, Expr], node: ast.arg) -> Iterator[None]:
    """Evaluate in the scope around a function, where a new size may appear."""
    context.frames.append(Frame(source, sizes, in_signature=True))
    try:
        with context.nested():
            yield
    except KernelError as error:
        context.locate(error, node)
        raise
    finally:
        context.frames.pop()


def _unquoted(annotation: ast.expr) -> ast.expr:
    if not isinstance(annotation, ast.Constant) or not isinstance(annotation.value, str):
        return annotation
    try:
        inner = ast.parse(annotation.value.strip(), mode="eval").body
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        raise KernelError("this annotation is not valid Python") from None
    for node in ast.walk(inner):
        ast.copy_location(node, annotation)
    return annotation if annotation.value in DTYPES and annotation.value != "bool" else inner


def annotation_of(context: Context, source: Source, sizes: dict[str, Expr], node: ast.arg) -> object:
    with _outside(context, source, sizes, node):
        if node.arg in source.annotations:
            return expressions.lift(context, source.annotations[node.arg])
        return node.annotation and expressions.evaluate(context, _unquoted(node.annotation))


def default_of(context: Context, source: Source, sizes: dict[str, Expr], formal: Formal) -> object:
    with _outside(context, source, dict(sizes), formal.node):
        if formal.node.arg in source.defaults:
            return expressions.lift(context, source.defaults[formal.node.arg])
        return formal.default and expressions.evaluate(context, formal.default)


def _suits(default: object, inferred: object) -> bool:
    is_scalar = not isinstance(inferred, ArrayType) and not is_container_class(inferred)
    return is_scalar and isinstance(default, Value) and (default.dtype, default.weak) == as_scalar_type(inferred)


def _parameter(context: Context, source: Source, formal: Formal, annotation: object, names: Names) -> Param:
    name = formal.node.arg
    if (
        formal.default
        and formal.node.annotation is None
        and not _suits(default_of(context, source, {}, formal), annotation)
    ):
        formal = replace(formal, default=None)  # a call that leaves it out has another signature
    if isinstance(annotation, type) and issubclass(annotation, Container):
        if formal.default:
            raise KernelError(f"the parameter {name} is a {annotation.kind}, so it cannot have a default")
        handle = containers.declare(context, name, annotation.kind, annotation.declared, (source, name)).buffer
        return Param(handle, keyword_only=formal.keyword_only)
    if isinstance(annotation, ArrayType):
        if formal.default:
            raise KernelError(f"the array parameter {name} cannot have a default")
        shape = [size or Var(names.fresh(f"{name}_{axis}"), role="size") for axis, size in enumerate(annotation.shape)]
        return Param(Buffer(name, annotation.dtype, tuple(shape)), keyword_only=formal.keyword_only)
    dtype, weak = as_scalar_type(annotation)
    default: Const | None = None
    if formal.default:
        given = default_of(context, source, {}, formal)
        if not isinstance(given, Value) or not isinstance(converted := promotion.coerce(given, dtype), Const):
            raise KernelError(f"the default of {name} must be a constant number")
        if given.dtype.is_float and not dtype.is_float:
            raise KernelError(f"the default of {name} is a float, but its type is {dtype}")
        default = converted
    return Param(Var(name, dtype, "scalar"), default, weak, formal.keyword_only)


def parameters(context: Context, source: Source, sizes: dict[str, Expr]) -> list[Param]:
    """A kernel's annotated parameters. The sizes that their shapes name are added to `sizes`."""
    found = [formal for formal in formals(source) if formal.node.annotation or formal.node.arg in source.annotations]
    annotations = [annotation_of(context, source, sizes, formal.node) for formal in found]
    names = Names([*sizes, *(formal.node.arg for formal in found)])
    params = []
    for formal, annotation in zip(found, annotations, strict=True):
        try:
            params.append(_parameter(context, source, formal, annotation, names))
        except KernelError as error:
            error.spans = error.spans or (source.span(formal.node),)
            raise
    return params


def _as_python(given: object) -> object:
    if isinstance(given, Value) and isinstance(given.expr, Const):
        return given.expr.value if given.weak else given.dtype.numpy.type(given.expr.value)
    return tuple(map(_as_python, given)) if type(given) is tuple else given


def default_values(source: Source) -> dict[str, object]:
    """As Python or numpy numbers, even where the source is text that Python never ran."""
    context = Context(source, Plan(), set(), Elements({}))
    return {
        formal.node.arg: _as_python(default_of(context, source, {}, formal))
        for formal in formals(source)
        if formal.default
    }
