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
_BOX = (
    "background: #f8f8f8; color: #111; font-family: monospace; line-height: 1.3; white-space: pre; "
    "padding: 0.6em 0.8em; margin: 0.3em 0; overflow-x: auto"
)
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
    """The lines that changed, marked with + or -, among a few others. Indents count only if nothing else changed."""
    old, new = before.splitlines(), after.splitlines()
    bare_old, bare_new = [line.lstrip() for line in old], [line.lstrip() for line in new]
    keys = (old, new) if bare_old == bare_new else (bare_old, bare_new)
    matcher = difflib.SequenceMatcher(None, *keys, autojunk=False)
    hunks = []
    for group in matcher.get_grouped_opcodes(_CONTEXT_LINES):
        lines = []
        for tag, old_start, old_stop, start, stop in group:
            lines += [f"-{line}\n" for line in old[old_start:old_stop] if tag != "equal"]
            lines += [f"{' ' if tag == 'equal' else '+'}{line}\n" for line in new[start:stop]]
        hunks.append("".join(lines))
    return Diff("...\n".join(hunks))


def history_html(scripts: Sequence[str], steps: Sequence[str]) -> str:
    """The last of `scripts`, then each step, which opens to show what it changed."""
    items = (
        f'<details><summary style="{_SUMMARY}">{number}. <code>{html.escape(step)}</code></summary>'
        f"{diff(scripts[number - 1], scripts[number])._repr_html_()}</details>"
        for number, step in enumerate(steps, 1)
    )
    return f"<div>{Code(scripts[-1])._repr_html_()}{''.join(items)}</div>"
