"""The examples run. Each of them checks its own results."""

import runpy
from pathlib import Path

import nbclient
import nbformat
import pytest

import kscript as ks

EXAMPLES = Path(__file__).parents[2] / "examples"
LESSONS = sorted(EXAMPLES.glob("lessons/*.py"))


@pytest.mark.parametrize("script", [EXAMPLES / "quickstart.py", *LESSONS], ids=lambda script: script.stem)
def test_script_runs_and_its_schedules_hold_at_other_sizes(script, capsys):
    names = runpy.run_path(str(script), run_name="__main__")
    assert "GFLOP/s" in capsys.readouterr().out
    for schedule in (value for name, value in names.items() if name.endswith("schedule")):
        ks.testing.check(schedule(), max_examples=10)


def test_the_tutorial_shows_code_diffs_history_and_plots(tmp_path):
    notebook = nbformat.read(EXAMPLES / "tutorial.ipynb", as_version=4)
    nbclient.NotebookClient(notebook, resources={"metadata": {"path": tmp_path}}).execute()
    shown = [output.get("data", {}) for cell in notebook.cells for output in cell.get("outputs", ())]
    kernel, explanation, diff, schedule = (data["text/html"] for data in shown if "text/html" in data)
    assert "<span style=" in kernel
    assert "could be" in explanation
    assert "+    for j_o, i_o" in diff
    assert schedule.count("<details>") == 10
    assert sum("image/png" in data for data in shown) == 2
