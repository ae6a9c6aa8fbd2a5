"""Pretrained networks beside onnxruntime: the time of a call, compiling, loading and peak memory.

python examples/benchmarks/networks.py                # all four
python examples/benchmarks/networks.py ResNet-18

Needs onnxruntime and what pretrained.py needs. Memory is measured on Linux.
"""

import functools
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

import harness
import kscript as ks

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
sys.path.append(str(Path(__file__).parents[1]))

import onnxruntime
import pretrained

_rng = np.random.default_rng(0)


def _tokens(count):
    ids = _rng.integers(1000, 20000, (1, count))
    return {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": np.zeros_like(ids)}


_IMAGE = {"image": _rng.standard_normal((1, 3, 224, 224), np.float32)}
NETWORKS = {
    "ResNet-18": (functools.partial(pretrained.resnet, 18), _IMAGE),
    "ResNet-50": (functools.partial(pretrained.resnet, 50), _IMAGE),
    "MiniLM-16": (pretrained.minilm, _tokens(16)),
    "MiniLM-128": (pretrained.minilm, _tokens(128)),
}

# Each runs in a fresh process, and is timed to its first result. The peak is that of the calls after it.
_FRESH = """
import sys, time, numpy as np
from pathlib import Path
network, saved, inputs = sys.argv[1], sys.argv[2], dict(np.load(sys.argv[3]))
start = time.perf_counter()
{setup}
run()
seconds = time.perf_counter() - start
Path("/proc/self/clear_refs").write_text("5")
for _ in range(3):
    run()
print(seconds, Path("/proc/self/status").read_text())
{finish}
"""
_COMPILE = "import kscript as ks; model = ks.build(ks.from_onnx(network)); run = lambda: model(**inputs)"
_LOAD = "import kscript as ks; model = ks.load(saved); run = lambda: model(**inputs)"
_PEER = "import onnxruntime; session = onnxruntime.InferenceSession(network); run = lambda: session.run(None, inputs)"


def _in_fresh_process(setup, files, finish="", **environment):
    script = _FRESH.format(setup=setup, finish=finish)
    printed = subprocess.check_output([sys.executable, "-c", script, *files], env=os.environ | environment, text=True)
    megabytes = int(re.search(r"VmHWM:\s*(\d+)", printed)[1]) * 1024 / 1e6
    return f"{float(printed.split()[0]):.2f} s, {megabytes:.0f} MB"


def measure(name, folder, table):
    """Adds the row for a call, and returns the one for a fresh process."""
    path, inputs = NETWORKS[name][0](), NETWORKS[name][1]
    files = [path, folder / "model.ks", folder / "inputs.npz"]
    np.savez(files[2], **inputs)
    compiling = _in_fresh_process(_COMPILE, files, "model.save(saved)", KSCRIPT_CACHE_DIR=str(folder / name))
    loading = _in_fresh_process(_LOAD, files, KSCRIPT_CACHE_DIR=str(folder / name))
    row = f"| {name} | {compiling} | {loading} | {_in_fresh_process(_PEER, files)} |"

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = ks.get_num_threads()
    calls = {
        "kscript": functools.partial(ks.load(files[1]), **inputs),
        "onnxruntime": functools.partial(onnxruntime.InferenceSession(path, options).run, None, inputs),
    }
    np.testing.assert_allclose(calls["kscript"](), calls["onnxruntime"]()[0], rtol=0, atol=1e-3)
    table.add(name, harness.race(calls, seconds=1))
    return row


if __name__ == "__main__":
    if unknown := set(sys.argv[1:]) - NETWORKS.keys():
        sys.exit(f"there is no network {', '.join(unknown)}; they are: {', '.join(NETWORKS)}")
    print(harness.describe_machine(), end="\n\n")
    table = harness.Table(["onnxruntime"], "One call, batch 1", width=20)
    with tempfile.TemporaryDirectory() as folder:
        rows = [measure(name, Path(folder), table) for name in sys.argv[1:] or NETWORKS]
    print("\nFrom a fresh process to the first result, and peak memory in the calls after it:\n")
    print("| Network | compiled, empty cache | loaded | onnxruntime |", "| --- " * 4 + "|", *rows, sep="\n")
