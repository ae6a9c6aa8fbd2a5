"""Lists and dicts under `py_func`: Python's own, seen through a cast on the way in and on the way out."""

from collections.abc import Iterable, Iterator, MutableMapping, MutableSequence
from itertools import islice
from typing import Any

import numpy as np

from kscript.ir.containers import ContainerType
from kscript.script.elementwise import Value, is_float_type
from kscript.script.reference.arithmetic import convert


class TypedList(MutableSequence[Any]):
    def __init__(self, kind: ContainerType, plain: Any) -> None:
        self.kind, self.plain = kind, plain

    def _typed(self, value: Value) -> Value:
        return convert(value, self.kind.value.numpy)

    def __len__(self) -> int:
        return len(self.plain)

    def __getitem__(self, index: Any) -> Any:
        return self._typed(self.plain[index])

    def __setitem__(self, index: Any, value: Any) -> None:
        self.plain[index] = self._typed(value).item()

    def __delitem__(self, index: Any) -> None:
        del self.plain[index]

    def insert(self, index: int, value: Value) -> None:
        self.plain.insert(index, self._typed(value).item())

    def clear(self) -> None:
        self.plain.clear()

    def sort(self) -> None:
        self.plain[:] = np.sort(self).tolist()

    def copy(self) -> "TypedList":
        return TypedList(self.kind, list(self.plain))

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Any:
        return np.array(self.plain, self.kind.value.numpy)


class TypedDict(MutableMapping[Any, Any]):
    def __init__(self, kind: ContainerType, plain: Any) -> None:
        assert kind.key is not None
        self.kind, self.plain, self._key_type = kind, plain, kind.key.numpy

    def _sought(self, key: Value) -> Value:
        return convert(key, self._key_type).item() if is_float_type(self._key_type) else int(key)

    def __len__(self) -> int:
        return len(self.plain)

    def __iter__(self) -> Iterator[Any]:
        return (convert(key, self._key_type) for key in self.plain)

    def __getitem__(self, key: Value) -> Any:
        return convert(self.plain[self._sought(key)], self.kind.value.numpy)

    def __setitem__(self, key: Value, value: Value) -> None:
        stored = convert(key, self._key_type)
        self.plain[(abs(stored) if stored == 0 else stored).item()] = convert(value, self.kind.value.numpy).item()

    def __delitem__(self, key: Value) -> None:
        del self.plain[self._sought(key)]

    def clear(self) -> None:
        self.plain.clear()

    def copy(self) -> "TypedDict":
        return TypedDict(self.kind, dict(self.plain))

    def _next_place(self, place: int) -> int:
        return int(place) if place < len(self) else -1

    def _key_at(self, place: int) -> Value:
        return next(islice(self, place, None))

    def _value_at(self, place: int) -> Value:
        return self[self._key_at(place)]


def typed(kind: ContainerType, plain: Any) -> TypedList | TypedDict:
    """An argument, whose changes reach the caller."""
    if isinstance(plain, (TypedList, TypedDict)):
        return plain
    return TypedList(kind, plain) if kind.key is None else TypedDict(kind, plain)


def made(kind: ContainerType, items: Iterable[Any] = ()) -> TypedList | TypedDict:
    container = typed(kind, [] if kind.key is None else {})
    (container.extend if isinstance(container, TypedList) else container.update)(items)
    return container


def made_in_order(kind: ContainerType, items: Iterable[Any]) -> TypedList:
    container = TypedList(kind, [])
    container.extend(items)
    container.sort()
    return container


def returned(thing: Any) -> Any:
    if isinstance(thing, tuple):
        return tuple(map(returned, thing))
    return thing.plain if isinstance(thing, (TypedList, TypedDict)) else thing
