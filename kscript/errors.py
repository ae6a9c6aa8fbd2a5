"""The exceptions that kscript raises, and the source positions that they point at."""

import sys
import unicodedata
from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import PurePath


def _cell_name(file: str) -> str | None:
    """IPython's name, such as In[3], for a cell whose code it keeps as `file`."""
    shell = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
    label = shell and shell.compile.format_code_name(file)
    return label[1] if label else None


def lasting_name(file: str) -> str:
    """A file's name in cached code, which outlives the folder that the file was in and the number of a cell."""
    return "<cell>" if _cell_name(file) else PurePath(file).name


@dataclass(frozen=True, slots=True)
class Span:
    """A stretch of one source line. Columns count characters from 0."""

    file: str
    line: int
    start: int
    stop: int
    text: str

    def lasting(self) -> "Span":
        return replace(self, file=lasting_name(self.file))


def _screen_width(text: str) -> int:
    return sum(2 if unicodedata.east_asian_width(char) in "WF" else 1 for char in text.expandtabs(4))


def underline(spans: Iterable[Span | None]) -> list[str]:
    """Each source line once, with carets under the given stretches."""
    by_line: dict[tuple[str, int], list[Span]] = {}
    for span in spans:
        if span is not None:
            by_line.setdefault((span.file, span.line), []).append(span)
    lines = []
    for (file, number), group in by_line.items():
        text = group[0].text.rstrip()
        indent = len(text) - len(text.lstrip())
        carets = [" "] * (_screen_width(text[indent:]) + 1)
        for span in group:
            start, stop = _screen_width(text[indent : span.start]), _screen_width(text[indent : span.stop])
            carets[start : max(stop, start + 1)] = "^" * max(stop - start, 1)
        place = f"  {_cell_name(file) or PurePath(file).name}:{number}    "
        lines += [place + text[indent:].expandtabs(4), " " * _screen_width(place) + "".join(carets).rstrip()]
    return lines


class Error(Exception):
    """The base of kscript's own errors: a cause, the source that it concerns, and what to do about it."""

    def __init__(self, message: str, *spans: Span | None, hint: str = "") -> None:
        super().__init__(message)
        self.message = message
        self.spans = tuple(span for span in spans if span is not None)
        self.hint = hint

    def __str__(self) -> str:
        return "\n".join([self.message, *underline(self.spans), *filter(None, [self.hint])])


class KernelError(Error):
    """A kernel's source is not valid."""

    @property
    def filename(self) -> str | None:
        return self.spans[0].file if self.spans else None

    @property
    def lineno(self) -> int | None:
        return self.spans[0].line if self.spans else None


class ScheduleError(Error):
    """A schedule step could not be proved to keep the kernel's meaning. The schedule is unchanged."""


class DeviceError(Error):
    """A device is missing, out of memory or failed."""


class FormatError(Error):
    """A model, trace or saved file cannot be read."""


class SizeError(IndexError, ValueError):
    """At the sizes of this call an index would leave its buffer. Nothing was written."""


# What a kernel may raise, by the name that the IR and compiled code know it under.
RAISED: dict[str, type[Exception]] = {
    "assert": AssertionError, "size": IndexError, "value": ValueError, "key": KeyError, "runtime": RuntimeError,
    "type": TypeError, "zero": ZeroDivisionError, "overflow": OverflowError, "unbound": UnboundLocalError,
    "unimplemented": NotImplementedError, "other": Exception,
}  # fmt: skip
