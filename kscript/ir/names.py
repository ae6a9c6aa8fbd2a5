"""Unique names, which double as the handles of blocks, loops and buffers."""

import keyword
import unicodedata
from collections.abc import Iterable


def identifier(text: str) -> str:
    """The nearest name that Python accepts."""
    name = "".join(char if f"_{char}".isidentifier() else "_" for char in unicodedata.normalize("NFKC", text))
    return name if name.isidentifier() and not keyword.iskeyword(name) and name != "__debug__" else f"_{name}"


class Names:
    """Hands out names that differ from each other and from those already taken."""

    def __init__(self, taken: Iterable[str] = ()) -> None:
        self._taken = set(taken)
        self._next_suffix: dict[str, int] = {}

    def fresh(self, wanted: str) -> str:
        name = wanted
        while name in self._taken:
            suffix = self._next_suffix[wanted] = self._next_suffix.get(wanted, 0) + 1
            name = f"{wanted}_{suffix}"
        self._taken.add(name)
        return name
