"""Lists and dicts in a test. Each is drawn, shrunk and compared as vectors, its columns."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from kscript.driver.containers import new
from kscript.ir.nodes import Buffer, Var
from kscript.testing.bounded import Array, Bounded
from kscript.testing.memory import Memory


def columns_for(handle: Buffer) -> tuple[Buffer, ...]:
    """A list's items, or a dict's keys and values."""
    assert handle.container is not None
    shape = (Var(f"{handle.name}_length", role="size"),)
    suffixes = ("",) if handle.container.key is None else ("_keys", "_values")
    return tuple(
        Buffer(handle.name + suffix, dtype, shape)
        for suffix, dtype in zip(suffixes, handle.container.elements, strict=True)
    )


def from_columns(handle: Buffer, columns: Sequence[Array], plain: bool) -> Any:
    """A `ks.List` or a `ks.Dict`, or if `plain` one of Python's own. In all of them -0.0 is the key 0.0."""
    assert handle.container is not None
    first, *values = (column.tolist() for column in columns)
    items = {key or abs(key): value for key, value in zip(first, *values, strict=True)} if values else first
    return items if plain else new(handle.container.kind, handle.container, items)


def to_columns(columns: Sequence[Buffer], items: Any) -> dict[Buffer, Any]:
    """A dict's are in the order of its keys, since a reference may have found those in another."""
    if len(columns) == 1:
        return {columns[0]: items}
    if not isinstance(items, Mapping):
        raise TypeError(f"the reference returns {items!r} in the place of a dict")
    keys = sorted(items)
    return {columns[0]: keys, columns[1]: [items[key] for key in keys]}


class Contents:
    """One container during an evaluation. Its methods are the accesses of `ir.containers`, and raise `LookupError`.

    An index or a key is a Python number, and a value has one lane.
    """

    def __init__(self, columns: Sequence[Buffer], arrays: Mapping[Buffer, Array]) -> None:
        self._columns = columns
        *keys, values = (arrays.get(column, np.zeros(0)) for column in columns)
        cells = [Bounded(values[n : n + 1]) for n in range(len(values))]
        self._items: Any = dict(zip(keys[0].tolist(), cells, strict=True)) if keys else cells

    def memories(self) -> dict[Buffer, Memory]:
        found = {}
        for column, items in to_columns(self._columns, self._items).items():
            memory = found[column] = Memory(column.dtype, (len(items),))
            for n, item in enumerate(items):
                memory.store(np.array([n]), item if isinstance(item, Bounded) else Bounded(np.array([item])))
        return found

    def length(self) -> int:
        return len(self._items)

    def list_get(self, place: float) -> Any:
        return self._items[place]

    def list_set(self, place: float, value: Bounded) -> None:
        if place != place:
            raise LookupError("a key is NaN, which Python never finds again")
        self._items[place] = value

    def list_delete(self, place: float) -> None:
        del self._items[place]

    def list_clear(self) -> None:
        self._items.clear()

    dict_get, dict_set, dict_delete, dict_clear = list_get, list_set, list_delete, list_clear

    def list_append(self, value: Bounded) -> None:
        self._items.append(value)

    def list_insert(self, place: int, value: Bounded) -> None:
        self._items.insert(place, value)

    def dict_has(self, key: float) -> bool:
        return key in self._items

    def dict_lookup(self, key: float, default: Bounded) -> Any:
        return self._items.get(key, default)

    def dict_next(self, place: int) -> int:
        return place if place < len(self._items) else -1

    def dict_key(self, place: int) -> Any:
        return list(self._items)[place]

    def dict_value(self, place: int) -> Any:
        return self._items[self.dict_key(place)]
