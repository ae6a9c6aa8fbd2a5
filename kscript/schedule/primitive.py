"""What a primitive is: a function that proposes a new kernel, which `Scheduler` then validates."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeAlias, TypeVar

from kscript.ir.nodes import Block, Function, Var

Made: TypeAlias = Var | Block | list[Var] | None


@dataclass(frozen=True, slots=True)
class Proposal:
    """`made` is what the user gets handles for. `moves` is as in `analysis.validate`."""

    kernel: Function
    made: Made = None
    moves: bool = False


Rule = TypeVar("Rule", bound=Callable[..., Proposal])


@dataclass(frozen=True, slots=True)
class Primitive:
    """`action` completes "cannot ..." from the arguments. `advice` takes the same arguments and says what is legal."""

    rule: Callable[..., Proposal]
    signature: inspect.Signature
    action: str
    advice: Callable[..., str] | None


PRIMITIVES: dict[str, Primitive] = {}


def primitive(action: str, advice: Callable[..., str] | None = None) -> Callable[[Rule], Rule]:
    """Register a rule. Its parameters of type `For` and `Block` are given handles by the user."""

    def register(rule: Rule) -> Rule:
        PRIMITIVES[rule.__name__] = Primitive(rule, inspect.signature(rule), action, advice)
        return rule

    return register
