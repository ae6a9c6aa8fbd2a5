"""A kernel's history of steps. Each step is proposed by a primitive and committed once the validator accepts it."""

import inspect
import operator
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import Any, Self

from kscript.analysis.rewrite import blocks_in, fixed_names, loop_variables, loops_in, rename_loops
from kscript.analysis.sites import Unproved
from kscript.analysis.validate import validate
from kscript.errors import ScheduleError
from kscript.ir.limits import deep_recursion
from kscript.ir.names import Names
from kscript.ir.nodes import Block, For, Function, Var
from kscript.schedule import (
    caches,
    fission,
    inline,
    invariants,
    layout,
    loops,
    marks,
    online,
    placement,
    reductions,
    reorder,
    threads,
)
from kscript.schedule.edit import site_for
from kscript.schedule.handles import BlockHandle, Handle, LoopHandle, find_block, find_buffer, find_loop
from kscript.schedule.index_map import IndexMap
from kscript.schedule.primitive import PRIMITIVES, Proposal
from kscript.schedule.trace import Lambda, Step, Trace


@dataclass(frozen=True, slots=True)
class State:
    """A kernel, the step that made it, and what became of the handles that no longer exist."""

    function: Function
    step: Step | None
    retired: dict[str, str]


def _plain(value: Any) -> Any:
    """An argument as a trace stores it."""
    if isinstance(value, (list, tuple)):
        return tuple(map(_plain, value))
    if isinstance(value, Handle):
        return str(value)
    return operator.index(value) if hasattr(value, "__index__") and not isinstance(value, bool) else value


def _names(function: Function) -> list[dict[str, None]]:
    """Of the loops, and of the blocks."""
    return [{each.name: None for each in nodes} for nodes in (loops_in(function.body), blocks_in(function.body))]


def _name_new_loops(state: State, proposal: Proposal) -> tuple[Function, Any]:
    """Keep names unique, never bringing back a retired one. Also gives the handles of what the step made."""
    old, after = loop_variables(state.function.body), proposal.kernel
    buffers = (buffer.name for buffer in (*after.arguments, *after.temporaries))
    names, known = Names([*(var.name for var in old), *state.retired, *fixed_names(after), *buffers]), set(old)
    fresh = [var for var in loop_variables(after.body) if var not in known]
    renamed = {var: Var(name) for var in fresh if (name := names.fresh(var.name)) != var.name}

    def handle(made: Any) -> Any:
        if isinstance(made, list):
            return [handle(each) for each in made]
        return LoopHandle(renamed.get(made, made).name) if isinstance(made, Var) else made and BlockHandle(made.name)

    return replace(after, body=rename_loops(after.body, renamed)) if renamed else after, handle(proposal.made)


def method(rule: Callable[..., Proposal]) -> Callable[..., Any]:
    """A primitive as a method that takes handles."""

    def step(self: "Scheduler", /, *args: Any, **kwargs: Any) -> Any:
        return self._step(rule.__name__, args, kwargs)

    kernel, *rest = inspect.signature(rule).parameters.values()
    public = [each.replace(annotation=str) if each.annotation in (For, Block) else each for each in rest]
    step.__dict__["__signature__"] = inspect.Signature([inspect.Parameter("self", kernel.kind), *public])
    step.__name__, step.__qualname__, step.__doc__ = rule.__name__, f"Schedule.{rule.__name__}", rule.__doc__
    return step


class Scheduler:
    """The primitives on a kernel's IR. `ks.Schedule` adds building and display."""

    def __init__(self, function: Function) -> None:
        self.history = [State(function, None, {})]
        self._undone: dict[str, str] = {}

    @property
    def function(self) -> Function:
        return self.history[-1].function

    @property
    def _fates(self) -> dict[str, str]:
        return {**self._undone, **self.history[-1].retired}

    split = method(loops.split)
    fuse = method(loops.fuse)
    tile = method(reorder.tile)
    reorder = method(reorder.reorder)
    merge = method(fission.merge)
    fission = method(fission.fission)
    parallel = method(marks.parallel)
    vectorize = method(marks.vectorize)
    unroll = method(marks.unroll)
    atomic = method(marks.atomic)
    stream = method(marks.stream)
    bind = method(threads.bind)
    pipeline = method(threads.pipeline)
    tensorize = method(threads.tensorize)
    compute_at = method(placement.compute_at)
    reverse_compute_at = method(placement.reverse_compute_at)
    store_at = method(placement.store_at)
    hoist = method(invariants.hoist)
    compute_inline = method(inline.compute_inline)
    reverse_compute_inline = method(inline.reverse_compute_inline)
    cache_read = method(caches.cache_read)
    cache_write = method(caches.cache_write)
    set_scope = method(layout.set_scope)
    storage_align = method(layout.storage_align)
    transform_layout = method(layout.transform_layout)
    prefetch = method(layout.prefetch)
    decompose_reduction = method(reductions.decompose_reduction)
    rfactor = method(reductions.rfactor)
    online_reduce = method(online.online_reduce)

    def _step(self, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        primitive, state = PRIMITIVES[name], self.history[-1]
        try:
            given = primitive.signature.bind(state.function, *args, **kwargs)
        except TypeError as error:
            raise TypeError(f"{name}{inspect.signature(getattr(self, name))}: {error}") from None
        shown = {key: ", ".join(map(str, v)) if isinstance(v, tuple) else v for key, v in given.arguments.items()}
        action = primitive.action.format_map({"loops": "", **shown})
        resolved = None
        try:
            with deep_recursion():
                recorded = self._resolve(given)
                resolved = given.args
                proposal = primitive.rule(*resolved)
                function, made = _name_new_loops(state, proposal)
                validate(state.function, function, proposal.moves)
        except Unproved as reason:
            advice = primitive.advice(*resolved) if primitive.advice and resolved else ""
            raise ScheduleError(
                f"cannot {action}: {reason.message}.", *reason.spans, hint=advice or reason.hint
            ) from None
        self._commit(function, Step(name, recorded))
        return made

    def _resolve(self, given: inspect.BoundArguments) -> tuple[Any, ...]:
        """Turn the handles in `given` into nodes, and return its arguments as a trace stores them."""
        state = self.history[-1]
        recorded: list[Any] = []
        last = list(given.arguments)[-1]
        given.apply_defaults()
        for name, value in list(given.arguments.items())[1:]:
            parameter = given.signature.parameters[name]
            lookup = {For: find_loop, For | None: value and find_loop, Block: find_block}.get(parameter.annotation)
            if parameter.kind is parameter.VAR_POSITIONAL:
                given.arguments[name] = tuple(find_loop(state.function, each, self._fates) for each in value)
                recorded += map(_plain, value)
            elif name == "index_map":
                buffer = find_buffer(state.function, given.arguments["block"], given.arguments["buffer"], "write", True)
                given.arguments[name] = Lambda(IndexMap.of(value, len(buffer.shape)))
                recorded.append(given.arguments[name])
            else:
                given.arguments[name] = lookup(state.function, value, self._fates) if lookup else _plain(value)
                recorded.append(_plain(value))
            if name == last:
                break
        return tuple(recorded)

    def _commit(self, function: Function, step: Step) -> None:
        state = self.history[-1]
        retired = dict(state.retired)
        for was, now in zip(_names(state.function), _names(function), strict=True):
            successors = ", ".join(name for name in now if name not in was)
            fate = f"was {f'replaced by {successors}' if successors else 'removed'} in step {len(self.history)}, {step}"
            retired.update(dict.fromkeys(was.keys() - now.keys(), fate))
        self.history.append(State(function, step, retired))

    def _block(self, block: object) -> Block:
        try:
            return find_block(self.function, block, self._fates)
        except Unproved as reason:
            raise ScheduleError(f"{reason.message}.", hint=reason.hint) from None

    def get_block(self, name: str) -> BlockHandle:
        """The block with this name."""
        return BlockHandle(self._block(name).name)

    def get_blocks(self) -> list[BlockHandle]:
        """All blocks, in the order in which they are printed."""
        return [BlockHandle(block.name) for block in blocks_in(self.function.body)]

    def get_loops(self, block: str) -> list[LoopHandle]:
        """The loops around a block, outermost first."""
        path = site_for(self.function, self._block(block)).path
        return [LoopHandle(level.var.name) for level in path if level.index is None]

    def get_producers(self, block: str) -> list[BlockHandle]:
        """The earlier blocks that write what this one reads."""
        return [BlockHandle(other.name) for other in placement.producers(self.function, self._block(block))]

    def get_consumers(self, block: str) -> list[BlockHandle]:
        """The later blocks that read what this one writes."""
        return [BlockHandle(other.name) for other in placement.consumers(self.function, self._block(block))]

    @property
    def trace(self) -> Trace:
        """The steps so far."""
        return Trace(state.step for state in self.history if state.step)

    def replay(self, steps: Iterable[Step]) -> None:
        """Take all of these steps, or none if one is refused."""
        trial = self.copy()
        for number, step in enumerate(steps, 1):
            try:
                getattr(trial, step.primitive)(*step.arguments)
            except ScheduleError as error:
                raise ScheduleError(f"step {number}, {step}: {error.message}", *error.spans, hint=error.hint) from None
            except TypeError as error:
                raise ScheduleError(f"step {number}, {step}: {error}") from None
        self.history = trial.history

    def undo(self, steps: int = 1) -> None:
        """Take back the last steps."""
        taken = len(self.history) - 1
        if not hasattr(steps, "__index__") or not 0 <= steps <= taken:
            raise ScheduleError(f"cannot undo {steps!r} steps: {taken} have been taken.")
        for state in self.history[: taken - steps : -1]:
            fate = f"was made by {state.step}, which is undone"
            self._undone = {**self._undone, **{name: fate for names in _names(state.function) for name in names}}
        self.history = self.history[: taken - steps + 1]

    def copy(self) -> Self:
        """An independent schedule with the same steps."""
        other = object.__new__(type(self))
        other.__dict__.update(self.__dict__)
        other.history = list(self.history)
        return other
