"""Random schedules of one kernel, put through everything that must hold for each."""

from itertools import islice

import kscript as ks
from kscript.ir.verify import verify
from kscript.testing.checking import Checker
from kscript.testing.schedules import checked_schedules


def survey(kernel, seed, count):
    """Each schedule keeps the result, is well formed, and prints as a kernel that parses back to it."""
    checker = Checker(kernel, None, count, None, None, seed)
    found = list(islice(checked_schedules(checker, kernel, "cpu", max_steps=12), count))
    for sch in found:
        try:
            verify(sch.function)
            assert ks.parse(sch.script()) == sch.kernel, f"roundtrip\n{sch.script()}{ks.parse(sch.script()).script()}"
        except Exception as error:
            error.add_note(f"With this schedule:\n{sch.trace}")
            raise
    return found
