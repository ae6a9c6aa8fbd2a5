"""What every benchmark here shares: timing contenders side by side, checking results and printing ratios."""

import functools
import importlib.util
import math
import os
import statistics
import time
import timeit

import numpy as np

import kscript as ks

ROUNDS = 3
SAMPLE_SECONDS = 2e-4  # short enough for some samples to escape interruptions, long enough for the clock
LONGEST_SPIN_SECONDS = 1.0
TOLERANCES = {"float64": 1e-10, "float32": 2e-4, "float16": 4e-3, "bfloat16": 2e-2}


def installed(module):
    return importlib.util.find_spec(module.partition(".")[0]) is not None


def describe_machine():
    target = ks.Target("cpu")
    text = f"{target.cpu}, {target.vector_bytes}-byte vectors, {ks.get_num_threads()} threads"
    if "OPENBLAS_CORETYPE" in os.environ:
        text += " (OPENBLAS_CORETYPE is set, which may slow numpy)"
    return text


def settle():
    """Wait until the worker threads of the last contender have stopped spinning."""
    deadline = time.perf_counter() + LONGEST_SPIN_SECONDS
    while time.perf_counter() < deadline:
        used = time.process_time()
        time.sleep(0.01)
        if time.process_time() - used < 0.001:
            return


def _timer(call):
    """A `partial` is unpacked, so that its own cost is not counted."""
    plain = isinstance(call, functools.partial) and not call.keywords
    function, args = (call.func, call.args) if plain else (call, ())
    names = {f"arg{position}": arg for position, arg in enumerate(args)}
    return timeit.Timer(f"function({', '.join(names)})", globals={"function": function, **names})


def best_time(call, seconds):
    """The shortest time of one call, over about `seconds` of calls."""
    timer, deadline = _timer(call), time.perf_counter() + seconds
    best = timer.timeit(1)
    while time.perf_counter() < deadline:
        count = math.ceil(SAMPLE_SECONDS / best)
        best = min(best, timer.timeit(count) / count)
    return best


def race(contenders, seconds=0.3):
    """The best time of each callable in a dict. They take turns, for `seconds` each in all, after one untimed call."""
    for call in contenders.values():
        call()
    times = dict.fromkeys(contenders, math.inf)
    for _ in range(ROUNDS):
        for name, call in contenders.items():
            settle()
            times[name] = min(times[name], best_time(call, seconds / ROUNDS))
    return times


def check(name, found, expected, tolerance=None):
    """Integers must be equal. Floats may differ by a share of the largest expected value."""
    found, expected = np.asarray(found), np.asarray(expected)
    tolerance = TOLERANCES.get(found.dtype.name) if tolerance is None else tolerance
    message = f"{name} gave a wrong result"
    if found.shape != expected.shape:
        raise AssertionError(f"{message}: its shape is {found.shape}, not {expected.shape}")
    if tolerance is None:
        np.testing.assert_array_equal(found, expected, err_msg=message)
        return
    limit = tolerance * float(np.abs(expected).max(initial=0))
    if not np.abs(found - expected).max(initial=0) <= limit:
        np.testing.assert_allclose(found, expected, rtol=0, atol=limit, err_msg=message)


def format_time(seconds):
    unit, scale = next((unit for unit in (("s", 1), ("ms", 1e-3), ("µs", 1e-6)) if seconds >= unit[1]), ("ns", 1e-9))
    return f"{seconds / scale:.{3 if seconds < 999.5 * scale else 4}g} {unit}"


class Table:
    """Prints a Markdown row as each race ends. A ratio is the peer's time over kscript's, so more is better."""

    def __init__(self, peers, title="Workload", width=44):
        self.peers, self.width = list(peers), width
        self.ratios = {peer: {} for peer in (*self.peers, "best")}
        self._print(title, ["kscript", *self.peers, "best peer"])
        self._print("-" * width, ["-" * 16] * (len(self.peers) + 2))

    def _print(self, label, cells):
        print(f"| {label:<{self.width}} | {' | '.join(f'{cell:>16}' for cell in cells)} |", flush=True)

    def add(self, label, times):
        """`times` has the seconds of "kscript" and of any of the peers."""
        ratios = {peer: times[peer] / times["kscript"] for peer in self.peers if peer in times}
        cells = [f"{format_time(times[peer])} {ratios[peer]:5.2f}x" if peer in ratios else "" for peer in self.peers]
        if ratios:
            ratios["best"] = min(ratios.values())
        for peer, ratio in ratios.items():
            self.ratios[peer][label] = ratio
        self._print(label, [format_time(times["kscript"]), *cells, f"{ratios['best']:.2f}x" if ratios else ""])

    def summarize(self):
        for label, combine in (("Geometric mean", statistics.geometric_mean), ("Lowest", min)):
            self._print(label, ["", *(f"{combine(row.values()):.2f}x" if row else "" for row in self.ratios.values())])
