"""A kernel's source with everything that it captures, as a key to what parsing it gave in an earlier process.

The key is sound because the parser then gets the closed source, which holds nothing that the key does not describe.
"""

import ast
import math
import struct
import sys
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from kscript.errors import lasting_name
from kscript.ir.sizes import SizeExpr
from kscript.script.annotations import Buffer, ElementType
from kscript.script.containers import is_container_class
from kscript.script.source import Source

_LIBRARIES = ("builtins", "kscript", "math", "numpy")
_MOST_VALUES = 10_000


class Closed(NamedTuple):
    """`source` has only immutable values among its names, and `key` describes all of it."""

    source: Source
    key: object


class _Open(Exception):
    """The source uses something that could change, or that cannot be described."""


def _free_names(tree: ast.FunctionDef) -> Iterator[str]:
    signature = [node for node in ast.walk(tree.args) if isinstance(node, (ast.Name, ast.arg))]
    names = [node for stmt in tree.body for node in ast.walk(stmt) if isinstance(node, ast.Name)]
    own = {node.id for node in names if isinstance(node.ctx, ast.Store)}
    own.update(node.arg for node in signature if isinstance(node, ast.arg))
    yield from (node.id for node in signature if isinstance(node, ast.Name))
    yield from (node.id for node in names if node.id not in own)


class _Closer:
    def __init__(self) -> None:
        self._sources: dict[Source, int] = {}
        self._closed: dict[Source, Source] = {}
        self._values = 0
        self.descriptions: list[object] = []

    def source(self, source: Source) -> Source:
        if source in self._closed:
            return self._closed[source]
        if source in self._sources:
            raise _Open
        self._sources[source] = len(self._sources)
        names = {name: source.names[name] for name in _free_names(source.tree) if name in source.names}
        parts: dict[str, Any] = {}
        described: list[object] = [self._sources[source], lasting_name(source.file), source.first_line, [*source.lines]]
        for part, values in (("names", names), ("annotations", source.annotations), ("defaults", source.defaults)):
            closed = {name: self._value(value) for name, value in values.items()}
            parts[part] = {name: value for name, (value, _) in closed.items()}
            described.append({name: description for name, (_, description) in closed.items()})
        self.descriptions.append(described)
        self._closed[source] = replace(source, **parts)
        return self._closed[source]

    def _value(self, value: Any) -> tuple[Any, object]:
        """An immutable stand-in for the value, and its description."""
        self._values += 1
        kind: Any = type(value)
        if self._values > _MOST_VALUES:
            raise _Open
        if kind is float:
            return value, ("float", struct.pack("d", value))
        if kind is int:
            return value, ("int", hex(value))
        if kind in (bool, str, type(None), Buffer, ElementType) or isinstance(value, SizeExpr):
            return value, (kind.__name__, repr(value))
        if isinstance(value, (np.number, np.bool_)):
            return value, (kind.__name__, value.tobytes())
        if is_container_class(value):
            return value, (value.kind, str(value.declared))
        if kind in (tuple, list):
            items = list(map(self._value, value))
            return kind(item for item, _ in items), (kind.__name__, [description for _, description in items])
        if kind is type(math) and value.__name__ in _LIBRARIES:
            return value, ("module", value.__name__)
        if kind.__module__.startswith("kscript.") and isinstance(getattr(value, "source", None), Source):
            stand_in = kind.__new__(kind)  # of a helper or of another kernel
            vars(stand_in).update(vars(value), source=self.source(value.source))
            return stand_in, (kind.__name__, self._sources[value.source])
        for library in _LIBRARIES if callable(value) else ():
            if vars(sys.modules[library]).get(name := getattr(value, "__name__", ""), _Open) is value:
                return value, (library, name)
        raise _Open


def close(source: Source) -> Closed | None:
    """None for a source that captures anything but numbers, types, sizes, helpers, kernels and library functions."""
    closer = _Closer()
    try:
        return Closed(closer.source(source), closer.descriptions)
    except (_Open, RecursionError):
        return None
