"""Gives a nest with tiles in it two versions: one without guards for the interior, and one for the borders."""

from dataclasses import dataclass, replace

from kscript.arith.convert import to_condition
from kscript.arith.poly import Poly
from kscript.ir.build import all_of, conjuncts
from kscript.ir.nodes import Binary, Body, Buffer, Expr, For, If, Let, LoopKind, Select, Stmt, Var
from kscript.ir.traverse import bodies, jumps
from kscript.lower.costs import instructions, is_tile, register_lanes
from kscript.lower.flatten import step_of
from kscript.lower.guards import Limits, trim
from kscript.lower.interior import is_window, strongest, throughout, usual_facts
from kscript.lower.memory import picks_register, register_tiles
from kscript.lower.queries import LANE, bound_by, extent_of, repeats, uses
from kscript.lower.scopes import Scope, descend, rewrite_loops
from kscript.lower.simplify import simplify
from kscript.target import Target

_FEW_INSTRUCTIONS = 6
_MOST_CLAMPED_ROWS = 8  # each takes a register for its address, and is otherwise free


def make_versions(body: Body, scope: Scope, target: Target) -> Body:
    return _Versions(target, register_tiles(body, target)).body(body, scope)


@dataclass(frozen=True, slots=True)
class _Wish:
    """A fact that would simplify a statement. It is `pressing` if that is worth a second version."""

    fact: Poly
    is_clamp: bool
    pressing: bool = False


class _Versions:
    def __init__(self, target: Target, in_registers: set[Buffer]) -> None:
        self._target = target
        self._in_registers = in_registers
        self._wishes: dict[tuple[Stmt, Scope], list[_Wish] | None] = {}

    def body(self, body: Body, scope: Scope) -> Body:
        return tuple(new for stmt in body for new in self._statement(stmt, scope))

    def _statement(self, stmt: Stmt, scope: Scope) -> Body:
        wishes = self._wishes_of(stmt, scope) if isinstance(stmt, For) else None
        if wishes is None:
            new = descend(stmt, scope, self.body)
            return _split(new, scope) if isinstance(new, For) and new is not stmt else (new,)
        if not any(wish.pressing for wish in wishes):
            return (stmt,)
        facts = strongest([wish.fact for wish in sorted(wishes, key=lambda wish: not wish.pressing)], scope)
        if not facts:
            return (stmt,)
        slow = rewrite_loops((stmt,), scope, self._rolled)
        return (If(all_of(map(to_condition, facts)), simplify((stmt,), scope.given(facts)), slow),)

    def _wishes_of(self, stmt: Stmt, scope: Scope) -> list[_Wish] | None:
        """What could be tested in front of `stmt`, or None if the versions belong further in."""
        if (stmt, scope) not in self._wishes:
            self._wishes[stmt, scope] = self._gather(stmt, scope)
        return self._wishes[stmt, scope]

    def _gather(self, stmt: Stmt, scope: Scope) -> list[_Wish] | None:
        inner = scope.below(stmt)
        is_vector = inner.vector_loop is not None
        wishes = [_Wish(usual.fact, usual.is_clamp) for usual in usual_facts(stmt, scope)]
        bound = bound_by(stmt)
        for part in bodies(stmt):
            for child in part:
                found = self._wishes_of(child, inner)
                if found is None or (len(part) > 1 and repeats((child,)) and not is_vector):
                    return None
                if not is_vector and any(wish.pressing and wish.fact.variables & bound for wish in found):
                    return None
                wishes += [wish for wish in found if wish.fact.variables.isdisjoint(bound)]
        return self._past(stmt, list(dict.fromkeys(wishes)), scope) if isinstance(stmt, For) else wishes

    def _past(self, loop: For, wishes: list[_Wish], scope: Scope) -> list[_Wish] | None:
        is_small, is_vector = is_tile(loop, self._target), loop.kind is LoopKind.VECTORIZED
        lifted = []
        for wish in wishes:
            moves = loop.var in wish.fact.variables
            is_short = is_small or (not is_vector and is_window(loop, wish.fact))
            fact = throughout(wish.fact, loop, scope) if is_short or not moves else None
            if fact is None and wish.pressing and not (is_small or is_vector or scope.vector_loop):
                return None
            if fact is not None and fact.constant is None:
                is_wide = moves and is_small and (is_vector or (extent_of(loop) or 0) > _MOST_CLAMPED_ROWS)
                pressing = is_wide if wish.is_clamp else is_vector or (is_small and moves)
                lifted.append(_Wish(fact, wish.is_clamp, wish.pressing or pressing))
        return None if loop.kind is LoopKind.PARALLEL else lifted

    def _rolled(self, loop: For, scope: Scope) -> For:
        """A tile that need not stay in registers runs only as far as its guard lets it, in less code."""
        if not is_tile(loop, self._target) or picks_register(loop, self._in_registers):
            return loop
        if (trimmed := trim(loop, scope)) is loop:
            return loop
        if loop.kind is LoopKind.UNROLLED or self._only_gathers(loop, scope):
            return replace(trimmed, kind=LoopKind.SERIAL)
        is_wide = (extent_of(loop) or 0) > register_lanes(loop.body, self._target)
        return trimmed if is_wide and not repeats(loop.body) else loop

    def _only_gathers(self, loop: For, scope: Scope) -> bool:
        """At the edge of a transpose, a masked gather costs several times as much as single lanes do."""
        if repeats(loop.body) or any(LANE in use.variables for use in uses(loop.body)):
            return False
        is_crossed = any(step_of(use.cell, loop.var, scope.inside(loop)) is None for use in uses(loop.body))
        return is_crossed and instructions(loop.body, self._target) <= _FEW_INSTRUCTIONS


def _split(loop: For, scope: Scope) -> Body:
    """An innermost loop that runs its fast version first and its slow one last becomes a loop for each."""
    match loop.body:
        case (If(condition, fast, slow),) if slow and loop.kind is LoopKind.SERIAL and not repeats(fast):
            facts = [scope.facts(term) for term in conjuncts(condition)]
            limits = Limits.on(loop.var, [fact for found in facts for fact in found or ()])
            is_plain = None not in facts and scope.gap(loop.stop, loop.start) is not None and not jumps(loop.body)
            if is_plain and not limits.starts and not any(loop.var in fact.variables for fact in limits.others):
                stop: Expr = Binary("max", limits.narrow(loop.start, loop.stop, scope)[1], loop.start)
                stop = Select(all_of(map(to_condition, limits.others)), stop, loop.start) if limits.others else stop
                middle = Let(Var(f"{loop.name}_last"), stop)
                return middle, replace(loop, stop=middle.var, body=fast), replace(loop, start=middle.var, body=slow)
    return (loop,)
