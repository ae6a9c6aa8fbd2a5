"""The parts of a search, on made-up timings."""

import itertools
import math

import numpy as np
import pytest

from kscript.driver.records import Record
from kscript.runtime.interface import Binary
from kscript.tune.bench import difference
from kscript.tune.contest import Contest
from kscript.tune.job import Example
from kscript.tune.messages import Outcome
from kscript.tune.search import Search

CODE = Binary(b"", {})


def explore(search, offered_at, time_at, trials):
    """Two at a time, as with two workers."""
    times = {}
    while len(times) < trials and (points := [p for p in (search.propose(), search.propose()) if p is not None]):
        for point in points:
            key = tuple(sorted(point.items()))
            assert key not in times
            times[key] = time_at(point)
            search.tell(point, times[key], point, offered_at(point))
    return times


def test_every_point_is_proposed_once_even_past_failures():
    offered = {"a": (0, 1, 2), "b": (0, 1), "c": (0, 1, 2, 3)}
    times = explore(Search(offered, is_timed=False), lambda _: offered, lambda p: p.get("a") and 1.0, math.inf)
    assert len(times) == 24


def test_knobs_that_appear_with_other_knobs_are_searched():
    def offered_at(point):
        return {"pack": (0, 1)} | ({"panels": (1, 2)} if point.get("pack") else {})

    times = explore(Search(offered_at({})), offered_at, lambda _: 1.0, math.inf)
    assert (("pack", 1), ("panels", 2)) in times


@pytest.mark.parametrize("seed", range(5))
def test_a_distant_optimum_is_found_in_a_hundredth_of_the_space(seed):
    offered, optimum = dict.fromkeys("abcd", (3, 0, 1, 2, 4, 5, 6, 7)), {"a": 6, "b": 0, "c": 3, "d": 5}

    def time_at(point):
        return math.exp(0.1 * (sum(abs(point.get(knob, 3) - best) for knob, best in optimum.items()) - 8))

    times = explore(Search(offered, seed=seed), lambda _: offered, time_at, 40)
    assert min(times.values()) == time_at(optimum)


def contest_of(ratios, stored=None):
    """A finished search whose trials had these times, relative to the default's."""
    offered = {"knob": tuple(range(len(ratios) + 1))}
    contest = Contest(Outcome(offered=offered, trace="0", binary=CODE, samples=[[1e-3]]), None, stored)
    while order := contest.propose(1.0):
        value = order.point["knob"]
        samples = [[1e-3], [1e-3 * ratios[value - 1]]]
        contest.tell(order, Outcome(point=order.point, offered=offered, trace=str(value), binary=CODE, samples=samples))
    return contest


def race(contest, times):
    assert len(contest.final_race(10, 1, 1).finalists) == len(times) - 1
    contest.tell_race(Outcome(samples=times))
    return contest.verdict()


def test_a_lucky_trial_does_not_win():
    verdict = race(contest_of([0.5, 0.9]), [[1.0] * 8, [1.1] * 8, [0.8] * 8])
    assert (verdict.winner.trace, verdict.seconds, verdict.beats_default) == ("2", 0.8, True)


def test_noise_almost_never_beats_the_default_and_never_with_something_slower(rng):
    def wins(slowdown):
        noise = (rng.lognormal(0, 0.1, (6, 60)) * np.c_[[1, *[slowdown] * 5]] for _ in range(100))
        return sum(race(contest_of([0.9] * 5), times.tolist()).beats_default for times in noise)

    assert wins(1.0) <= 2 and wins(1.05) == 0 and wins(0.8) == 100


def test_without_the_last_race_only_a_wide_lead_counts():
    assert contest_of([0.9]).verdict().winner.trace == "0"
    verdict = contest_of([0.4]).verdict()
    assert verdict.winner.trace == "1" and not verdict.is_confirmed


def test_a_stored_record_always_runs_in_the_last_race():
    contest = contest_of([0.8, 1.5], Record("f", "m", "k", "a", {}, "2", {"knob": 2}, 1.0, 3.0))
    assert not contest.beaten
    assert race(contest, [[1.0] * 8, [0.8] * 8, [1.5] * 8]).winner.trace == "1"
    assert contest.beaten == "2"


@pytest.mark.parametrize(
    ("found", "expected", "tolerance", "agrees"),
    [
        ([np.nan, np.inf, 1.0], [np.nan, np.inf, 1.0], 0, True),
        ([1.0, 1.0], [1.0, np.nextafter(1, 2)], 0, False),
        ([100.0, 1e-7, np.inf], [100.0, -1e-7, np.inf], 1e-8, True),
        ([100.0, 1.0, np.inf], [100.0, 1.1, np.inf], 1e-8, False),
        ([np.nan], [1.0], 1e-3, False),
        ([2**60], [2**60 + 1], 1e-3, False),
        (3.0, 3.5, 1e-3, False),
        ([1, 1], [1], 0, False),
    ],
)
def test_outputs_may_differ_only_by_rounding(found, expected, tolerance, agrees):
    assert (not difference(np.asarray(found), np.asarray(expected), tolerance)) == agrees


def test_a_workers_copy_lies_in_memory_as_the_original_does():
    base = np.arange(24.0).reshape(4, 6)
    views = [base[rows, columns] for rows, columns in itertools.product([np.s_[1:], np.s_[::-2]], repeat=2)]
    for view in [*views, base.T, np.broadcast_to(base[0], (5, 6)), base[1, 2, ...]]:
        copy = Example.of(view).placed()
        np.testing.assert_array_equal(copy, view)
        assert copy.strides == view.strides and (copy.ctypes.data - view.ctypes.data) % 4096 == 0
        assert not np.shares_memory(copy, base)
