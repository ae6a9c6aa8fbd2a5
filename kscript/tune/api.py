"""`ks.tune`."""

import json
import logging
import math
import numbers
import pickle
import time
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import Executor, ThreadPoolExecutor
from contextlib import nullcontext
from typing import Any

from kscript.driver import records
from kscript.driver.inferred import InferredKernel
from kscript.driver.kernel import Kernel
from kscript.driver.records import Record
from kscript.driver.schedule import Schedule, Trace, auto_schedule
from kscript.driver.threads import default_threads
from kscript.driver.tuned import deciding_sizes
from kscript.driver.workers import MOST_WORKERS
from kscript.errors import ScheduleError
from kscript.ir.limits import deep_recursion
from kscript.target import Target, as_target
from kscript.tune.campaign import Campaign
from kscript.tune.contest import Contest, Verdict
from kscript.tune.job import Job, make_job
from kscript.tune.report import Progress, Tuning
from kscript.tune.spaces import UserSpace

_MOST_BYTES = 2 << 30  # of arguments, over all the workers


class TunedSchedule(Schedule):
    """The best schedule of a search, which `tuning` describes."""

    tuning: Tuning


def _seconds(name: str, value: Any) -> float:
    if not isinstance(value, numbers.Real) or isinstance(value, bool):
        raise TypeError(f"{name} must be a number of seconds, but got {value!r}")
    if not 0 < float(value) < math.inf:
        raise ValueError(f"{name} must be a positive, finite number of seconds, but got {value}")
    return float(value)


class _Archive:
    """The records of one kernel at one arrangement and one set of sizes, for each machine."""

    def __init__(self, kernel: Kernel, job: Job) -> None:
        self.sizes = {name: job.sizes[var] for name, var in deciding_sizes(job.function).items()}
        self._key = {
            "name": kernel.__name__,
            "kernel": records.fingerprint(kernel),
            "arrangement": json.dumps(job.arrangement),
        }

    def find(self, machine: str) -> Record | None:
        found = records.select(**self._key, machine=machine)
        return next((record for record in found if record.sizes == self.sizes and record.speedup > 1), None)

    def keep(self, machine: str, contest: Contest, verdict: Verdict, is_users: bool) -> bool:
        """A search that fails to beat the default is recorded too, with the default's trace."""
        best = verdict.winner if verdict.beats_default else contest.default
        seconds = verdict.seconds if verdict.beats_default else verdict.default_seconds
        found = {"trace": best.trace, "choices": {} if is_users else dict(best.point), "seconds": seconds}
        fields: dict[str, Any] = self._key | found | {"machine": machine, "sizes": self.sizes}
        try:
            kept = records.store([Record(**fields, speedup=verdict.default_seconds / seconds)], contest.beaten)
        except OSError as error:  # The caller should still get the schedule.
            logging.getLogger("kscript").warning("the result of tuning is not stored: %s", error)
            return False
        return bool(kept) and best is verdict.winner


def _no_result(campaign: Campaign) -> BaseException:
    if not campaign.trials:
        advice = "Raise the budget." if not campaign.interrupted else ""
        return campaign.error or ScheduleError("the search ended before any schedule had been timed.", hint=advice)
    first = campaign.trials[0]
    choices = ", ".join(f"{name}={value!r}" for name, value in first.choices.items())
    hint = f"The first{f', with {choices},' * bool(choices)} gave: {first.reason}"
    return ScheduleError(f"none of the {len(campaign.trials)} schedules that were tried works.", hint=hint)


def _conclude(kernel: Kernel, target: Target, campaign: Campaign, archive: _Archive, is_users: bool) -> TunedSchedule:
    """Store each machine's winner. The result is this machine's, or else that of the one with the most trials."""
    verdicts = {name: verdict for name, contest in campaign.contests.items() if (verdict := contest.verdict())}
    if not verdicts and (is_users or campaign.error):
        raise _no_result(campaign)
    stored = {
        name: archive.keep(name, campaign.contests[name], verdict, is_users)
        for name, verdict in verdicts.items()
        if verdict.is_confirmed and kernel.function.auto
    }
    machine, tried = records.machine_name(target), [trial.machine for trial in campaign.trials]
    machine = machine if machine in verdicts else max(verdicts, key=tried.count, default=machine)
    best, verdict = TunedSchedule(kernel), verdicts.get(machine)
    try:
        best.replay(
            Trace.from_json(verdict.winner.trace) if verdict else auto_schedule(kernel, target, archive.sizes).trace
        )
    except ScheduleError:  # In place, it was made for another form of the kernel, which only plain calls use.
        best.history = auto_schedule(kernel, target, archive.sizes).history
    best.tuning = Tuning(
        kernel.__name__,
        machine,
        campaign.choices(verdict.winner.point if verdict else {}),
        verdict and verdict.seconds,
        verdict and verdict.default_seconds,
        tuple(campaign.trials),
        campaign.elapsed,
        campaign.interrupted,
        stored.get(machine, False),
    )
    return best


def tune(
    kernel: Kernel,
    /,
    *example_args: Any,
    target: str | Target = "cpu",
    budget: float = 10,
    executor: Executor | None = None,
    schedule: Callable[..., object] | None = None,
    choices: Mapping[str, Iterable[Any]] | None = None,
    timeout: float | None = None,
    progress: bool | None = None,
    **example_kwargs: Any,
) -> TunedSchedule:
    """Search for `budget` seconds for the fastest schedule at these arguments, which are left as they are.

    The knobs of the automatic rules are searched, or the `choices` for `schedule(sch, **chosen)`. A trial may take
    `timeout` seconds. A winner that beats the default is stored, and later plain calls at these sizes use it.
    """
    started, budget = time.monotonic(), _seconds("budget", budget)
    timeout, target = None if timeout is None else _seconds("timeout", timeout), as_target(target)
    if not isinstance(kernel, Kernel):
        raise TypeError(f"tune takes a kernel, made by @ks.kernel, but got a {type(kernel).__name__}")
    if executor is not None and not isinstance(executor, Executor):
        hint = "; pass client.get_executor()" * hasattr(executor, "get_executor")
        raise TypeError(f"executor must be a concurrent.futures.Executor, but got a {type(executor).__name__}{hint}")
    if choices is not None and (schedule is None or not isinstance(choices, Mapping)):
        raise TypeError("choices is a dict with a list of values for each parameter of a function, given as schedule=")
    if isinstance(kernel, InferredKernel):
        kernel = kernel.specialize(*example_args, **example_kwargs)
    space = None if schedule is None else UserSpace(schedule, choices or {})
    job = make_job(kernel, kernel.interface.bind(example_args, example_kwargs), target, space)
    with deep_recursion():
        archive, pickled = _Archive(kernel, job), pickle.dumps(job, pickle.HIGHEST_PROTOCOL)
    bar = Progress(kernel.__name__, budget, progress)
    campaign = Campaign(pickled, space, archive.find, started, budget, timeout, bar)
    width = max(1, min(default_threads(), MOST_WORKERS, _MOST_BYTES // (job.bytes + 1)))
    with nullcontext(executor) if executor else ThreadPoolExecutor(width + 1) as pool:
        campaign.run(pool, width, widens=executor is not None)
    return _conclude(kernel, target, campaign, archive, is_users=space is not None)
