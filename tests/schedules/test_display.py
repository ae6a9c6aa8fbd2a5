"""show, diff, explain and the drawings."""

import re
import sys

import numpy as np
import pytest
from matplotlib.figure import Figure

import kscript as ks
from kscript.driver import plots
from kscript.driver.benchmark import Timing
from kscript.driver.display import diff
from kscript.driver.limits import Limits

M, N, K = ks.sizes("M N K")
SMALL_CACHES = ks.Target(cpu="x86-64-v3", triple="x86_64-linux-gnu", cache_bytes=(1 << 10, 16 << 10, 64 << 10))
COLOUR = re.compile(r"\x1b\[[\d;]*m")


@ks.kernel
def matmul(A: ks.float32[M, K], B: ks.float32[K, N], C: ks.float32[M, N]):
    for i, j in ks.grid(M, N):
        C[i, j] = 0.0
        for k in range(K):
            C[i, j] += A[i, k] * B[k, j]


@pytest.fixture
def sch():
    tiled = ks.Schedule(matmul)
    tiled.tile("i", "j", 2, 4)
    tiled.parallel("i_o")
    return tiled


def changes(text):
    return [line[0] + line[1:].strip() for line in text.splitlines() if line[0] in "+-"]


def table(schedule, **sizes):
    """The cells of each loop's row."""
    rows = (re.split(r"\s\s+", line.strip()) for line in schedule.explain(sizes, SMALL_CACHES).splitlines()[3:])
    return {name: cells for name, *cells in rows if cells}


def visited(schedule, block, **sizes):
    return schedule.plot_order(block, sizes, Figure().subplots()).lines[0].get_xydata()[:, ::-1].tolist()


def test_colour_is_only_for_terminals(sch, capsys, monkeypatch):
    monkeypatch.delenv("NO_COLOR", raising=False)
    sch.show()
    plain = capsys.readouterr().out
    assert plain.strip() == sch.script().strip() == str(sch).strip()
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    sch.show()
    coloured = capsys.readouterr().out
    assert coloured != plain == COLOUR.sub("", coloured)
    assert COLOUR.search(repr(sch.diff())) and not COLOUR.search(str(sch.diff()))
    monkeypatch.setenv("NO_COLOR", "1")
    assert not COLOUR.search(repr(sch))


def test_diff_goes_back_any_number_of_steps_or_to_another_schedule(sch):
    assert "+for i_o in ks.parallel((M + 1) // 2):" in changes(sch.diff())
    assert len(changes(sch.diff())) == 3
    assert "-for i, j, k in ks.grid(M, N, K):" in changes(sch.diff(2))
    assert sch.diff(2) == sch.diff(99) == sch.diff(matmul) == sch.diff(ks.Schedule(matmul))
    assert sch.diff(0) == sch.diff(sch.copy()) == ks.Schedule(matmul).diff() == ""
    with pytest.raises(ValueError, match="cannot be -1"):
        sch.diff(-1)


def test_a_change_of_indent_alone_is_shown():
    assert diff("for i:\n  a\nb\n", "for i:\n  a\n  b\n") == " for i:\n   a\n-b\n+  b\n"


def test_names_stay_text_in_html():
    sch = ks.Schedule(
        ks.parse("def f(x: ks.int8[4]):\n for i in range(4):\n  with ks.block('<img src=x>&'):\n   x[i] = 1")
    )
    sch.stream("<img src=x>&")
    for page in (sch._repr_html_(), sch.kernel._repr_html_(), sch.explain()._repr_html_()):
        assert "<img" not in page
        assert "&lt;img src=x&gt;&amp;" in page


def test_explain_counts_what_each_loop_touches(sch):
    assert table(sch, M=64, N=64, K=64) == {
        "i_o": ["(M + 1) // 2 = 32", "parallel", "48 KiB", "L3"],
        "j_o": ["(N + 3) // 4 = 16", "serial", "17 KiB", "L3", "parallel, vectorized"],
        "i_i": ["2", "serial", "1.5 KiB", "L2", "parallel, vectorized"],
        "j_i": ["4", "serial", "1.3 KiB", "L2", "parallel, vectorized"],
        "k": ["K = 64", "serial", "516 B", "L1", "vectorized"],
    }
    assert table(sch)["i_o"][2:] == ["12 MiB", "memory"]
    assert len(sch.trace) == 2


def test_explain_counts_a_reused_temporary_once_and_a_strided_walk_by_its_cells():
    sch = ks.Schedule(matmul)
    outer, inner = sch.split("j", 8)
    sch.reorder(inner, outer)
    assert table(sch, M=1, N=64, K=1)[outer][2] == f"{4 * (1 + 8 + 8)} B"
    sch.reverse_compute_at(sch.cache_write("C", "C", "local"), "i")
    assert table(sch, M=8, N=8, K=1)["i"][2] == f"{4 * (8 + 8 + 64 + 8)} B"


def test_explain_takes_a_whole_axis_for_an_index_from_data():
    @ks.kernel
    def scatter(index: ks.int64[N], out: ks.int8[M]):
        for i in range(N):
            out[index[i]] = 1

    assert table(ks.Schedule(scatter), N=100, M=10) == {"i": ["N = 100", "serial", "810 B", "L1"]}
    with pytest.raises(ValueError, match="has no size K; its sizes are: N, M"):
        ks.Schedule(scatter).explain({"K": 1})


def test_explain_takes_a_whole_axis_for_a_bound_from_data():
    @ks.kernel
    def clear(ends: ks.int64[N], out: ks.int8[M]):
        for i in range(N):
            for j in range(ends[i]):
                out[j] = 0

    assert table(ks.Schedule(clear), N=1, M=100)["i"][2] == "108 B"


def test_the_order_drawn_is_that_of_the_loops(sch):
    tiles = [(i, j) for i in (0, 2) for j in (0, 4)]
    expected = [
        [i, j] for top, left in tiles for i in range(top, min(top + 2, 3)) for j in range(left, min(left + 4, 5))
    ]
    assert visited(sch, "C", M=3, N=5) == expected
    sch.split(sch.fuse("i_i", "j_i"), 3)
    assert visited(sch, "C", M=3, N=5) == expected


@pytest.mark.parametrize(("size", "message"), [(0, "never runs"), (10**9, "smaller sizes")])
def test_an_order_that_cannot_be_drawn(sch, size, message):
    with pytest.raises(ValueError, match=message):
        visited(sch, "C", M=size)


def test_the_roofline_places_timings_under_the_limits(monkeypatch):
    monkeypatch.setattr(plots, "machine_limits", lambda dtype: Limits(100, 50, 10))
    ax = ks.plot_roofline({"$x$": Timing((1.0, 1.0), 8e9, 2 * 10**9)}, ax=Figure().subplots())
    assert ax.collections[0].get_offsets().tolist() == [[4, 8]]
    for line, gbps in zip(ax.lines, (50, 10), strict=True):
        np.testing.assert_allclose(line.get_ydata(), np.minimum(line.get_xdata() * gbps, 100))
    with pytest.raises(ValueError, match="'numpy' has no count"):
        ks.plot_roofline({"numpy": Timing((1.0, 1.0), None, 8)})


def test_explain_says_why_a_marked_loop_is_not_vector_code(sch):
    sch.vectorize("j_i")
    assert "not be vector code" not in sch.explain()
    sch.vectorize("i_i")
    assert "Loop i_i will not be vector code: the loop j_i inside it is vectorized instead." in sch.explain()
