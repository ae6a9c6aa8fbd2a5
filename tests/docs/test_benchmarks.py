"""The benchmark runner works, with numpy as its only peer. No time is asserted."""

import json
import math

import numpy as np
import pytest

import chart
import harness
import peers
import run
from suite import CASES, OTHERS, STANDARD
from suite.draw import STYLES, draw


def test_a_run_prints_ratios_and_saves_times_that_can_be_drawn(tmp_path, monkeypatch, capsys):
    saved = tmp_path / "times.json"
    arguments = ["gemv:M=3,K=50", "max_p*:C=2", "--peers", "numpy", "--seconds", "0.003", "--json", str(saved)]
    monkeypatch.setattr("sys.argv", ["run.py", *arguments])
    run.main()
    times = json.loads(saved.read_text())
    assert list(times) == ["gemv:M=3,K=50", "max_pool:C=2,H=56,W=56"]
    ratios = [row["numpy"] / row["kscript"] for row in times.values()]
    assert f"{math.sqrt(math.prod(ratios)):.2f}x" in capsys.readouterr().out.splitlines()[-2]
    assert chart.draw(times).axes[0].collections[0].get_offsets()[:, 0].tolist() == ratios


@pytest.mark.parametrize("case", CASES.values(), ids=list(CASES))
def test_numpy_computes_what_the_loops_do(case):
    arguments = case.at(**{name: 2 + position for position, name in enumerate(case.sizes)}).arguments()
    expected = peers.numpy_forms(case, arguments)[0].result()
    case.kernel.py_func(*arguments)
    harness.check(case.name, arguments[-1], expected)


def test_draws_repeat_differ_and_stay_within_their_limits():
    assert len(STANDARD) == 19
    for case in OTHERS[::5]:
        workloads = [draw(case, seed) for seed in range(4)]
        assert draw(case, 0).sizes == workloads[0].sizes
        assert len({workload.label for workload in workloads}) > 1
        assert all(each.bytes <= STYLES["past the cache"][1] and each.work <= case.most_work for each in workloads)


@pytest.mark.parametrize("found", [[1.0, 2.1], [1.0, np.nan], [[1.0, 2.0]], [1, 3]])
def test_a_wrong_result_is_caught(found):
    with pytest.raises(AssertionError, match="mine gave a wrong result"):
        harness.check("mine", found, [1, 2])
