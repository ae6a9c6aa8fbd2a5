"""The element types of lists and dicts that do not declare them. Each pass uses what the one before it found."""

from collections.abc import Hashable, Sequence

from kscript.errors import KernelError, Span
from kscript.ir import promotion
from kscript.ir.build import number
from kscript.ir.containers import ContainerType
from kscript.ir.dtypes import BOOL, INT64, DType
from kscript.ir.nodes import Expr, Load
from kscript.ir.promotion import Value
from kscript.ir.traverse import subexpressions
from kscript.script.parser.values import Container


class ElementTypeError(KernelError, TypeError):
    """A kernel puts a number into a list or a dict that cannot hold its kind."""


def _decide(stored: Sequence[tuple[Value, bool]]) -> DType:
    """The type of the first number that does not come from the container itself.

    A literal integer gives way to floats that are computed, as `acc = 0` does to `acc += x[i]`.
    """
    values = [value for value, _ in stored]
    first = next((value for value, circular in stored if not circular), values[0] if values else None)
    if first is None:
        return INT64
    floats = [value for value in values if value.dtype.is_float and value.constant is None]
    return floats[0].dtype if floats and isinstance(first.constant, int) else first.dtype


class Elements:
    """`mismatch` is the first wrong element, which counts only once the types have settled."""

    def __init__(self, earlier: dict[Hashable, ContainerType]) -> None:
        self.earlier = earlier
        self.mismatch: KernelError | None = None
        self.annotated: dict[Hashable, ContainerType | None] = {}  # by the expression, as in `items: T = []`
        self._kinds: dict[Hashable, str] = {}
        self._stored: dict[tuple[Hashable, bool], list[tuple[Value, bool]]] = {}

    def _so_far(self, key: Hashable) -> ContainerType:
        values, keys = (_decide(self._stored.get((key, is_key), ())) for is_key in (False, True))
        return ContainerType(values, keys if self._kinds[key] == "Dict" else None)

    def type_of(self, key: Hashable, kind: str) -> ContainerType:
        self._kinds[key] = kind
        return self.earlier.get(key) or self._so_far(key)

    def key_if_open(self, *key: Hashable) -> Hashable:
        return key if key in self._kinds else None

    def found(self) -> dict[Hashable, ContainerType]:
        return {key: self._so_far(key) for key in self._kinds}

    def note(self, container: Container, value: Value, is_key: bool) -> None:
        circular = any(
            isinstance(expr, Load) and expr.buffer is container.buffer for expr in subexpressions(value.expr)
        )
        self._stored.setdefault((container.inferred, is_key), []).append((value, circular))

    def convert(self, value: Value, dtype: DType, name: str, span: Span) -> Expr:
        if (value.dtype.is_float and not dtype.is_float) or (dtype is BOOL and value.dtype is not BOOL):
            self.mismatch = self.mismatch or ElementTypeError(
                f"{name} takes {dtype} here, but this is a {value.dtype}",
                span,
                hint=f"Convert the number, or give the type where {name} is made, as in ks.List[ks.{value.dtype}]().",
            )
            return number(0, dtype)
        return promotion.coerce(value, dtype)
