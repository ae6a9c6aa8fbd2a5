"""Kernel text with random damage gives a kernel or a `ks.Error`, and never another exception."""

import random
import re

import pytest

import kscript as ks
from kscript.ir.verify import verify
from language.support import parse

PARAMETERS = "def f(A: ks.float32[M, N], a: ks.float64[N], n: ks.int32[N], k: int = 2):"
BODIES = [
    """
    for i, j in ks.grid(M, N):
        with ks.block("a"):
            vi, vj = ks.axis.remap("RS", [i, j])
            ks.reads(A[vi, 0:N])
            with ks.init():
                a[vj] = 0.0
            a[vj] += ks.exp(A[vi, vj]) ** 2 if k > 0 else -1
    """,
    """
    best, total = -np.inf, 0
    for i, (x, y) in enumerate(zip(a, n)):
        while y > 0 and not x < best:
            y, best = y >> 1, max(best, x)
            if y % 3 == k:
                break
        total += y
    assert total >= 0, "negative"
    return best, divmod(total, 7)[0]
    """,
    """
    t = np.zeros((M, N + 2), np.float32)
    t[:, 1:-1] = A - A.mean(axis=0, keepdims=True)
    a[n[:k]] = np.roll(a[::-1], k, axis=0)[:k]
    return (t.T @ t).reshape(-1), np.pad(np.tril(A), (1, 2), "edge"), np.stack((a, n), -1).cumsum(1), a[a > 0]
    """,
    """
    counts, kept = {}, [x * 2 for x in n if x != k]
    for key in kept:
        counts[key] = counts.get(key, 0) + (1, 2, 3)[key % 3]
    del kept[0]
    return counts, kept.pop(), len(kept)
    """,
]
TOKEN = re.compile(r'"[^"]*"|[\w.]+|[-+*/<>=!]+|\s+|.')
WORDS = [
    *("None", "()", "[]", "{}", "...", "True", "-1", "0", "2**63", "1e400", "''", "(1, 2)", "((), 1)", "A[0]"),
    *("np", "f", "range", "len", "int", "np.float16", "ks.bool_", "ks.List", "np.diff", "np.hstack", "np.interp"),
]


def damaged(text, chance):
    """Words mostly take the place of words, so that much of the damage is still Python."""
    tokens = TOKEN.findall(text)
    words = [n for n, token in enumerate(tokens) if token[0].isalnum() or token[0] == '"']
    for _ in range(chance.choice([1, 1, 2])):
        if chance.random() < 0.85:
            tokens[chance.choice(words)] = chance.choice(chance.choice([WORDS, [tokens[n] for n in words]]))
        else:
            tokens[chance.randrange(len(tokens))] = chance.choice(["", *tokens])
    return "".join(tokens)


@pytest.mark.parametrize("body", BODIES, ids=["blocks", "scalars", "arrays", "containers"])
def test_damage_is_accepted_or_refused(body):
    parse(PARAMETERS + body)
    chance, refused = random.Random(0), 0
    for _ in range(100):
        try:
            verify(parse(PARAMETERS + damaged(body, chance)).function)
        except ks.Error:
            refused += 1
    assert 0 < refused < 100
