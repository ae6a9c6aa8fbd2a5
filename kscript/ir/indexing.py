"""What an index in source means: which ones count from the end, and which are checked as the kernel runs."""

from kscript.errors import Span
from kscript.ir.nodes import Binary, Cast, Checked, Const, Expr, Load, Var
from kscript.ir.traverse import operands


def _reads_unchecked(index: Expr) -> bool:
    seen, pending = set(), [index]
    while pending:
        expr = pending.pop()
        if isinstance(expr, Load):
            return True
        if expr not in seen and not isinstance(expr, Checked):
            seen.add(expr)
            pending += operands(expr)
    return False


def is_data(index: Expr) -> bool:
    """Whether an index is read from memory or is a bare scalar parameter."""
    bare = index.value if isinstance(index, Cast) else index
    return bare.role == "scalar" if isinstance(bare, Var) else _reads_unchecked(index)


def from_end(index: Expr, size: Expr) -> Expr:
    """A negative literal counts from the end. One that is out of range stays, for the bounds check to report."""
    if not isinstance(index, Const) or index.value >= 0:
        return index
    if isinstance(size, Const):
        return Const(size.value + index.value) if size.value >= -index.value else index
    return Binary("sub", size, Const(min(-index.value, index.dtype.highest)))


def position(index: Expr, size: Expr, label: str, span: Span | None = None) -> Expr:
    """The place that an int64 index from source stands for on an axis of `size`."""
    return Checked(index, size, True, label, span) if is_data(index) else from_end(index, size)
