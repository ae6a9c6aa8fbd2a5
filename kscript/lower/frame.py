"""What every target's lowering begins and ends with: the checks of a call, and the `Program` around a body."""

from dataclasses import dataclass, replace

from kscript.analysis.races import without_races
from kscript.ir.dtypes import INT64
from kscript.ir.nodes import Assert, Body, Buffer, Function, Stmt, Var
from kscript.ir.program import ArrayArgument, ArrayResult, Program, escaped
from kscript.ir.traverse import rewrite_statements, subexpressions
from kscript.lower.arguments import bind_arguments
from kscript.lower.bounds import add_checks
from kscript.lower.flatten import Flattener
from kscript.lower.scopes import Scope

_MOST_VALUES = 4  # that the message of a failure can show


@dataclass(frozen=True, slots=True)
class Frame:
    """`function` has its inits hoisted and its checks in place. `scope` is what holds once `checks` have passed."""

    function: Function
    arguments: tuple[ArrayArgument | Var, ...]
    checks: Body
    scope: Scope

    @staticmethod
    def of(function: Function, may_alias: frozenset[Buffer]) -> "Frame":
        arguments, binding = bind_arguments(function, may_alias)
        function, size_checks = add_checks(function)
        checks = (*map(_with_values, function.requires), *size_checks)
        return Frame(without_races(function), arguments, (*binding, *checks), Scope.after(checks))

    def program(self, body: Body) -> Program:
        """Flatten a body that has no blocks left."""
        flat, function = Flattener(), self.function
        arguments = tuple(
            replace(argument, buffer=flat.buffer(argument.buffer)) if isinstance(argument, ArrayArgument) else argument
            for argument in self.arguments
        )
        results = tuple(ArrayResult(flat.buffer(result.buffer), result.buffer.shape) for result in function.results)
        body = flat.body(rewrite_statements(body, _with_template), self.scope)
        return Program(function.name, arguments, self.checks, results, body, function.fastmath)


def _with_template(stmt: Stmt) -> Stmt:
    return replace(stmt, message=escaped(stmt.message)) if isinstance(stmt, Assert) and not stmt.values else stmt


def _with_values(check: Assert) -> Assert:
    """An assert on sizes also says what they were."""
    shown = [expr for expr in subexpressions(check.condition) if isinstance(expr, Var) and expr.dtype is INT64]
    shown = shown[:_MOST_VALUES] if check.failure != "decline" else []
    details = f" ({', '.join(f'{escaped(var.name)} is {{}}' for var in shown)})" if shown else ""
    return replace(check, message=escaped(check.message) + details, values=tuple(shown))
