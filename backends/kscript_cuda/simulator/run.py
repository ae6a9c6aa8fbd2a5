"""Runs a launch: picks which threads go next, and turns what they do wrong into an error in the user's terms."""

import linecache
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from math import prod

import numpy as np

from kscript.errors import DeviceError, Span
from kscript_cuda.simulator import hopper, integers, memory  # noqa: F401  (they register their instructions)
from kscript_cuda.simulator.batch import Batch, Extents, Launch
from kscript_cuda.simulator.decode import FAMILIES, Action, Decoder, Gated, Reader, Unknown, reader
from kscript_cuda.simulator.memory import GlobalMemory, Lanes, Violation
from kscript_cuda.simulator.parse import MALFORMED, Entry, Instruction, Label

_MOST_LANES = 16384
_BATCH_BYTES = 64 << 20


class SimulationError(DeviceError):
    """The simulated code did something whose outcome on a GPU is undefined."""


@dataclass(frozen=True)
class _Step:
    """With no `action` the threads go to `target`, or exit if there is none."""

    guard: Reader | None
    action: Action | Gated | None
    target: int | None = None

    @cached_property
    def plain(self) -> Action | None:
        """The action, if every thread that gets here just runs it."""
        return None if self.guard or isinstance(self.action, Gated) else self.action


def _trap(batch: Batch) -> None:
    raise Violation("trap", "stops the kernel", 0)


def _decode(instruction: Instruction) -> _Step:
    guard = reader(instruction.guard, "pred") if instruction.guard else None
    decoder, step = Decoder(instruction), None
    match instruction.name, instruction.operands:
        case "bra", (Label(position),):
            decoder.ignore("uni")
            step = _Step(guard, None, position)
        case "ret" | "exit" | "trap", ():
            step = _Step(guard, _trap if instruction.name == "trap" else None)
        case name, _ if name in FAMILIES:
            try:
                step = _Step(guard, FAMILIES[name](decoder))
            except (Unknown, *MALFORMED):
                step = None
    if step is None or decoder.left:
        raise DeviceError(f"the simulator does not know the PTX instruction `{instruction.text}`")
    return step


def _with_guesses_marked(instructions: Sequence[Instruction]) -> Iterator[Instruction]:
    """The plain load before a compare-and-swap loop is only a first guess, and so cannot race."""
    swapped = [each.operands[1:2] for each in instructions if each.name == "atom" and "cas" in each.modifiers]
    for each in instructions:
        is_plain = each.name == "ld" and not {"relaxed", "volatile"} & {*each.modifiers}
        is_guess = is_plain and each.operands[1:2] in swapped
        yield replace(each, modifiers=(*each.modifiers, "guess")) if is_guess else each


class Kernel:
    """An entry, ready to run. `spans` are source lines by the file and line that the PTX names."""

    def __init__(self, entry: Entry, spans: Mapping[tuple[str, int], Span] | None = None) -> None:
        self.entry = entry
        self.steps = [*map(_decode, _with_guesses_marked(entry.instructions)), _Step(None, None)]
        self._spans = spans or {}

    def launch(self, grid: Extents, block: Extents, shared_bytes: int, parameters: bytes, device: GlobalMemory) -> None:
        entry, threads = self.entry, prod(block)
        if len(parameters) != entry.parameter_bytes:
            raise SimulationError(f"{entry.name} takes {entry.parameter_bytes} bytes, and got {len(parameters)}")
        if not 0 < threads <= entry.most_threads or min(grid) < 1:
            raise SimulationError(f"{entry.name} cannot be launched as {grid} blocks of {block} threads")
        launch = Launch(entry, grid, block, shared_bytes, parameters, device)
        block_bytes = threads * (entry.register_bytes + entry.local_bytes) + 8 * (entry.shared_bytes + shared_bytes)
        count = max(1, min(_MOST_LANES // threads, _BATCH_BYTES // max(block_bytes, 1)))
        try:
            with np.errstate(all="ignore"):
                for first in range(0, prod(grid), count):
                    _Scheduler(self, Batch(launch, range(first, min(first + count, prod(grid))))).run()
        finally:
            for region in device:
                region.forget_accesses()

    def error(self, message: str, *positions: int) -> SimulationError:
        instructions = [self.entry.instructions[position] for position in dict.fromkeys(positions)]
        spans = [self._span(*instruction.source) for instruction in instructions if instruction.source]
        return SimulationError(message, *spans, hint="\n".join(f"  PTX: {each.text}" for each in instructions))

    def _span(self, file: str, line: int) -> Span:
        text = linecache.getline(file, line).rstrip()
        return self._spans.get((file, line)) or Span(file, line, len(text) - len(text.lstrip()), len(text), text)


class _Scheduler:
    """The threads at the lowest instruction go first, which brings those that a branch parted together again."""

    def __init__(self, kernel: Kernel, batch: Batch) -> None:
        self._kernel = kernel
        self._batch = batch
        self._ready: dict[int, Lanes] = {0: batch.everyone}
        self._waiting: dict[int, Lanes] = {}
        self._moved = False

    def run(self) -> None:
        try:
            while self._ready:
                position = min(self._ready)
                self._advance(position, self._ready.pop(position))
                if not self._ready and self._moved:
                    self._ready, self._waiting, self._moved = self._waiting, {}, False
        except Violation as violation:
            raise self._explain(violation) from None
        except MALFORMED as error:
            raise self._kernel.error("the simulator cannot run this instruction", self._batch.instruction) from error
        if self._waiting:
            raise self._deadlock()

    def _advance(self, position: int, lanes: Lanes) -> None:
        """Run these threads until they part, wait or catch up with others."""
        batch, steps = self._batch, self._kernel.steps
        others = min(self._ready, default=len(steps))
        self._moved |= steps[position].plain is not None
        while position < others:
            step = steps[position]
            batch.instruction = position
            if step.plain:
                batch.lanes = None if len(lanes) == batch.size else lanes
                step.plain(batch)
                position += 1
                continue
            if position in self._waiting:
                lanes = _union(lanes, self._waiting.pop(position))
            taking, skipping = self._select(lanes, step.guard)
            if isinstance(step.action, Gated) and len(taking):
                taking, held = self._select(taking, step.action.gate)
                if len(held):
                    self._waiting[position] = held
                    lanes = _union(taking, skipping)
            if not len(lanes):
                return
            self._moved = True
            position += 1
            if not len(taking):
                continue
            if step.action is not None:
                (step.action.action if isinstance(step.action, Gated) else step.action)(batch)
            elif step.target is not None and not len(skipping):
                position = step.target
            else:
                if step.target is None:
                    batch.alive[taking] = False
                else:
                    _join(self._ready, step.target, taking)
                lanes = skipping
                break
        if len(lanes):
            _join(self._ready, position, lanes)

    def _select(self, lanes: Lanes, test: Reader | None) -> tuple[Lanes, Lanes]:
        """The lanes that pass the test, which become the running ones, and the rest."""
        batch = self._batch
        batch.lanes = None if len(lanes) == batch.size else lanes
        if test is None or (passes := test(batch)).all():
            return lanes, _NONE
        if not passes.any():
            return _NONE, lanes
        batch.lanes = lanes[passes]
        return batch.lanes, lanes[~passes]

    def _explain(self, violation: Violation) -> SimulationError:
        batch = self._batch
        lane = batch.running[violation.position]
        message = f"{violation.problem}: {batch.describe_lane(lane)} {violation.action}"
        if violation.other is None:
            return self._kernel.error(message, batch.instruction)
        kind, stamp, instruction = violation.other
        verb = {"read": "read", "write": "wrote", "atomic": "updated"}[kind]
        block, thread = stamp % memory.SEVERAL_BLOCKS >> memory.BLOCK_SHIFT, stamp & memory.THREAD_MASK
        if stamp & memory.IN_FLIGHT:
            rival = "an asynchronous copy is still writing"
        elif stamp & memory.SEVERAL_BLOCKS:
            rival = f"threads of several blocks {verb}"
        elif block != batch.first_block + batch.block[lane]:
            rival = f"{batch.describe(block, thread)} {verb}"
        else:
            who = "other threads" if stamp & memory.SEVERAL_THREADS else batch.describe(block, thread)
            rival = f"{who} {verb} with no barrier between"
        return self._kernel.error(f"{message}, which {rival}", batch.instruction, instruction)

    def _deadlock(self) -> SimulationError:
        batch, position = self._batch, min(self._waiting)
        lanes, action = self._waiting[position], self._kernel.steps[position].action
        assert isinstance(action, Gated)
        message = f"{action.problem}: {batch.describe_lane(lanes[0])} waits here for ever"
        absent = np.setdiff1d(np.flatnonzero(batch.block == batch.block[lanes[0]]), lanes)
        if not len(absent):
            return self._kernel.error(message, position)
        nearest = absent[np.argmin(batch.warp[absent] != batch.warp[lanes[0]])]
        elsewhere = [other for other, held in self._waiting.items() if nearest in held]
        fate = "waits somewhere else" if elsewhere else "has exited" if not batch.alive[nearest] else "never comes"
        return self._kernel.error(f"{message}, and {batch.describe_lane(nearest)} {fate}", position, *elsewhere)


_NONE = np.zeros(0, np.int64)


def _union(first: Lanes, second: Lanes) -> Lanes:
    return np.sort(np.concatenate((first, second)), kind="stable")


def _join(groups: dict[int, Lanes], position: int, lanes: Lanes) -> None:
    groups[position] = _union(groups[position], lanes) if position in groups else lanes
