"""The Python name of each variable and buffer in a printed text."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from kscript.errors import RAISED
from kscript.ir.names import identifier
from kscript.ir.nodes import Buffer, Var

_IMPORTS = {
    "ks": "import kscript as {}",
    "np": "import numpy as {}",
    **{name: f"from builtins import {name} as {{}}" for name in ("range", "int", "float", "bool", "len")},
    **{kind.__name__: f"from builtins import {kind.__name__} as {{}}" for kind in RAISED.values()},
}


class Naming:
    """Keeps every name unless it is in use in the same scope. The `fixed` names, of parameters, always stay."""

    def __init__(self, fixed: Iterable[str] = ()) -> None:
        self._taken = dict.fromkeys(fixed)
        self._names: dict[Var | Buffer, str] = {}
        self._outer = {name: self._fresh(name) for name in _IMPORTS}
        self._outer_used: dict[str, None] = {}

    def _fresh(self, wanted: str) -> str:
        name, suffix = wanted, 0
        while name in self._taken:
            suffix += 1
            name = f"{wanted}_{suffix}"
        self._taken[name] = None
        return name

    def declare(self, named: Var | Buffer) -> str:
        name = self._names[named] = self._fresh(identifier(named.name))
        return name

    def of(self, named: Var | Buffer) -> str:
        return self._names.get(named, named.name)

    def outer(self, name: str) -> str:
        """A module or a builtin, under another name if a parameter hides it."""
        self._outer_used[name] = None
        return self._outer[name]

    def imports(self) -> list[str]:
        return [_IMPORTS[name].format(self._outer[name]) for name in self._outer_used if self._outer[name] != name]

    @contextmanager
    def scope(self) -> Iterator[None]:
        outer = len(self._taken)
        yield
        while len(self._taken) > outer:
            self._taken.popitem()
