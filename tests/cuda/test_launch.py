"""The target "cuda" on a machine that has no GPU. A driver stays loaded for good, so each case gets a process."""

import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest

import kscript as ks
from cuda.kernels import add
from cuda.ptx_tools import HAS_DRIVER, tool

FOLDER = Path(__file__).parent

pytestmark = pytest.mark.skipif(HAS_DRIVER, reason="a real driver is installed")


def python(*arguments):
    if find_spec("pycuda") is None:
        pytest.skip("pycuda is not installed")
    tool("cc"), tool("ptxas")
    return subprocess.run([sys.executable, *arguments], cwd=FOLDER.parent, capture_output=True, text=True, timeout=300)


def test_pycuda_on_a_stand_in_driver():
    done = python("-m", "pytest", "-q", "-p", "no:cacheprovider", FOLDER / "launch_scenarios.py")
    assert (done.returncode, done.stderr) == (0, ""), done.stdout


def test_without_a_driver_code_is_built_but_cannot_run():
    built = ks.build(add, "cuda")
    assert ".entry" in built.source("ptx")
    for attempt in (lambda: built(*np.zeros((3, 4), np.float32)), lambda: ks.array(np.zeros(1), "cuda")):
        with pytest.raises(ks.DeviceError, match=r"(?s)no CUDA driver.*cuda-sim"):
            attempt()


@pytest.mark.parametrize(
    ("setup", "message"),
    [
        ("driver = install(has_device=False)", "no CUDA device to use"),
        ("driver = install(); sys.modules['pycuda'] = None", "pip install pycuda"),
    ],
)
def test_what_is_missing_is_named(setup, message):
    script = f"import sys, kscript; from cuda.stand_in_driver import install; {setup}; kscript.array([1.0], 'cuda')"
    errors = python("-c", script).stderr
    assert "DeviceError" in errors and message in errors
