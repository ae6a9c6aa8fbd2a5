"""Which assignments of a local reach each read, and so which of them share storage and a type.

A name is bound to the `Definition` that assigned it or, where paths meet, to a `Merge`. Definitions that meet in a
merge that is read form a web, which gets one rank-0 buffer. A web's type is known only once all of it has been
seen, so the parser translates the kernel again with the `Plan` from its last pass, until the plan stays the same.
A web of different arrays gets a buffer too: see `rebinding`.
"""

import ast
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import TypeAlias

from kscript.arith.convert import to_poly
from kscript.errors import KernelError, Span
from kscript.ir import promotion
from kscript.ir.dtypes import BOOL, DType
from kscript.ir.nodes import Buffer, Const
from kscript.ir.promotion import Value
from kscript.script.parser.values import Array, Computed, Container


@dataclass(slots=True, eq=False)
class Definition:
    """`key` is the same in every pass. `value` is what a read gives when only this definition reaches it.

    It stands `within` these loops and blocks, and `given` is what the source assigns.
    """

    key: Hashable
    value: object
    span: Span
    within: tuple[object, ...]
    given: object


@dataclass(slots=True, eq=False)
class Merge:
    """An input of None is a path on which nothing is assigned. `value` is set once the merge has been read."""

    key: Hashable
    name: str
    inputs: "list[Binding | None]"
    value: object = None
    read_at: Span | None = None
    read_within: tuple[object, ...] = ()
    is_result: bool = False


Binding: TypeAlias = Definition | Merge
Scope: TypeAlias = dict[str, Binding]


@dataclass(frozen=True, slots=True, eq=False)
class Slot:
    """A web's storage. In Python the local would at times have one of the `narrower` types instead.

    If the merges in `unsure` are reached on a path without an assignment, `assigned` tells whether there was one.
    """

    buffer: Buffer
    weak: bool
    narrower: frozenset[DType]
    first: Hashable
    unsure: frozenset[Hashable]
    assigned: Buffer | None

    @property
    def summary(self) -> Hashable:
        return self.first, self.buffer.dtype, self.weak, self.narrower, self.unsure


@dataclass(frozen=True, slots=True)
class Holder:
    """A web of arrays, lists or dicts. One that holds vectors of `any_length` keeps them in a list."""

    first: Hashable
    name: str
    any_length: bool = False


@dataclass(frozen=True, slots=True, eq=False)
class Plan:
    slots: dict[Hashable, Slot] = field(default_factory=dict)
    holders: dict[Hashable, Holder] = field(default_factory=dict)

    @property
    def summary(self) -> object:
        return {key: slot.summary for key, slot in self.slots.items()}, self.holders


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


def unassigned(name: str, span: Span | None) -> KernelError:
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
        raise unassigned(merge.name, None)
    return found


def _sources(binding: Binding) -> list[Binding | None]:
    found: list[Binding | None] = [binding]
    seen = set(found)
    for member in found:
        if isinstance(member, Merge):
            found += [other for other in dict.fromkeys(member.inputs) if other not in seen]
            seen.update(member.inputs)
    return found


def reaching(binding: Binding) -> list[Definition]:
    return [member for member in _sources(binding) if isinstance(member, Definition)]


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
            for binding in filter(None, merge.inputs):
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


def _is_one_object(read: Merge, definitions: Sequence[Definition]) -> bool:
    first, within = definitions[0].value, definitions[0].within
    if len(definitions) == 1 and read.read_within[: len(within)] == within:
        return True
    holds_numbers = isinstance(first, (Value, tuple)) or (isinstance(first, Array) and first.locate)
    return not holds_numbers and all(type(each.value) is type(first) and each.value == first for each in definitions)


def _holder(read: Merge, definitions: Sequence[Definition]) -> Holder:
    things = [definition.given for definition in definitions]
    spans = [definition.span for definition in definitions[:2]]
    name = "the result" if read.is_result else read.name
    if all(isinstance(thing, Container) and not thing.part for thing in things):
        return Holder(read.key, read.name)
    shapes = [tuple(map(to_poly, thing.shape)) for thing in things if isinstance(thing, (Array, Computed))]
    if len(shapes) < len(things):
        raise KernelError(
            f"what {name} stands for here depends on the path taken",
            read.read_at,
            *spans,
            hint="It must be a number, an array, a list or a dict on all of them. In place of None start from a value "
            "such as -np.inf or np.zeros(n), and in place of a tuple use one local per number.",
        )
    any_length = read.is_result and len(set(shapes)) > 1
    if any_length and any(len(shape) != 1 for shape in shapes):
        hint = "Make the array before the branch, and fill it on each path."
        raise KernelError(
            "the shape of the result depends on the path taken, as only a vector's may", *spans, hint=hint
        )
    return Holder(read.key, read.name, any_length)


def _slot(read: Merge, definitions: Sequence[Definition], values: Sequence[Value], unsure: Sequence[Merge]) -> Slot:
    dtype, weak = promotion.join(values)
    computed = {value.dtype for value in values if not value.weak and not isinstance(value.expr, Const)}
    if dtype.is_float and dtype not in computed and any(kind.is_integer and kind.bits == 64 for kind in computed):
        raise KernelError(
            f"{read.name} needs the type {dtype}, which cannot hold every 64-bit integer that is assigned to it",
            *(definition.span for definition in definitions[:3]),
            hint="Start from an integer such as np.iinfo(np.int64).max, or convert what is assigned with float(...).",
        )
    narrower = frozenset() if weak else frozenset(computed - {dtype})
    assigned = scalar_buffer(f"has_{read.name}", BOOL) if unsure else None
    keys = frozenset(merge.key for merge in unsure)
    return Slot(scalar_buffer(read.name, dtype), weak, narrower, read.key, keys, assigned)


def make_plan(reads: Sequence[Merge], earlier: Plan) -> Plan:
    plan = Plan()
    for web in _webs(reads):
        read, keys = web[0], [member.key for member in web]
        assert isinstance(read, Merge)
        merges = [member for member in web if isinstance(member, Merge)]
        has_gap = any(None in merge.inputs for merge in merges)
        unsure = [merge for merge in merges if merge.read_at and None in _sources(merge)] if has_gap else []
        definitions = [member for member in web if isinstance(member, Definition)]
        values = [definition.value for definition in definitions if isinstance(definition.value, Value)]
        if len(values) == len(definitions):
            plan.slots.update(dict.fromkeys(keys, _slot(read, definitions, values, unsure)))
        elif unsure:
            raise unassigned(read.name, unsure[0].read_at)
        elif read.key in earlier.holders or not _is_one_object(read, definitions):
            plan.holders.update(dict.fromkeys(keys, _holder(read, definitions)))
    return plan
