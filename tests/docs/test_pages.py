"""Every ```python block of the manual runs, in one process for each page.

A block whose fence ends in `output`, as in ```text output, holds text that the page must have printed by then.
"""

import re
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
FENCE = re.compile(r"^( *)```(?P<info>[^\n]*)\n(?P<body>.*?)^\1```$", re.MULTILINE | re.DOTALL)
LINK = re.compile(r"\]\((?!\w+:)([^)#\s]+)")
pages = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def program(text):
    """The page's code, each line where it stands on the page, so that tracebacks give the page's line numbers."""
    lines = []
    for block in FENCE.finditer(text):
        if block["info"] == "python":
            lines += [""] * (text.count("\n", 0, block.start("body")) - len(lines))
            lines += textwrap.dedent(block["body"]).splitlines()
    return "\n".join(lines)


def outputs(text):
    return [textwrap.dedent(block["body"]) for block in FENCE.finditer(text) if block["info"].endswith(" output")]


def without_trailing_spaces(text):
    return re.sub(r" +$", "", text, flags=re.MULTILINE)


@pages
def test_the_code_runs_and_prints_what_the_page_says(page, tmp_path):
    text = page.read_text(encoding="utf-8")
    script = tmp_path / f"{page.stem}_page.py"
    script.write_text(program(text), encoding="utf-8")
    run = subprocess.run([sys.executable, "-Xutf8", script], cwd=tmp_path, capture_output=True, encoding="utf-8")
    assert run.returncode == 0, run.stderr
    printed = without_trailing_spaces(run.stdout)
    for output in map(without_trailing_spaces, outputs(text)):
        assert output in printed, f"the page shows:\n{output}\nbut from there on it prints:\n{printed[:3000]}"
        printed = printed.partition(output)[2]


@pages
def test_links_lead_to_files(page):
    prose = re.sub(r"`[^`\n]*`", "", FENCE.sub("", page.read_text(encoding="utf-8")))
    assert [target for target in LINK.findall(prose) if not (page.parent / target).exists()] == []


def test_blocks_keep_their_line_numbers():
    text = "Title\n```python\na = 1\n```\n```text\nnot code\n```\n- item\n  ```python\n  b = 2\n  ```\n"
    assert {number: line for number, line in enumerate(program(text).splitlines(), 1) if line} == {
        3: "a = 1",
        10: "b = 2",
    }
