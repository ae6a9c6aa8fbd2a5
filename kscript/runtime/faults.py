"""The exceptions for the ways in which a compiled kernel can stop."""

from collections.abc import Callable, Sequence
from typing import Any

from kscript.errors import RAISED, SizeError, Span, underline
from kscript.runtime.arguments import Array
from kscript.runtime.interface import Interface


class _Text(str):
    """KeyError shows the repr of its argument."""

    __repr__ = str.__str__


_EXCEPTIONS: dict[str, Callable[[str], Exception]] = {
    **RAISED, "size": SizeError, "index": IndexError, "memory": MemoryError, "key": lambda text: KeyError(_Text(text)),
}  # fmt: skip


def fault_to_json(failure: str, message: str, span: Span | None) -> dict[str, Any]:
    """`message` is a `str.format` template."""
    return {"failure": failure, "message": message, "source": underline([span and span.lasting()])}


def too_large(interface: Interface, arguments: str) -> Exception:
    """For a call that every variant declines, since a product of its sizes does not fit in 64 bits."""
    if any(output.rank for output in interface.outputs):
        return MemoryError(f"{interface.name}({arguments}) cannot allocate results for sizes so large")
    return ValueError(f"{interface.name}({arguments}): the sizes of these arguments are too large to compute with")


def describe_call(interface: Interface, arrays: Sequence[Array]) -> str:
    return ", ".join(
        f"{parameter.name}={array}" if parameter.rank is None else f"{parameter.name} of shape {array.shape}"
        for parameter, array in zip(interface.parameters, arrays, strict=True)
    )


def fault_error(name: str, fault: dict[str, Any], values: Sequence[int], arguments: str) -> Exception:
    """`arguments` describes the call to the kernel `name`."""
    lines = [fault["message"].format(*values), *fault["source"], f"The call was {name}({arguments})."]
    return _EXCEPTIONS[fault["failure"]]("\n".join(lines))
