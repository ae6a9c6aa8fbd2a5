"""Time kernels written as naive loops beside whichever peers are installed, and check every result.

python examples/benchmarks/run.py                          the standard workloads
python examples/benchmarks/run.py --draw 7                 the other kernels, at sizes drawn from seed 7
python examples/benchmarks/run.py 'conv*' gemv:M=3,K=5000 --peers numpy,torch --seconds 0.05
"""

import argparse
import fnmatch
import json
import sys
from pathlib import Path

import numpy as np

import harness
import kscript as ks
import peers
from suite import CASES, OTHERS, STANDARD
from suite.draw import draw


def select(patterns, seed):
    """A name stands for its standard workloads, or else its typical sizes. `name:M=3,K=5` sets sizes."""
    if not patterns:
        return STANDARD if seed is None else [draw(case, seed) for case in OTHERS]
    workloads = []
    for pattern in patterns:
        name, _, settings = pattern.partition(":")
        sizes = {size: int(value) for size, value in (item.split("=") for item in settings.split(",") if item)}
        if not (matches := fnmatch.filter(CASES, name)):
            raise ValueError(f"no kernel is called {name!r}; the kernels are: {', '.join(CASES)}")
        for case in map(CASES.get, matches):
            if sizes.keys() - case.sizes.keys():
                raise ValueError(f"the sizes of {case.name} are: {', '.join(case.sizes)}")
            if seed is not None:
                workloads.append(draw(case, seed))
            else:
                standard = [workload for workload in STANDARD if workload.case is case and not sizes]
                workloads += standard or [case.at(**sizes)]
    return workloads


def checked_calls(contender, case, arguments, expected):
    forms = peers.FORMS[contender](case, arguments)
    for form in forms:
        harness.check(contender, form.result(), expected, case.tolerance)
    return {(contender, position): form.call for position, form in enumerate(forms)}


def measure(workload, peer_names, seconds):
    """The best time of each contender. The reference is numpy in float64."""
    case, arguments = workload.case, workload.arguments()
    wide = [array.astype(np.float64) if array.dtype.kind == "f" else array for array in arguments]
    expected = peers.numpy_forms(case, wide)[0].result()
    del wide
    calls = checked_calls("kscript", case, arguments, expected)
    for peer in peer_names:
        try:
            calls |= checked_calls(peer, case, arguments, expected)
        except Exception as error:
            print(f"{peer} is left out of {workload.label}: {error!r:.200}", file=sys.stderr)
    times = {}
    for (contender, _), time in harness.race(calls, seconds).items():
        times[contender] = min(time, times.get(contender, time))
    return times


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("kernels", nargs="*", help="names or patterns, optionally with sizes")
    parser.add_argument("--draw", type=int, metavar="SEED", help="draw sizes at random")
    parser.add_argument("--peers", default=",".join(peers.INSTALLED), help="default: %(default)s")
    parser.add_argument("--seconds", type=float, default=0.3, help="timing budget for each contender")
    parser.add_argument("--json", type=Path, help="save the times, for chart.py")
    options = parser.parse_args()
    peer_names = [name for name in options.peers.split(",") if name]
    if missing := set(peer_names) - set(peers.INSTALLED):
        parser.error(f"{', '.join(missing)}: not among the installed peers, which are {', '.join(peers.INSTALLED)}")
    try:
        workloads = select(options.kernels, options.draw)
    except ValueError as error:
        parser.error(str(error))
    print(harness.describe_machine())
    if not options.kernels:
        print(ks.machine_limits())
    print()
    table = harness.Table(peer_names, width=max(14, *(len(workload.label) for workload in workloads)))
    results = {}
    for workload in workloads:
        results[workload.label] = measure(workload, peer_names, options.seconds)
        table.add(workload.label, results[workload.label])
    table.summarize()
    if options.json:
        options.json.write_text(json.dumps(results, indent=1))


if __name__ == "__main__":
    main()
