"""Code and diffs for people to look at: coloured in a terminal, HTML in a notebook, and plain text anywhere else."""

import difflib
import html
import os
import sys
from collections.abc import Sequence

import pygments
from pygments.formatters import HtmlFormatter, TerminalFormatter
from pygments.lexers import get_lexer_by_name

# Colours are fixed and inline, so that a dark theme stays readable and the page's own styles are left alone.
_BOX = "background: #f8f8f8; color: #111; padding: 0.6em 0.8em; margin: 0.3em 0; overflow-x: auto; white-space: pre"
_SUMMARY = "cursor: pointer; display: list-item"
_CONTEXT_LINES = 2


def _has_colour() -> bool:
    return sys.stdout is not None and sys.stdout.isatty() and not os.environ.get("NO_COLOR")


def _in_notebook() -> bool:
    ipython = sys.modules.get("IPython")
    return ipython is not None and hasattr(ipython.get_ipython(), "kernel")


class Text(str):
    """A string that a prompt or a notebook shows as it reads, without quotes."""

    language = "text"

    def __repr__(self) -> str:
        if not _has_colour():
            return self.rstrip("\n")
        return pygments.highlight(self, get_lexer_by_name(self.language), TerminalFormatter()).rstrip("\n")

    def _repr_html_(self) -> str:
        lexer, formatter = get_lexer_by_name(self.language), HtmlFormatter(noclasses=True, nowrap=True)
        return f'<pre style="{_BOX}">{pygments.highlight(self, lexer, formatter)}</pre>'

    def show(self) -> None:
        if _in_notebook():
            sys.modules["IPython"].display.display(self)
        else:
            print(repr(self))


class Code(Text):
    language = "python"


class Diff(Text):
    language = "diff"


def diff(before: str, after: str) -> Diff:
    """The lines that changed, marked with + or -, and a few around them."""
    old, new = before.splitlines(), after.splitlines()
    lines = list(difflib.unified_diff(old, new, lineterm="", n=_CONTEXT_LINES))[3:]
    return Diff("".join(f"{'...' if line.startswith('@@') else line}\n" for line in lines))


def history_html(scripts: Sequence[str], steps: Sequence[str]) -> str:
    """The last of `scripts`, then each step, which opens to show what it changed."""
    items = (
        f'<details><summary style="{_SUMMARY}">{number}. <code>{html.escape(step)}</code></summary>'
        f"{diff(scripts[number - 1], scripts[number])._repr_html_()}</details>"
        for number, step in enumerate(steps, 1)
    )
    return f"<div>{Code(scripts[-1])._repr_html_()}{''.join(items)}</div>"
