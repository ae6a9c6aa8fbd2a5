"""The exceptions for the ways in which a compiled kernel can stop."""

from collections.abc import Callable, Sequence
from typing import Any

from kscript.errors import RAISED, SizeError, Span, underline


class _Text(str):
    """KeyError shows the repr of its argument."""

    __repr__ = str.__str__


_EXCEPTIONS: dict[str, Callable[[str], Exception]] = {
    **RAISED, "size": SizeError, "index": IndexError, "memory": MemoryError, "key": lambda text: KeyError(_Text(text)),
}  # fmt: skip


def fault_to_json(failure: str, message: str, span: Span | None) -> dict[str, Any]:
    """`message` is a `str.format` template."""
    return {"failure": failure, "message": message, "source": underline([span and span.lasting()])}


def fault_error(name: str, fault: dict[str, Any], values: Sequence[int], arguments: str) -> Exception:
    """`arguments` describes the call to the kernel `name`."""
    lines = [fault["message"].format(*values), *fault["source"], f"The call was {name}({arguments})."]
    return _EXCEPTIONS[fault["failure"]]("\n".join(lines))
