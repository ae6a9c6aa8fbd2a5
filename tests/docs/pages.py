"""Runs the ```python blocks of a page. A block whose fence ends in `output` holds what they print.

python tests/docs/pages.py docs/schedules.md     # set each output block to what the block before it prints now
"""

import re
import subprocess
import sys
import tempfile
import textwrap
from pathlib import Path

FENCE = re.compile(r"^( *)```(?P<info>[^\n]*)\n(?P<body>.*?)^\1```$", re.MULTILINE | re.DOTALL)
END_OF_BLOCK = "\f"


def blocks(text, kind):
    return [block for block in FENCE.finditer(text) if block["info"].split()[-1:] == [kind]]


def program(text):
    """The page's code, each line where it stands on the page, so that tracebacks give the page's line numbers."""
    lines = []
    for block in blocks(text, "python"):
        lines += [""] * (text.count("\n", 0, block.start("body")) - len(lines))
        lines += [*textwrap.dedent(block["body"]).splitlines(), f"print(end={END_OF_BLOCK!r})"]
    return "\n".join(lines)


def tidy(output):
    return re.sub(r" +$", "", output, flags=re.MULTILINE).strip("\n")


def run(page):
    """What each block prints, from one process and one namespace."""
    with tempfile.TemporaryDirectory() as folder:
        script = Path(folder, f"{page.stem}_page.py")
        script.write_text(program(page.read_text(encoding="utf-8")), encoding="utf-8")
        done = subprocess.run([sys.executable, "-Xutf8", script], cwd=folder, capture_output=True, encoding="utf-8")
    assert done.returncode == 0, done.stderr
    return [tidy(output) for output in done.stdout.split(END_OF_BLOCK)]


def refresh(page):
    text, printed = page.read_text(encoding="utf-8"), run(page)
    for block in reversed(blocks(text, "output")):
        output = printed[len(blocks(text[: block.start()], "python")) - 1]
        text = f"{text[: block.start('body')]}{textwrap.indent(output, block[1])}\n{text[block.end('body') :]}"
    page.write_text(text, encoding="utf-8")


if __name__ == "__main__":
    for name in sys.argv[1:]:
        refresh(Path(name))
