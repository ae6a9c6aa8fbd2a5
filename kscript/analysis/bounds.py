"""That indices stay in their buffers: proved over each block's axes, or else left for the call to check."""

from collections.abc import Hashable
from dataclasses import dataclass
from functools import lru_cache

from kscript.analysis.accesses import Access, accesses
from kscript.analysis.conflicts import add_execution
from kscript.analysis.sites import CACHE_SIZE, Site, sites, variables_of
from kscript.arith.convert import to_expr, to_facts, to_poly
from kscript.arith.poly import Poly
from kscript.arith.sets import System, Undecided
from kscript.arith.simplify import simplify
from kscript.errors import KernelError
from kscript.ir.nodes import Checked, Function
from kscript.ir.printer import expression


@dataclass(frozen=True, slots=True)
class Obligation:
    """`margin`, how far an index of an access over axes is from one end of its buffer, may be negative."""

    access: Access
    axis: int
    margin: Poly

    @property
    def is_lower(self) -> bool:
        return self.margin is self.access.indices[self.axis]

    @property
    def depends_on_data(self) -> bool:
        return self.margin.has_data or not self.access.touch.place.certain

    def least_margin(self) -> Poly | None:
        """In terms of sizes and scalars. The true least may be greater."""
        context, moving = self.access.context, variables_of(self.access.path)
        guarded = (self.margin - fact for fact in context.facts if not fact.is_fixed)
        least = next((rest for rest in guarded if rest.is_fixed), None) if self.access.touch.place.conditions else None
        least = context.lower(self.margin, moving) if least is None else least
        return None if least is None else simplify(least, self.access.site.root)


@lru_cache(CACHE_SIZE)
def _domain_obligations(domain: Site) -> tuple[Obligation, ...]:
    found = []
    for access in accesses(domain):
        touch = access.touch
        for axis, index in enumerate(touch.indices if touch.reads or touch.writes else ()):
            size = to_poly(touch.buffer.shape[axis])
            if not isinstance(index, Checked) or to_poly(index.size) != size:
                for margin in (access.indices[axis], size - 1 - access.indices[axis]):
                    if size.has_data or not access.context.proves(margin):
                        found.append(Obligation(access, axis, margin))
    return tuple(found)


def obligations(site: Site) -> tuple[Obligation, ...]:
    return _domain_obligations(site.domain)


def size_conditions(function: Function) -> dict[Hashable, Obligation]:
    """What a call must check, keyed so that the same condition in two schedules is equal. Inits must be hoisted."""
    found: dict[Hashable, Obligation] = {}
    for site in sites(function):
        for obligation in obligations(site):
            least = None if obligation.depends_on_data else obligation.least_margin()
            found.setdefault((obligation.access.touch.span, obligation.axis) if least is None else least, obligation)
    return found


def _always_fails(obligation: Obligation) -> bool:
    """Whether the index leaves its buffer at all sizes at which the access runs."""
    access, least = obligation.access, obligation.least_margin()
    if obligation.depends_on_data or least is None or not access.context.proves(-least - 1):
        return False
    system = System()
    add_execution(system, access, 1)
    try:
        outside = f"{system.text(obligation.margin, 1)} < 0"
        moving = variables_of(access.path)
        return is_exact(access) and system.find(outside) is not None and system.always_reaches(outside, moving)
    except Undecided:
        return False


def is_exact(access: Access) -> bool:
    """Whether its context says all about when an access runs."""
    return access.touch.place.certain and all(to_facts(term) is not None for term in access.touch.place.conditions)


def refuse_certain_overruns(function: Function) -> None:
    """The function's inits must be hoisted."""
    for site in sites(function):
        for obligation in obligations(site):
            if _always_fails(obligation):
                access, axis = obligation.access, obligation.axis
                size = access.touch.buffer.shape[axis]
                least = obligation.least_margin()
                assert least is not None
                below = obligation.is_lower
                reached = expression(to_expr(least if below else to_poly(size) - 1 - least))
                raise KernelError(
                    f"this index reaches {reached}, outside axis {axis} of {access.touch.buffer.name}, "
                    f"whose size is {expression(size)}",
                    access.touch.span,
                    hint="Only a negative literal or data index counts from the end. " * below
                    + "Shorten the loop, or guard the access with an if.",
                )
