"""What each expression of a kernel stands for, for `py_func`, which sees only the path that one call takes."""

import ast
from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from typing import TypeAlias

from kscript.ir.containers import ContainerType
from kscript.ir.dtypes import DType
from kscript.ir.indexing import is_data
from kscript.ir.limits import deep_recursion
from kscript.ir.nodes import Const, Param
from kscript.ir.promotion import Value
from kscript.script.parser.kernel import translate
from kscript.script.parser.values import Array, Computed, Container
from kscript.script.source import Source

CallPath: TypeAlias = tuple[ast.Call, ...]


@dataclass(frozen=True, slots=True)
class NumberFact:
    """`dtype` holds the number on every path. As an index, a negative one may count `from_end`."""

    dtype: DType
    weak: bool
    constant: bool
    from_end: bool


@dataclass(frozen=True, slots=True)
class ArrayFact:
    rank: int


@dataclass(frozen=True, slots=True)
class ContainerFact:
    type: ContainerType


@dataclass(frozen=True, slots=True)
class Facts:
    """Types and functions stand for themselves. Code that a constant condition rules out has no entries."""

    params: list[Param]
    result: object
    expressions: Mapping[tuple[CallPath, ast.expr], object]
    callees: Mapping[Hashable, list[Param]]


def facts_of(source: Source) -> Facts:
    def fact(thing: object) -> object:
        if isinstance(thing, Value):
            from_end = thing.dtype.is_integer and (isinstance(thing.expr, Const) or is_data(thing.expr))
            return NumberFact(thing.dtype, thing.weak, thing.constant is not None, from_end)
        if isinstance(thing, tuple) and not hasattr(thing, "_fields"):
            return tuple(map(fact, thing))
        if isinstance(thing, Container) and thing.buffer.container:
            return ContainerFact(thing.buffer.container)
        return ArrayFact(len(thing.shape)) if isinstance(thing, (Array, Computed)) else thing

    with deep_recursion():
        context, params, returned = translate(source)
        expressions = {key: fact(thing) for key, thing in context.evaluated.items()}
        return Facts(params, fact(returned), expressions, context.callees)
