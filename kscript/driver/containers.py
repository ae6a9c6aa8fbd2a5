"""`ks.List` and `ks.Dict`: containers of numbers that Python and kernels share without a copy."""

import operator
from collections.abc import Iterable, Iterator, Mapping, MutableMapping, MutableSequence
from contextlib import suppress
from functools import cache, reduce
from typing import Any, ClassVar, Self

import numpy as np

from kscript.driver.storage import Storage, cell, from_word, from_words, to_word, to_words, type_of
from kscript.ir.containers import ContainerType
from kscript.ir.dtypes import BOOL, FLOAT64, INT64
from kscript.ir.promotion import promote
from kscript.script.containers import Container
from kscript_cpu.containers import REMOVED
from kscript_cpu.records import WORD_BYTES


class Stored(Container):
    storage: Storage

    def __del__(self) -> None:
        self.storage.release()

    @property
    def type(self) -> ContainerType | None:
        """None until the container is given a type or first used."""
        return self.declared

    @type.setter
    def type(self, kind: ContainerType) -> None:
        if self.declared is None:  # A kernel with inferred types then needs to look only at the class.
            self.__class__ = self.__class_getitem__(kind.elements)

    def __len__(self) -> int:
        return int(self.storage.header.length)

    def _call(self, routine: str, *args: int) -> int:
        return int(getattr(self.storage.routines, routine)(self.storage.address, *args))

    def clear(self) -> None:
        """Remove every item."""
        with self.storage.lock:
            self._call(f"{self.kind.lower()}_clear")

    def to_python(self) -> Any:
        """A plain list or dict with the same contents."""
        raise NotImplementedError

    def copy(self) -> Self:
        """A container of the same type with the same contents."""
        copy: Self = new(self.kind, self.type, self.to_python())
        return copy

    __copy__ = copy

    def __reduce__(self) -> tuple[Any, ...]:
        return new, (self.kind, self.type, self.to_python())

    def __repr__(self) -> str:
        return f"{self.type or f'ks.{self.kind}'}({self.to_python() or ''})"


def _index(index: Any) -> int:
    """Native code takes 64 bits, and no list is long enough for clamping to matter."""
    return int(max(INT64.lowest // 2, min(operator.index(index), INT64.highest)))


class List(Stored, MutableSequence[Any]):
    """A list of numbers of one type: `ks.List([1, 2])`, or `ks.List[ks.float32]()`."""

    kind = "List"

    _spares: ClassVar[list[Storage]] = []  # from short lists that are gone, since making one costs more than a call
    _MOST_SPARES, _LONGEST_SPARE = 16, 256

    def __init__(self, items: Iterable[Any] | None = None) -> None:
        try:
            self.storage = self._spares.pop()
        except IndexError:
            self.storage = Storage()
        if items is not None:
            self.extend(items)

    def __del__(self) -> None:
        header = self.storage.header
        if header.capacity <= self._LONGEST_SPARE and len(self._spares) < self._MOST_SPARES:
            header.length = 0
            self._spares.append(self.storage)
        else:
            self.storage.release()

    @classmethod
    def empty_list(cls, item_type: object) -> Any:
        """Numba's spelling of `ks.List[item_type]()`."""
        return List.__class_getitem__(item_type)()

    def _word(self, value: Any) -> int:
        if self.declared:
            return to_word(value, self.declared.value)
        word, self.type = to_word(value, type_of(value)), ContainerType(type_of(value))
        return word

    def _cell(self, index: Any) -> Any:
        header, place = self.storage.header, operator.index(index)
        if not -header.length <= place < header.length:
            raise IndexError("list index out of range")
        return cell(header.items + place % header.length * WORD_BYTES)

    def _like(self, items: Iterable[Any]) -> "List":
        like: List = new(self.kind, self.type, items)
        return like

    def _replace(self, items: Iterable[Any]) -> None:
        checked = self._like(items)
        self.clear()
        self.extend(checked)

    def __getitem__(self, index: Any) -> Any:
        with self.storage.lock:
            if isinstance(index, slice):
                return self._like(
                    from_words(self.storage.words(len(self))[index], self.type.value) if self.type else ()
                )
            word = self._cell(index).value
            return self.declared and from_word(word, self.declared.value)

    def __setitem__(self, index: Any, value: Any) -> None:
        with self.storage.lock:
            if isinstance(index, slice):
                (items := self.to_python())[index] = value
                self._replace(items)
            else:
                place = self._cell(index)
                place.value = self._word(value)

    def __delitem__(self, index: Any) -> None:
        with self.storage.lock:
            if isinstance(index, slice):
                self._replace(np.delete(np.array(self), index))
            elif not self._call("list_close", _index(index)):
                raise IndexError("list index out of range")

    def append(self, value: Any) -> None:
        with self.storage.lock:
            word = self._word(value)
            cell(self._call("list_push")).value = word

    def insert(self, index: int, value: Any) -> None:
        with self.storage.lock:
            word = self._word(value)
            cell(self._call("list_open", _index(index))).value = word

    def extend(self, values: Iterable[Any]) -> None:
        """Adds all of `values`, or none."""
        with self.storage.lock:
            if isinstance(values, List) and values.type is None:
                return
            if isinstance(values, list) and set(map(type, values)) in ({int}, {float}):
                with suppress(OverflowError):
                    values = np.array(values, type(values[0]))
            if isinstance(values, (np.ndarray, List)) and (array := np.asarray(values)).ndim == 1:
                kind = self.type or ContainerType(type_of(np.zeros((), array.dtype)[()]))
                words = to_words(array, kind.value)
            elif items := list(values):
                kind = self.type or ContainerType(reduce(promote, map(type_of, {type(x): x for x in items}.values())))
                words = np.array([to_word(item, kind.value) for item in items], np.int64)
            else:
                return
            count = len(self)
            cell(self._call("list_reserve", count + len(words)))
            self.storage.words(count + len(words))[count:] = words
            self.type, self.storage.header.length = kind, count + len(words)

    def sort(self, *, key: Any = None, reverse: bool = False) -> None:
        """Sort in place, as a list does."""
        with self.storage.lock:
            self._replace(sorted(self.to_python(), key=key, reverse=reverse))

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray[Any, Any]:
        if copy is False:
            raise ValueError("a ks.List cannot be seen as an array without a copy")
        return self.to_array()

    def to_array(self) -> np.ndarray[Any, Any]:
        """A copy of the items."""
        storage, kind = self.storage, self.declared
        with storage.lock:
            return from_words(storage.words(storage.header.length), kind.value if kind else FLOAT64)

    def to_python(self) -> Any:
        return self.to_array().tolist()

    def __add__(self, other: Iterable[Any]) -> "List":
        return self._like([*self.to_python(), *other])

    def __eq__(self, other: object) -> bool:
        return self.to_python() == list(other) if isinstance(other, (list, List)) else NotImplemented


class Dict(Stored, MutableMapping[Any, Any]):
    """A dict of numbers, in order of insertion: `ks.Dict({1: 0.5})`, or `ks.Dict[ks.int64, ks.float32]()`."""

    kind = "Dict"

    def __init__(self, items: Mapping[Any, Any] | Iterable[tuple[Any, Any]] | None = None) -> None:
        self.storage = Storage()
        if items is None:
            return
        pairs = list(items.items() if isinstance(items, Mapping) else items)
        if pairs and self.type is None:
            keys, values = (reduce(promote, map(type_of, column)) for column in zip(*pairs, strict=True))
            self.type = ContainerType(values, keys)
        self.update(pairs)

    @classmethod
    def empty(cls, key_type: object, value_type: object) -> Any:
        """Numba's spelling of `ks.Dict[key_type, value_type]()`."""
        return Dict.__class_getitem__((key_type, value_type))()

    def _find(self, routine: str, key: Any) -> int:
        """A key that this dict could not hold is missing like any other."""
        try:
            address = self._call(routine, _key_word(_as_kind(key, kind), kind)) if (kind := self.declared) else 0
        except (TypeError, ValueError, OverflowError):
            address = 0
        if not address:
            raise KeyError(key)
        return address

    def __getitem__(self, key: Any) -> Any:
        with self.storage.lock:
            word = cell(self._find("dict_cell", key)).value
            return self.type and from_word(word, self.type.value)

    def __setitem__(self, key: Any, value: Any) -> None:
        with self.storage.lock:
            kind = self.type or ContainerType(type_of(value), type_of(key))
            place, word = _key_word(key, kind), to_word(value, kind.value)
            self.type = kind
            cell(self._call("dict_claim", place)).value = word

    def __delitem__(self, key: Any) -> None:
        with self.storage.lock:
            self._find("dict_remove", key)

    def _columns(self) -> tuple[list[Any], list[Any]]:
        with self.storage.lock:
            if self.type is None or self.type.key is None:
                return [], []
            values, keys, following = self.storage.words(3 * self.storage.header.used).reshape(-1, 3).T
            kept = following != REMOVED
            return from_words(keys[kept], self.type.key).tolist(), from_words(values[kept], self.type.value).tolist()

    def _unchanged(self, things: Iterable[Any]) -> Iterator[Any]:
        count = len(self)
        for thing in things:
            yield thing
            if len(self) != count:
                raise RuntimeError("dictionary changed size during iteration")

    def __iter__(self) -> Iterator[Any]:
        return self._unchanged(self._columns()[0])

    def popitem(self) -> tuple[Any, Any]:
        """The newest item."""
        with self.storage.lock:
            header = self.storage.header
            if not header.length or self.type is None or self.type.key is None:
                raise KeyError("popitem(): dictionary is empty")
            while self.storage.words(3 * header.used)[-1] == REMOVED:
                header.used -= 1
            key = from_word(cell(self._call("dict_key_cell", header.used - 1)).value, self.type.key)
            return key, self.pop(key)

    def to_python(self) -> Any:
        return dict(zip(*self._columns(), strict=True))


def _as_kind(key: Any, kind: ContainerType) -> Any:
    """In Python 1.0, 1 and True are one key."""
    if kind.key is None or kind.key.is_float:
        return key
    whole = bool(key) if kind.key is BOOL else int(key)
    return whole if whole == key else key


def _key_word(key: Any, kind: ContainerType) -> int:
    assert kind.key is not None
    word = to_word(key, kind.key)
    return 0 if kind.key.is_float and word == INT64.lowest else word  # -0.0 is the key 0.0


@cache
def class_of(kind: str, element_type: ContainerType | None) -> Any:
    generic = List if kind == "List" else Dict
    return generic.__class_getitem__(element_type.elements) if element_type else generic


def new(kind: str, element_type: ContainerType | None, items: Any = ()) -> Any:
    return class_of(kind, element_type)(items)
