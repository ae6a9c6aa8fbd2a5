"""`check` on kernels with lists, dicts and results whose length depends on data."""

from collections import Counter

import numpy as np
import pytest

import kscript as ks
from language.support import parse

FILTER = """
def f(a: ks.float32[N]):
    return [x / 3 for x in a if x > 0]
"""
COUNT = """
def f(keys: ks.int32[N]):
    counts = {}
    for key in keys:
        counts[key] = counts.get(key, 0) + 1
    return len(counts), counts
"""
MERGE = """
def f(totals: ks.Dict[ks.int8, ks.float32], more: ks.Dict[ks.int8, ks.float32], seen: ks.List[ks.int8]):
    for key, value in more.items():
        if key in totals:
            seen.append(key)
        totals[key] = totals.get(key, 0) + value
"""
GATHER = """
def f(a: ks.int16[N], places: ks.List[ks.int64], out: ks.int16[N]):
    for place in places:
        out[place] += a[place]
    return out, a[a > 0], np.bincount(a & 7)
"""


def merged(totals, more):
    return {key: totals.get(key, 0) + more.get(key, 0) for key in totals | more}, [key for key in more if key in totals]


def gathered(a, places, out):
    np.add.at(out, places, a[places])
    return out, a[a > 0], np.bincount(a & 7)


CASES = {
    "filter": (FILTER, lambda a: a[a > 0] / 3, ("x > 0", "x >= 0")),
    "count": (COUNT, lambda keys: (len(set(keys)), Counter(np.sort(keys))), (") + 1", ") * 0 + 1")),
    "merge": (MERGE, merged, ("+ value", "- value")),
    "gather": (GATHER, gathered, ("a[a > 0]", "a[a > 0][::-1]")),
}


@pytest.mark.parametrize(("text", "reference", "bug"), CASES.values(), ids=CASES)
def test_a_right_kernel_passes_and_a_wrong_one_fails(text, reference, bug):
    for standard in (reference, None):
        ks.testing.check(parse(text), standard, max_examples=15, seed=0)
    wrong = parse(text.replace(*bug))
    with pytest.raises(AssertionError, match="differs from the reference") as caught:
        ks.testing.check(wrong, reference, max_examples=30, seed=0)
    snippet = "\n".join(line[4:] for line in str(caught.value).splitlines() if line.startswith("    "))
    exec(snippet, {"f": parse(text)})
    with pytest.raises(AssertionError):
        exec(snippet, {"f": wrong})
