"""Arguments that a compiled kernel cannot take: tuples are spread over parameters, and the rest become constants."""

import ast
import copy
from collections import ChainMap
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

from kscript.ir.names import Names
from kscript.script.source import Source


@dataclass(frozen=True, slots=True, eq=False)
class Constant:
    """In a signature: None, a string, a type or a function, for which the kernel is compiled."""

    value: object

    def __repr__(self) -> str:
        return repr(self.value)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Constant) and (type(self.value), self.value) == (type(other.value), other.value)

    def __hash__(self) -> int:
        return hash(self.value)


def is_special(kind: object) -> bool:
    return isinstance(kind, (Constant, tuple))


def leaves(kind: object, value: Any) -> Iterator[Any]:
    """What a typed kernel gets of an argument."""
    if isinstance(kind, tuple):
        for part, item in zip(kind, value, strict=True):
            yield from leaves(part, item)
    elif not isinstance(kind, Constant):
        yield value


class _Spreader:
    def __init__(self, source: Source) -> None:
        taken = (getattr(node, "id", None) or getattr(node, "arg", None) for node in ast.walk(source.tree))
        self._names = Names(filter(None, taken))
        self.annotations = dict(source.annotations)
        self.constants: dict[str, object] = {}

    def expression(self, name: str, kind: object, parameters: list[ast.arg]) -> ast.expr:
        """What stands for an argument. The new parameters that this needs are added."""
        if isinstance(kind, tuple):
            parts = [self.expression(f"{name}_{n}", part, parameters) for n, part in enumerate(kind)]
            return ast.Tuple(parts, ast.Load())
        name = self._names.fresh(name)
        if isinstance(kind, Constant):
            self.constants[name] = kind.value
        else:
            self.annotations[name] = kind
            parameters.append(ast.arg(name))
        return ast.Name(name, ast.Load())


def typed_source(source: Source, kinds: Mapping[str, object]) -> Source:
    """The source with these types for its parameters. A special one becomes a local, assigned at the top."""
    spreader, args = _Spreader(source), source.tree.args
    spreader.annotations.update({name: kind for name, kind in kinds.items() if not is_special(kind)})
    if not any(map(is_special, kinds.values())):
        return replace(source, annotations=spreader.annotations)
    opening: list[ast.stmt] = []

    def spread(formals: list[ast.arg], defaults: list[ast.expr | None]) -> Iterator[tuple[ast.arg, ast.expr | None]]:
        for formal, default in zip(formals, defaults, strict=True):
            if not is_special(kind := kinds.get(formal.arg)):
                yield formal, default
                continue
            new: list[ast.arg] = []
            assignment = ast.Assign([ast.Name(formal.arg, ast.Store())], spreader.expression(formal.arg, kind, new))
            opening.append(ast.fix_missing_locations(ast.copy_location(assignment, formal)))
            yield from ((ast.copy_location(parameter, formal), None) for parameter in new)

    formals = [*args.posonlyargs, *args.args]
    positional = list(spread(formals, [*[None] * (len(formals) - len(args.defaults)), *args.defaults]))
    named = dict(spread(args.kwonlyargs, args.kw_defaults))
    defaults: list[ast.expr] = []
    for _, default in positional:
        defaults = [*defaults, default] if default else []
    tree = copy.copy(source.tree)
    tree.args = ast.arguments([], [arg for arg, _ in positional], None, [*named], [*named.values()], None, defaults)
    tree.body = [*opening, *tree.body]
    with_default = [arg.arg for arg, _ in positional[len(positional) - len(defaults) :]] + [arg.arg for arg in named]
    return replace(
        source,
        tree=tree,
        names=ChainMap(spreader.constants, source.names),  # type: ignore[arg-type]
        annotations=spreader.annotations,
        defaults={name: value for name, value in source.defaults.items() if name in with_default},
    )
