"""What a search tried and found."""

import sys
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import accumulate
from typing import Any, NamedTuple

from tqdm import tqdm

from kscript.driver.benchmark import time_unit
from kscript.tune.messages import Status


def _duration(seconds: float) -> str:
    unit, scale = time_unit(seconds)
    return f"{seconds / scale:.4g} {unit}"


class Trial(NamedTuple):
    """It ended `elapsed` seconds into the search. If "ok" it has a `speedup` over the default, else a `reason`."""

    elapsed: float
    machine: str
    choices: Mapping[str, Any]
    status: Status
    speedup: float | None
    reason: str


@dataclass(frozen=True, slots=True, repr=False)
class Tuning:
    """`seconds` and `default_seconds` are for one call on `machine`, and None if the budget ended before any."""

    name: str
    machine: str
    choices: Mapping[str, Any]
    seconds: float | None
    default_seconds: float | None
    trials: tuple[Trial, ...]
    elapsed: float
    interrupted: bool
    stored: bool

    @property
    def speedup(self) -> float:
        return self.default_seconds / self.seconds if self.default_seconds and self.seconds else 1.0

    def __repr__(self) -> str:
        effort = f"{len(self.trials)} trials in {self.elapsed:.1f} s{', interrupted' * self.interrupted}"
        if self.seconds is None:
            return f"{self.name}: the default, since there was no time to run it ({effort})"
        return f"{self.name}: {_duration(self.seconds)}, {self.speedup:.2f}x the default ({effort})"

    def plot(self, ax: Any = None) -> Any:
        """Draw each trial's speed and the best so far, for each kind of machine. Returns the matplotlib axes."""
        from kscript.driver.plots import axes, literal

        ax = axes(ax)
        for machine in dict.fromkeys(trial.machine for trial in self.trials if trial.speedup):
            timed = [
                (trial.elapsed, trial.speedup) for trial in self.trials if trial.speedup and trial.machine == machine
            ]
            times, speedups = zip(*timed, strict=True)
            best = list(accumulate(speedups, max))
            [line] = ax.step([*times, self.elapsed], [*best, best[-1]], where="post", label=f"best on {machine}")
            ax.scatter(times, speedups, s=12, color=line.get_color(), alpha=0.5)
        if lost := [trial.elapsed for trial in self.trials if trial.status not in ("ok", "duplicate")]:
            ax.scatter(lost, [0] * len(lost), marker="x", color="tab:red", label="failed", clip_on=False)
        ax.axhline(1, color="0.35", linestyle="--", label="default")
        ax.scatter(self.elapsed, self.speedup, marker="*", s=120, color="black", label="result, timed again")
        ax.set(xlabel="seconds of search", ylabel="speed relative to the default", xlim=0, ylim=0)
        ax.set_title(literal(repr(self)), fontsize="medium")
        ax.legend(loc="lower right", fontsize="small")
        return ax


class Progress:
    """A bar on standard error that fills with the budget. By default it shows only in terminals and notebooks."""

    def __init__(self, name: str, budget: float, wanted: bool | None) -> None:
        if wanted is None:
            wanted = "ipykernel" in sys.modules or (sys.stderr is not None and sys.stderr.isatty())
        self._bar = tqdm(
            desc=f"tuning {name}",
            total=budget,
            bar_format="{desc} |{bar}| {n:.1f}/{total:g} s{postfix}",
            disable=not wanted,
            miniters=0,
        )
        self._budget = budget

    def show(self, elapsed: float, trials: int, best: tuple[float, float] | None) -> None:
        """`best` is the best time so far, and the default's."""
        if best:
            text = f"{trials} trials, best {_duration(best[0])} ({best[1] / best[0]:.2f}x)"
            self._bar.set_postfix_str(text, refresh=False)
        self._bar.update(min(elapsed, self._budget) - self._bar.n)

    def close(self) -> None:
        self._bar.close()
