"""The classes of sizes of a kernel: one for each tuning record, and the rules' classes for all the other sizes."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from kscript.auto import plan
from kscript.driver.records import Record
from kscript.ir.build import all_of, negate
from kscript.ir.nodes import Compare, Const, Expr, For, Function, Var
from kscript.ir.traverse import find, variables
from kscript.lower.arguments import solve_sizes
from kscript.schedule.scheduler import Scheduler, State
from kscript.schedule.trace import Trace
from kscript.target import Target

Sizes = tuple[tuple[str, int], ...]


class Recorded(NamedTuple):
    """The sizes of one record."""

    sizes: Sizes
    trace: str


class Remaining(NamedTuple):
    """One of the rules' classes, less the sizes that have records."""

    key: plan.SizeClass
    excluded: tuple[Sizes, ...]


def deciding_sizes(function: Function) -> dict[str, Var]:
    """What a record is kept for: the sizes, and the integer parameters that set how long a loop is."""
    bounds = variables(*(bound for loop in find(For, function.body) for bound in (loop.start, loop.stop)))
    scalars = (param.value for param in function.params if isinstance(param.value, Var) and param.value in bounds)
    found = (*(solution.size for solution in solve_sizes(function)), *scalars)
    return {var.name: var for var in found if var.dtype.is_integer}


def _recorded(function: Function, records: Sequence[Record]) -> list[Recorded]:
    known = deciding_sizes(function)
    return [
        Recorded(tuple(sorted(record.sizes.items())), record.trace)
        for record in records
        if record.sizes.keys() == known.keys()
        and all(known[name].dtype.lowest <= size <= known[name].dtype.highest for name, size in record.sizes.items())
    ]


def size_class(
    function: Function, target: Target, sizes: Mapping[Var, int], records: Sequence[Record]
) -> Recorded | Remaining:
    known, recorded = deciding_sizes(function), _recorded(function, records)
    for each in recorded:
        if all(sizes.get(known[name]) == size for name, size in each.sizes):
            return each
    return Remaining(plan.size_class(function, target, sizes), tuple(each.sizes for each in recorded))


def size_classes(function: Function, target: Target, records: Sequence[Record]) -> list[Recorded | Remaining]:
    recorded = _recorded(function, records)
    excluded = tuple(each.sizes for each in recorded)
    keys = [] if () in excluded else plan.size_classes(function, target)
    return [*recorded, *(Remaining(key, excluded) for key in keys)]


def conditions(function: Function, target: Target, key: Recorded | Remaining) -> tuple[Expr, ...]:
    known = deciding_sizes(function)

    def are(sizes: Sizes) -> Expr:
        return all_of(Compare("eq", known[name], Const(size, known[name].dtype)) for name, size in sizes)

    if isinstance(key, Recorded):
        return (are(key.sizes),) if key.sizes else ()
    return (*plan.conditions(function, target, key.key), *(negate(are(sizes)) for sizes in key.excluded))


def _check_lowering(function: Function, target: Target) -> None:
    if target.is_gpu:
        from kscript.lower.gpu.pipeline import lower as lower_for_gpu

        lower_for_gpu(function, target)
    else:
        from kscript.lower.pipeline import lower

        lower(function, target)


def history(function: Function, target: Target, key: Recorded | Remaining) -> list[State]:
    """A record's steps are all validated again. If they do not lead to code, the rules schedule its sizes."""
    if isinstance(key, Remaining):
        return plan.history(function, target, key.key)
    try:
        sch = Trace.from_json(key.trace).apply(Scheduler(function))
        _check_lowering(sch.function, target)
    except Exception as error:  # The trace may come from any release or file, and a call must not fail for its sake.
        import logging

        reason = str(error).partition("\n")[0]
        logging.getLogger("kscript").warning("ignoring a tuning record of %s: %s", function.name, reason)
        known = deciding_sizes(function)
        sizes = {known[name]: size for name, size in key.sizes}
        return plan.history(function, target, plan.size_class(function, target, sizes))
    return sch.history
