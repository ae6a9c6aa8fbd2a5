"""A share of the onnx package's own tests. node_cases.py and light_models.py run all of them."""

import importlib
from contextlib import suppress

import numpy as np
import pytest
from onnx import helper
from onnx.backend.test.case import node as node_tests

from kscript.onnx import backend
from kscript.onnx.operators import UnsupportedError
from models import light_models, node_cases

# Importing a module makes its cases. Of each, this many are run.
SHARES = {
    **dict.fromkeys(("conv", "convtranspose", "averagepool", "maxpool", "resize", "pad", "attention"), 3),
    **dict.fromkeys(("gemm", "einsum", "layernormalization", "softmax", "slice", "reduce_log_sum_exp", "cumsum"), 2),
    **dict.fromkeys(
        ("batch_normalization", "scan", "lrn", "gathernd", "scatternd", "trilu", "reshape", "argmax", "mod", "gelu"), 1
    ),
}


@pytest.mark.parametrize("operator", SHARES)
@pytest.mark.filterwarnings("ignore")
def test_node_cases_pass(operator):
    known = len(node_tests._NodeTestCases)
    importlib.import_module(f"{node_tests.__name__}.{operator}")
    cases, passed = node_tests._NodeTestCases[known:], 0
    for at in np.random.default_rng(0).permutation(len(cases)):
        with suppress(UnsupportedError):
            node_cases.check(cases[at])
            passed += 1
        if passed == SHARES[operator]:
            break
    assert passed == SHARES[operator]


def test_a_light_model_matches_onnxruntime():
    light_models.check("squeezenet")


def test_the_backend_runs_a_lone_node_and_knows_what_it_lacks():
    x = np.array([-1, 2], np.float32)
    assert backend.run_node(helper.make_node("Relu", ["x"], ["y"]), [x]).y.tolist() == [0, 2]
    assert backend.supports_device("CPU")
    with pytest.raises(UnsupportedError, match="Unique"):
        backend.run_node(helper.make_node("Unique", ["x"], ["y"]), [x])
