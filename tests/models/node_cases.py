"""Runs the onnx package's node tests through `kscript.onnx.backend`.

python tests/models/node_cases.py            # all of them: the count, and each that is refused or wrong
python tests/models/node_cases.py 'conv*'    # those whose names match
"""

import sys
import warnings
from collections import Counter
from fnmatch import fnmatch

import numpy as np
from onnx import TensorProto, numpy_helper
from onnx.backend.test.loader import load_model_tests
from onnx.backend.test.runner import Runner

from kscript.onnx import backend
from kscript.onnx.operators import UnsupportedError


def all_cases():
    with warnings.catch_warnings(action="ignore"):
        return sorted(load_model_tests(kind="node"), key=lambda case: case.name)


def _arrays(values):
    return [numpy_helper.to_array(x) if isinstance(x, TensorProto) else np.asarray(x) for x in values]


def check(case, target="cpu"):
    """Raises `UnsupportedError` for a refusal."""
    prepared = backend.prepare(case.model, target=target)
    for inputs, expected in case.data_sets:
        Runner.assert_similar_outputs(_arrays(expected), prepared.run(_arrays(inputs)), case.rtol, case.atol)


def main(patterns):
    counts = Counter(passed=0, refused=0, wrong=0)
    for case in all_cases():
        if any(fnmatch(case.name.removeprefix("test_"), pattern) for pattern in patterns):
            try:
                check(case)
            except Exception as error:
                outcome = "refused" if isinstance(error, UnsupportedError) else "wrong"
                print(f"{outcome} {case.name}: {' '.join(str(error).split())[:200]}", flush=True)
            else:
                outcome = "passed"
            counts[outcome] += 1
    print(", ".join(f"{count} {outcome}" for outcome, count in counts.items()))
    return bool(counts["wrong"])


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:] or ["*"]))
