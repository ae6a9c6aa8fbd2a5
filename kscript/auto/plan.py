"""Which schedule a plain call uses."""

from collections.abc import Hashable, Mapping

from kscript.ir.nodes import Expr, Function, Var
from kscript.target import Target


def size_class(function: Function, target: Target, sizes: Mapping[Var, int]) -> tuple[Hashable, tuple[Expr, ...]]:
    return (), ()


def size_classes(function: Function, target: Target) -> list[Hashable]:
    return [()]


def conditions(function: Function, target: Target, key: Hashable) -> tuple[Expr, ...]:
    return ()


def schedule(function: Function, target: Target, key: Hashable) -> Function:
    return function


def apply(sch: object, target: Target, key: Hashable) -> None:
    pass
