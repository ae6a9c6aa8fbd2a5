"""A saved kernel or a trace with any part changed, and a right checksum, works or raises a `ks.Error`."""

import copy
import json
import random

import numpy as np
import pytest

import kscript as ks
from calls.kernels import matmul, scale
from kscript.runtime import container

VALUES = [None, True, 0, -1, 3, 1 << 70, 0.5, float("nan"), "", "i", "cuda", "\0", "\ud800", [], [[]], {}, {"a": 1}]


def places(node):
    for key in node if isinstance(node, dict) else range(len(node)) if isinstance(node, list) else ():
        yield node, key
        yield from places(node[key])


def damaged(data, choices):
    data = copy.deepcopy(data)
    for _ in range(choices.randint(1, 2)):
        found = list(places(data))
        node, key = choices.choice(choices.choice([found, [each for each in found if each[0] is data]]) or [([0], 0)])
        if choices.random() < 0.2:
            del node[key]
        elif isinstance(text := node[key], str) and text and choices.random() < 0.5:
            at = choices.randrange(len(text))
            node[key] = text[:at] + choices.choice(["", *text]) + text[at + 1 :]
        else:
            other, other_key = choices.choice(found or [([0], 0)])
            node[key] = copy.deepcopy(choices.choice([other[other_key], *VALUES]))
    return data


def tiled():
    sch = ks.Schedule(matmul)
    i, j, _ = sch.get_loops("C")
    sch.parallel(sch.tile(i, j, 4, 8)[0])
    sch.cache_read("C", "B", "local")
    return sch


def file_outcomes(built, seeds, path):
    header, blobs = container.unpack(built.to_bytes(), "")
    for seed in seeds:
        path.write_bytes(container.pack(damaged(header, random.Random(seed)), blobs))
        try:
            yield "loaded" if ks.load(path).kernel.script() else "empty"
        except ks.FormatError:
            yield "refused"


def trace_outcomes(seeds):
    data, (a, b) = json.loads(tiled().trace.to_json()), np.arange(18, dtype=np.float32).reshape(2, 3, 3)
    for seed in seeds:
        try:
            sch = ks.Trace.from_json(json.dumps(damaged(data, random.Random(seed)))).apply(ks.Schedule(matmul))
        except ks.Error:
            yield "refused"
        else:
            sch.kernel.py_func(a, b, c := np.empty_like(a))
            yield "right" if np.array_equal(c, a @ b) else "wrong"


@pytest.mark.parametrize(("make", "target"), [(lambda: scale, "cuda-sim"), (tiled, "cpu")])
def test_a_damaged_kernel_loads_or_is_refused(make, target, tmp_path):
    assert set(file_outcomes(ks.build(make(), target), range(60), tmp_path / "k.ks")) == {"loaded", "refused"}


def test_a_damaged_trace_keeps_the_result_or_is_refused():
    assert set(trace_outcomes(range(100))) == {"right", "refused"}
