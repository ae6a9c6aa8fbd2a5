"""Which assignments of a local reach each read, and so which of them share storage and a type.

A name is bound to the `Definition` that assigned it or, where paths meet, to a `Merge`. Definitions that meet in a
merge that is read form a web, which gets one rank-0 buffer. A web's type is known only once all of it has been
seen, so the parser translates the kernel again with the `Plan` from its last pass, until the plan stays the same.
"""

import ast
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from kscript.errors import KernelError, Span
from kscript.ir import promotion
from kscript.ir.dtypes import DType
from kscript.ir.nodes import Buffer, Const
from kscript.ir.promotion import Value
from kscript.script.parser.values import Array


@dataclass(slots=True, eq=False)
class Definition:
    """`key` is the same in every pass. `value` is what a read gives when only this definition reaches it.

    It stands `within` these loops and blocks.
    """

    key: Hashable
    value: object
    span: Span
    within: tuple[object, ...]


@dataclass(slots=True, eq=False)
class Merge:
    """An input of None is a path on which nothing is assigned. `value` is set once the merge has been read."""

    key: Hashable
    name: str
    inputs: "list[Binding | None]"
    value: object = None
    read_at: Span | None = None
    read_within: tuple[object, ...] = ()


Binding: TypeAlias = Definition | Merge
Scope: TypeAlias = dict[str, Binding]


@dataclass(frozen=True, slots=True, eq=False)
class Slot:
    """A web's storage. In Python the local would at times have one of the `narrower` types instead."""

    buffer: Buffer
    weak: bool
    narrower: frozenset[DType]
    first: Hashable

    @property
    def summary(self) -> Hashable:
        return self.first, self.buffer.dtype, self.weak, self.narrower


Plan: TypeAlias = dict[Hashable, Slot]


def scalar_buffer(name: str, dtype: DType) -> Buffer:
    return Buffer(name, dtype, (), "local")


def _target_names(target: ast.expr | None) -> Iterator[str]:
    if isinstance(target, ast.Name):
        yield target.id
    elif isinstance(target, (ast.Tuple, ast.List)):
        for element in target.elts:
            yield from _target_names(element)


def assigned_names(body: Sequence[ast.stmt]) -> list[str]:
    names: dict[str, None] = {}
    pending = list(body)
    while pending:
        stmt = pending.pop()
        for target in stmt.targets if isinstance(stmt, ast.Assign) else [getattr(stmt, "target", None)]:
            names.update(dict.fromkeys(_target_names(target)))
        if isinstance(stmt, (ast.For, ast.While, ast.If, ast.With)):
            pending += [*stmt.body, *getattr(stmt, "orelse", ())]
    return list(names)


def merge_scopes(key: Hashable, scopes: Sequence[Scope], always: Iterable[str] = ()) -> Scope:
    """The bindings where paths meet. The names in `always` leave a scope in which their values made sense."""
    merged = dict(scopes[0])
    differing = dict.fromkeys(always)
    for scope in scopes[1:]:
        differing.update(dict.fromkeys(sorted({name for name, _ in scope.items() ^ scopes[0].items()})))
    for name in differing:
        merged[name] = Merge((key, name), name, [scope.get(name) for scope in scopes])
    return merged


def _unassigned(name: str, span: Span | None) -> KernelError:
    return KernelError(
        f"{name} may be read before it is assigned: a branch may be skipped, or a loop may not run at all",
        span,
        hint=f"Give {name} a value before the branch or loop.",
    )


def known_values(merge: Merge) -> list[object]:
    """What reaches a merge from the statements translated so far."""
    found, seen, pending = [], {merge}, [merge]
    while pending:
        for binding in pending.pop().inputs:
            if isinstance(binding, Definition) or (binding and binding.read_at):
                found.append(binding.value)
            elif binding and binding not in seen:
                seen.add(binding)
                pending.append(binding)
    if not found:
        raise _unassigned(merge.name, None)
    return found


def _webs(reads: Sequence[Merge]) -> list[list[Binding]]:
    neighbours: dict[Binding, list[Binding]] = {}
    expanded = set()
    for read in reads:
        pending = [read]
        while pending:
            merge = pending.pop()
            if merge in expanded:
                continue
            expanded.add(merge)
            for binding in merge.inputs:
                if binding is None:
                    raise _unassigned(read.name, read.read_at)
                neighbours.setdefault(merge, []).append(binding)
                neighbours.setdefault(binding, []).append(merge)
                if isinstance(binding, Merge):
                    pending.append(binding)
    webs = []
    seen: set[Binding] = set()
    for read in reads:
        if read not in seen:
            seen.add(read)
            web: list[Binding] = [read]
            for member in web:
                web += [other for other in dict.fromkeys(neighbours[member]) if other not in seen]
                seen.update(neighbours[member])
            webs.append(web)
    return webs


def _check_one_object(read: Merge, definitions: Sequence[Definition]) -> None:
    """Only numbers have storage. Anything else must be the same on every path."""
    first, within = definitions[0].value, definitions[0].within
    if len(definitions) == 1 and read.read_within[: len(within)] == within:
        return
    holds_numbers = isinstance(first, (Value, tuple)) or (isinstance(first, Array) and first.locate)
    if holds_numbers or any(type(other.value) is not type(first) or other.value != first for other in definitions):
        raise KernelError(
            f"what {read.name} stands for here depends on the path taken, and only a number may",
            read.read_at,
            *(definition.span for definition in definitions[:2]),
            hint=f"To give an array new values, write `{read.name}[:] = ...`. To switch between arrays, index one "
            "array with an extra axis. For a tuple, use one local per number.",
        )


def _slot(read: Merge, definitions: Sequence[Definition], values: Sequence[Value]) -> Slot:
    dtype, weak = promotion.join(values)
    computed = {value.dtype for value in values if not value.weak and not isinstance(value.expr, Const)}
    if dtype.is_float and dtype not in computed and any(kind.is_integer and kind.bits == 64 for kind in computed):
        raise KernelError(
            f"{read.name} needs the type {dtype}, which cannot hold every 64-bit integer that is assigned to it",
            *(definition.span for definition in definitions[:3]),
            hint="Start from an integer such as np.iinfo(np.int64).max, or convert what is assigned with float(...).",
        )
    narrower = frozenset() if weak else frozenset(computed - {dtype})
    return Slot(scalar_buffer(read.name, dtype), weak, narrower, read.key)


def make_plan(reads: Sequence[Merge]) -> Plan:
    plan: Plan = {}
    for web in _webs(reads):
        read = web[0]
        assert isinstance(read, Merge)
        definitions = [member for member in web if isinstance(member, Definition)]
        values = [definition.value for definition in definitions if isinstance(definition.value, Value)]
        if len(values) < len(definitions):
            _check_one_object(read, definitions)
        else:
            plan.update(dict.fromkeys((member.key for member in web), _slot(read, definitions, values)))
    return plan


def same_plan(first: Plan, second: Plan) -> bool:
    return first.keys() == second.keys() and all(slot.summary == second[key].summary for key, slot in first.items())
