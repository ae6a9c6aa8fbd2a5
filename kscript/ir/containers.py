"""Lists and dicts in the IR.

A container is a parameter of rank 0 whose one int64 cell, its handle, holds an address. Reading it is a `Call` on
that cell, and changing it is a `Call` whose result is stored back there. So every analysis sees a loop that changes
a container as one that updates a single cell in a way that cannot be reordered, and needs to know nothing more.
"""

from dataclasses import dataclass
from typing import Literal

from kscript.ir.dtypes import DType


@dataclass(frozen=True, slots=True)
class ContainerType:
    """A list has no `key`."""

    value: DType
    key: DType | None = None

    @property
    def kind(self) -> str:
        return "List" if self.key is None else "Dict"

    @property
    def elements(self) -> tuple[DType, ...]:
        return (self.value,) if self.key is None else (self.key, self.value)

    def __str__(self) -> str:
        return f"ks.{self.kind}[{', '.join(map(str, self.elements))}]"


@dataclass(frozen=True, slots=True)
class Access:
    """One operation. Its arguments are the handle, perhaps an index or a key, and perhaps a value.

    The native `routine` takes the first two and gives a word. By `use`, that is the result itself, or the address of
    the element to read or write. Where it is 0, the kernel stops with `failure`, or reads the value instead.
    """

    spelling: str
    routine: str
    use: Literal["word", "read", "read or default", "write", "change"]
    failure: Literal["index", "key", "memory"] | None = None

    @property
    def changes(self) -> bool:
        return self.use in ("write", "change")

    @property
    def takes_value(self) -> bool:
        return self.use in ("write", "read or default")


ACCESSES = {
    "length": Access("{len}({0})", "length", "word"),
    "list_get": Access("{0}[{1}]", "list_cell", "read", "index"),
    "list_set": Access("{0}[{1}] = {2}", "list_cell", "write", "index"),
    "list_append": Access("{0}.append({1})", "list_push", "write", "memory"),
    "list_append_some": Access("{0}.extend([{2}] * {1})", "list_push_some", "write", "memory"),  # 0 or 1 times
    "list_insert": Access("{0}.insert({1}, {2})", "list_open", "write", "memory"),
    "list_delete": Access("del {0}[{1}]", "list_close", "change", "index"),
    "list_clear": Access("{0}.clear()", "list_clear", "change"),
    "dict_has": Access("({1} in {0})", "dict_cell", "word"),
    "dict_get": Access("{0}[{1}]", "dict_cell", "read", "key"),
    "dict_lookup": Access("{0}.get({1}, {2})", "dict_cell", "read or default"),
    "dict_set": Access("{0}[{1}] = {2}", "dict_claim", "write", "memory"),
    "dict_delete": Access("del {0}[{1}]", "dict_remove", "change", "key"),
    "dict_clear": Access("{0}.clear()", "dict_clear", "change"),
    # Entries have places, in order of insertion. The next place that is in use is -1 past the last.
    "dict_next": Access("{0}._next_place({1})", "dict_next", "word"),
    "dict_key": Access("{0}._key_at({1})", "dict_key_cell", "read", "index"),
    "dict_value": Access("{0}._value_at({1})", "dict_entry", "read", "index"),
}
