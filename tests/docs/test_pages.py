"""The manual's code runs, prints what the manual says, and its links lead somewhere."""

import re
import textwrap
from pathlib import Path

import pytest

import kscript as ks
from docs import pages
from kscript.schedule.primitive import PRIMITIVES

ROOT = Path(__file__).parents[2]
LINK = re.compile(r"\]\((?!\w+:)([^)#\s]+)")
every_page = pytest.mark.parametrize(
    "page", [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))], ids=lambda page: page.name
)


@every_page
def test_the_code_runs_and_prints_what_the_page_says(page):
    printed = "\n".join(filter(None, pages.run(page)))
    for block in pages.blocks(page.read_text(encoding="utf-8"), "output"):
        output = pages.tidy(textwrap.dedent(block["body"]))
        assert output in printed, (
            f"the page shows:\n{output}\nbut from there on it prints:\n{printed[:2000]}\n"
            f"If that is right, run: python tests/docs/pages.py {page.relative_to(ROOT)}"
        )
        printed = printed.partition(output)[2]


@every_page
def test_links_lead_to_files(page):
    prose = re.sub(r"`[^`\n]*`", "", pages.FENCE.sub("", page.read_text(encoding="utf-8")))
    assert [target for target in LINK.findall(prose) if not (page.parent / target).exists()] == []


def test_every_primitive_has_an_example():
    code = "".join(pages.program((ROOT / "docs" / name).read_text("utf-8")) for name in ("schedules.md", "cuda.md"))
    assert [name for name in PRIMITIVES if hasattr(ks.Schedule, name) and f".{name}(" not in code] == []


def test_a_failure_gives_its_line_on_the_page(tmp_path):
    page = tmp_path / "page.md"
    page.write_text("Title\n```python\na = 0\n```\n```text\nnot code\n```\n- item\n  ```python\n  1 / a\n  ```\n")
    with pytest.raises(AssertionError, match=r"(?s)line 10.*ZeroDivisionError"):
        pages.run(page)
