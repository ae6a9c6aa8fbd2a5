"""Whatever text the simulator gets, it runs it or raises a `DeviceError`."""

import itertools
import random
import re
from contextlib import suppress

import numpy as np
import pytest

import kscript as ks
from cuda.kernels import gather, half_matmul, row_sums
from kscript.driver.compiled import Variant
from kscript_cuda.simulator import run

BRANCHES = 2000  # Damage can make a loop endless, as it would be on a GPU.
WORDS = [*"{}[](),;:+-|!@_.<>", "", "0", "-1", "99999999999999999999", "0f7FC00000", "%tid.x", "\0", "é", "/*", "//"]
CALLS = {
    "sums": (row_sums, [np.ones((2, 600), np.float32), np.ones(2, np.float32)]),
    "gather": (gather, [np.ones(3), np.zeros(5, np.int64), np.ones(5)]),
    "product": (half_matmul("float16"), [*np.ones((2, 8, 8), np.float16), np.ones((8, 8), np.float32)]),
}


class Endless(BaseException):
    pass


def damaged(ptx, choices):
    """Up to three tokens change, each on a line of a kind that is picked first, so that rare kinds get their turn."""
    lines, words = ptx.splitlines(), sorted(set(re.findall(r"[\w%$]+", ptx)))
    kinds = {}
    for number, line in enumerate(lines):
        kinds.setdefault(re.sub(r"\d+", "", line), []).append(number)
    for _ in range(choices.randint(1, 3)):
        number = choices.choice(choices.choice(list(kinds.values())))
        tokens = re.findall(r"[\w%$]+|\s+|.", lines[number]) or [""]
        at = choices.choice([n for n, token in enumerate(tokens) if not token.isspace()] or [0])
        tokens[at : at + choices.choice([0, 1, 1, 1, 4])] = [choices.choice(choices.choice([WORDS, words]))]
        lines[number] = "".join(tokens)
    return "\n".join(lines)[: choices.randrange(len(ptx)) if choices.random() < 0.02 else None]


def outcomes(name, arch, seeds, monkeypatch):
    kernel, arguments = CALLS[name]
    built, select = ks.build(kernel, ks.Target("cuda-sim", arch=arch)), run._Scheduler._select
    built(*arguments)
    variant = built.variant_for(built.dense, arguments)
    for seed in seeds:

        def counted(*args, budget=itertools.count()):  # noqa: B008  (one for each seed)
            if next(budget) > BRANCHES:
                raise Endless
            return select(*args)

        monkeypatch.setattr(run._Scheduler, "_select", counted)
        code = damaged(variant.binary.code.decode(), random.Random(seed)).encode()
        built.adopt({built.dense: [Variant(variant.size_class, variant.binary._replace(code=code))]})
        try:
            with suppress(Endless):
                built(*arguments)
            yield "ran"
        except ks.DeviceError:
            yield "refused"
        except IndexError as error:  # from the kernel's own check
            assert "The call was" in str(error), seed


@pytest.mark.parametrize(("name", "arch"), [("sums", "sm_80"), ("gather", "sm_80"), ("product", "sm_90a")])
def test_damaged_ptx_runs_or_is_refused(name, arch, monkeypatch):
    assert set(outcomes(name, arch, range(30), monkeypatch)) == {"ran", "refused"}
