"""The steps of a schedule, as text that runs and as JSON that can be stored."""

import json
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, Protocol, TypeVar, overload

from kscript.analysis.sites import Unproved
from kscript.errors import FormatError
from kscript.schedule.index_map import IndexMap
from kscript.schedule.primitive import PRIMITIVES

FORMAT = "kscript trace"
FORMAT_VERSION = 1
_MAX_NESTING = 2


class Lambda(str):
    """The text of an index map, which prints without quotes."""

    __slots__ = ()

    def __repr__(self) -> str:
        return str(self)


@dataclass(frozen=True, slots=True)
class Step:
    """A call of a primitive. Its arguments are names, numbers and tuples of them."""

    primitive: str
    arguments: tuple[Any, ...]

    def __str__(self) -> str:
        shown = (list(argument) if isinstance(argument, tuple) else argument for argument in self.arguments)
        return f"sch.{self.primitive}({', '.join(map(repr, shown))})"


class _Steppable(Protocol):
    def replay(self, steps: Iterable[Step]) -> None: ...


_Schedule = TypeVar("_Schedule", bound=_Steppable)


def _encode(argument: Any) -> Any:
    return {"index_map": argument} if isinstance(argument, Lambda) else argument


def _decode(value: Any, depth: int = 0) -> Any:
    match value:
        case {"index_map": str(text)} if not depth:
            try:
                return Lambda(IndexMap.of(text))
            except Unproved as reason:
                raise FormatError(reason.message) from None
        case list() if depth < _MAX_NESTING:
            return tuple(_decode(item, depth + 1) for item in value)
        case None | str() | int():
            return value
    raise FormatError(f"a step of the trace has an argument that no primitive takes: {str(value)[:80]}")


class Trace:
    """The steps that made a schedule. It prints as Python that repeats them on a `Schedule` named `sch`."""

    def __init__(self, steps: Iterable[Step] = ()) -> None:
        self.steps = tuple(steps)

    def apply(self, sch: _Schedule) -> _Schedule:
        """Take these steps on `sch`: all of them, or none if one is refused."""
        sch.replay(self.steps)
        return sch

    def to_json(self) -> str:
        steps = [[step.primitive, *map(_encode, step.arguments)] for step in self.steps]
        return json.dumps({"format": FORMAT, "version": FORMAT_VERSION, "steps": steps})

    @staticmethod
    def from_json(text: str | bytes) -> "Trace":
        try:
            document = json.loads(text.encode() if isinstance(text, str) else text)
        except (ValueError, RecursionError) as error:
            raise FormatError(f"the trace is not JSON: {error}") from None
        if not isinstance(document, dict) or document.get("format") != FORMAT:
            raise FormatError(f'this is not a trace: it lacks "format": "{FORMAT}"')
        if document.get("version") != FORMAT_VERSION or not isinstance(document.get("steps"), list):
            raise FormatError(
                f"the trace has format version {str(document.get('version'))[:20]}, or lacks its steps",
                hint=f"This release reads version {FORMAT_VERSION}.",
            )
        steps = []
        for number, entry in enumerate(document["steps"], 1):
            match entry:
                case [str(name), *arguments] if name in PRIMITIVES:
                    steps.append(Step(name, tuple(map(_decode, arguments))))
                case _:
                    raise FormatError(f"step {number} of the trace is not a known primitive: {str(entry)[:80]}")
        return Trace(steps)

    def __len__(self) -> int:
        return len(self.steps)

    def __iter__(self) -> Iterator[Step]:
        return iter(self.steps)

    @overload
    def __getitem__(self, which: int) -> Step: ...
    @overload
    def __getitem__(self, which: slice) -> "Trace": ...
    def __getitem__(self, which: int | slice) -> "Step | Trace":
        return Trace(self.steps[which]) if isinstance(which, slice) else self.steps[which]

    def __eq__(self, other: object) -> bool:
        return self.steps == other.steps if isinstance(other, Trace) else NotImplemented

    def __hash__(self) -> int:
        return hash(self.steps)

    def __repr__(self) -> str:
        return "\n".join(map(str, self.steps))
