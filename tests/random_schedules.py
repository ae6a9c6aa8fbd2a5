"""Random schedules of one kernel, put through everything that must hold for each."""

import math
from itertools import islice

import kscript as ks
from kscript.ir.verify import verify
from kscript.testing.checking import Checker, Untestable
from kscript.testing.schedules import checked_schedules
from kscript.testing.subject import Runner, Subject

TEXT_EVERY = 4  # schedules, since parsing one costs as much as compiling it
MOST_CELLS_IN_PYTHON = 2000  # a schedule may recompute a whole buffer for each cell of another


def check_text(sch, small):
    """The printed schedule parses back to itself, and Python running it gets the kernel's results."""
    parsed = ks.parse(sch.script())
    assert parsed == sch.kernel, f"roundtrip\n{sch.script()}{parsed.script()}"
    fixed = (math.prod(getattr(size, "value", 1) for size in buffer.shape) for buffer in sch.function.arguments)
    if max(fixed, default=0) > MOST_CELLS_IN_PYTHON:
        return
    try:
        small.check(Subject([Runner(parsed.py_func, "sch.kernel.py_func")]))
    except Untestable:
        return


def survey(kernel, seed, count):
    """Each schedule is well formed and keeps the result when it is compiled. Gives their traces."""
    small = Checker(kernel, None, 4, [0, 2, 3, 5], None, seed)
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
