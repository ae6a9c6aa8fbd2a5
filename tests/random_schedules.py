"""Random schedules of one kernel, put through everything that must hold for each."""

import math
from itertools import islice

import kscript as ks
from kscript.analysis.sites import sites
from kscript.ir.verify import verify
from kscript.testing.checking import Checker, Untestable
from kscript.testing.schedules import checked_schedules
from kscript.testing.subject import Runner, Subject

TEXT_EVERY = 4  # schedules, since parsing one costs as much as compiling it
MOST_RUNS_IN_PYTHON = 20_000  # of a block, since a schedule may recompute a whole buffer for each cell of another
SMALL_SIZES = [0, 2, 3, 5]


def most_runs(function):
    def runs(site):
        extents = (stop - start for level in site.path if level.index is None for start, stop in level.ranges.values())
        return math.prod(extent.constant or max(SMALL_SIZES) for extent in extents)

    return max(map(runs, sites(function)), default=0)


def check_text(sch, small):
    """The printed schedule parses back to itself, and Python running it gets the kernel's results."""
    parsed = ks.parse(sch.script())
    assert parsed == sch.kernel, f"roundtrip\n{sch.script()}{parsed.script()}"
    if most_runs(sch.function) > MOST_RUNS_IN_PYTHON:
        return
    try:
        small.check(Subject([Runner(parsed.py_func, "sch.kernel.py_func")]))
    except Untestable:
        return


def survey(kernel, seed, count):
    """Each schedule is well formed and keeps the result when it is compiled. Gives their traces."""
    small = Checker(kernel, None, 4, SMALL_SIZES, None, seed)
    small.draw(4, {size: [] for size in small.domain.sizes})
    traces = []
    for sch in islice(checked_schedules(Checker(kernel, None, count, None, None, seed), kernel, "cpu", 12), count):
        try:
            verify(sch.function)
            if len(traces) % TEXT_EVERY == 0:
                check_text(sch, small)
        except Exception as error:
            error.add_note(f"With this schedule:\n{sch.trace}")
            raise
        traces.append(sch.trace)
    return traces
