"""A kernel as its callers see it, and its compiled code. Both are plain data, so that using them needs no compiler."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from kscript.ir.dtypes import DTYPES, DType


class Parameter(NamedTuple):
    """A scalar has no `rank`."""

    name: str
    dtype: DType
    rank: int | None
    written: bool = False
    keyword_only: bool = False
    default: bool | int | float | None = None


class Output(NamedTuple):
    """What a call returns. A scalar has no `rank`, and a `weak` one is a Python number."""

    dtype: DType
    rank: int | None
    weak: bool = False


class Interface(NamedTuple):
    """A call whose arrays have at least `large` elements in all may take long."""

    name: str
    parameters: tuple[Parameter, ...]
    outputs: tuple[Output, ...] = ()
    returns_tuple: bool = False
    large: int = 0
    needs_python: bool = False  # to provide lists and dicts
    handed_back: tuple[tuple[int, int], ...] = ()  # each returned parameter's place among the results, and its index

    def __str__(self) -> str:
        return f"{self.name}({', '.join(parameter.name for parameter in self.parameters)})"

    def bind(self, args: Sequence[object], kwargs: Mapping[str, object]) -> list[Any]:
        """One value for each parameter, in order."""
        names = [parameter.name for parameter in self.parameters]
        positional = sum(not parameter.keyword_only for parameter in self.parameters)
        if len(args) > positional:
            expected = f"{positional} positional argument{'s' * (positional != 1)} ({', '.join(names[:positional])})"
            raise TypeError(f"{self.name} takes {expected}, but got {len(args)}")
        for name in kwargs:
            if name not in names:
                raise TypeError(f"{self.name} has no parameter {name!r}; its parameters are {', '.join(names)}")
            if name in names[: len(args)]:
                raise TypeError(f"{self.name} got two values for {name}")
        rest = self.parameters[len(args) :]
        if missing := [each.name for each in rest if each.default is None and each.name not in kwargs]:
            given = len(args) + len(kwargs)
            raise TypeError(f"{self} is missing {', '.join(missing)}: it got {given}")
        return [*args, *(kwargs.get(parameter.name, parameter.default) for parameter in rest)]

    def conflicts(self) -> Iterator[tuple[int, int]]:
        """The positions of each two arrays of which the second is written."""
        arrays = [(index, each.written) for index, each in enumerate(self.parameters) if each.rank is not None]
        for second, is_written in arrays:
            if is_written:
                yield from ((first, second) for first, also in arrays if first < second or not also)

    def may_coincide(self, first: int, second: int) -> bool:
        """Whether this conflict could be one array that is passed as an input and as an output."""
        one, other = self.parameters[first], self.parameters[second]
        return not one.written and one.dtype is other.dtype and one.rank == other.rank

    def to_json(self) -> dict[str, Any]:
        parameters, outputs = (
            [item._asdict() | {"dtype": item.dtype.name} for item in items] for items in (self.parameters, self.outputs)
        )
        return self._asdict() | {"parameters": parameters, "outputs": outputs}

    @classmethod
    def from_json(cls, data: Mapping[str, Any]) -> "Interface":
        parameters, outputs = (
            tuple(kind(**item | {"dtype": DTYPES[item["dtype"]]}) for item in data[key])
            for kind, key in ((Parameter, "parameters"), (Output, "outputs"))
        )
        handed_back = tuple(map(tuple, data["handed_back"]))
        return cls(**{**data, "parameters": parameters, "outputs": outputs, "handed_back": handed_back})


class Binary(NamedTuple):
    """Machine code or PTX. `details` are JSON that only its back end reads."""

    code: bytes
    details: Mapping[str, Any]
