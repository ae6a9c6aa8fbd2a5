"""The places and forms in which people write kernels."""

import doctest
import runpy
import subprocess
import sys

import numpy as np
import pytest

import kscript as ks
from language.support import N, refusal, run

DOUBLE = """\
import kscript as ks
(N,) = ks.sizes("N")

@ks.kernel
def double(x: ks.int64[N]):
    '''Twice each, in place.
Not indented.'''
    for i in range(N):  # größe
        x[i] *= 2
"""


def doubles(kernel):
    x = np.arange(3)
    run(kernel, x)
    return x.tolist() == [0, 2, 4]


def test_in_a_class_and_a_closure():
    def make(factor):
        class Kernels:
            @staticmethod
            @ks.kernel
            def scale(x: ks.int64[N]):
                for i in range(N):
                    x[i] *= factor

        return Kernels()

    assert doubles(make(2).scale)
    assert make(2).scale != make(3).scale


@pytest.mark.parametrize(
    "saved",
    [
        DOUBLE.replace("\n", "\r\n").encode("utf-8-sig"),
        DOUBLE.replace("    ", "\t").rstrip().encode(),
        ("# coding: cp1252\n" + DOUBLE).encode("cp1252"),
        ("from __future__ import annotations\n" + DOUBLE).encode(),
    ],
    ids=["crlf and bom", "tabs", "cp1252", "postponed annotations"],
)
def test_in_a_file(tmp_path, saved):
    path = tmp_path / "my kernels.py"
    path.write_bytes(saved)
    assert doubles(runpy.run_path(str(path))["double"])


def test_postponed_annotations_see_the_enclosing_function(tmp_path):
    path = tmp_path / "factory.py"
    path.write_text(
        "from __future__ import annotations\nimport kscript as ks\n"
        "def make(kind, size):\n    @ks.kernel\n    def double(x: kind[size]):\n"
        "        for i in range(len(x)):\n            x[i] *= 2\n    return double\n"
    )
    assert doubles(runpy.run_path(str(path))["make"](ks.int64, 3))


@pytest.mark.skipif(sys.version_info < (3, 12), reason="type parameters came with Python 3.12")
def test_type_parameters_are_sizes(tmp_path):
    path = tmp_path / "generic.py"
    text = DOUBLE.replace('(N,) = ks.sizes("N")', "").replace("def double(", "def double[N](")
    path.write_text(text)
    assert doubles(runpy.run_path(str(path))["double"])
    assert doubles(ks.parse(text))


def test_in_a_doctest():
    text = """
    >>> @ks.kernel
    ... def add(x: int, y: int):
    ...     return x + y
    >>> add(2, 3)
    5
    """
    example = doctest.DocTestParser().get_doctest(text, {"ks": ks}, "add", None, 0)
    assert tuple(doctest.DocTestRunner().run(example)) == (0, 2)


def test_in_ipython_where_errors_name_the_cell(tmp_path):
    pytest.importorskip("IPython")
    cells = f"{DOUBLE}def halve(n: int): return n[0]\ntry: ks.kernel(halve)\nexcept ks.Error as error: print(error)"
    command = [sys.executable, "-m", "IPython", f"--ipython-dir={tmp_path}", "-c", cells]
    assert "In[1]:10 " in subprocess.run(command, capture_output=True, text=True, check=True).stdout


def test_a_moved_file_finds_its_cached_code(tmp_path):
    paths = [tmp_path / folder / "kernels.py" for folder in ("here", "there")]
    for path in paths:
        path.parent.mkdir()
        path.write_text(DOUBLE)
    assert len({runpy.run_path(str(path))["double"].digest for path in paths}) == 1


def test_without_source_the_error_points_to_parse():
    with pytest.raises(ks.KernelError, match=r"ks\.parse"):
        exec(DOUBLE, {})


@pytest.mark.parametrize(
    "text", [DOUBLE, "\ufeff" + DOUBLE.replace("\n", "\r\n"), DOUBLE.replace("\n", "\n  ").join(["  ", ""])]
)
def test_as_text(text):
    assert doubles(ks.parse(text))


def test_text_is_never_run(tmp_path):
    path = tmp_path / "touched"
    call = f"open({str(path)!r}, 'w')"
    for text in (
        f"{call}\ndef f(): pass",
        f"def f(x: int = {call}): pass",
        f"@{call}\ndef f(): pass",
        f"def f(x: {call}): pass",
    ):
        refusal(text)
    assert not path.exists()
