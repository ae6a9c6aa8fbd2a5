"""Writes LLVM IR as text, with structured control flow. Types and values are plain strings such as "i64" and "%v7"."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Literal

_WEIGHTS = {None: "", True: ", !prof !0", False: ", !prof !1"}
NON_TEMPORAL = ", !nontemporal !2"
_METADATA = ('!"branch_weights", i32 2000, i32 1', '!"branch_weights", i32 1, i32 2000', "i32 1")


def _escape(data: bytes) -> str:
    return "".join(chr(byte) if 32 <= byte < 127 and byte not in b'"\\' else f"\\{byte:02X}" for byte in data)


def global_name(name: str) -> str:
    """The reference to a symbol, whatever characters its name has."""
    return f'@"{_escape(name.encode())}"'


@dataclass(slots=True, eq=False)
class Region:
    """Code that is entered only at its top. A nested region joins its parent's lines when it closes."""

    kind: Literal["branch", "cold", "loop"]
    depth: int
    block: str
    lines: list[str] = field(default_factory=list)
    is_open: bool = True
    has_exit: bool = False  # so far, which means that what follows may not be reached


@dataclass(frozen=True, slots=True)
class Loop:
    """The labels that `continue` and `break` jump to, and the counter if there is one."""

    next: str
    done: str
    counter: str = ""


class ModuleBuilder:
    def __init__(self) -> None:
        self._globals: dict[str, str] = {}
        self._functions: list[FunctionBuilder] = []
        self._constants: dict[str, str] = {}
        self._metadata = {node: f"!{number}" for number, node in enumerate(_METADATA)}

    def function(
        self, name: str, returns: str, params: Sequence[str], *, internal: bool = False, attributes: str = ""
    ) -> "FunctionBuilder":
        """Start a definition. `params` are types, each perhaps followed by its attributes."""
        function = FunctionBuilder(self, global_name(name), returns, params, internal, attributes)
        self._functions.append(function)
        return function

    def declare(self, name: str, returns: str, *params: str) -> str:
        """An external function, declared once however often it is asked for."""
        symbol = f"@{name}"
        if symbol not in self._globals:
            self._globals[symbol] = f"declare {returns} {symbol}({', '.join(params)})"
        return symbol

    def variable(self, name: str, definition: str) -> str:
        """A global such as `variable("count", "internal global i64 0")`."""
        symbol = global_name(name)
        self._globals[symbol] = f"{symbol} = {definition}"
        return symbol

    def constant(self, typed_value: str) -> str:
        """The address of read-only data."""
        if typed_value not in self._constants:
            name = f"constant.{len(self._constants)}"
            self._constants[typed_value] = self.variable(name, f"private unnamed_addr constant {typed_value}")
        return self._constants[typed_value]

    def string(self, text: str) -> str:
        """The address of a C string in UTF-8."""
        data = text.encode() + b"\0"
        return self.constant(f'[{len(data)} x i8] c"{_escape(data)}"')

    def metadata(self, contents: str) -> str:
        return self._metadata.setdefault(contents, f"!{len(self._metadata)}")

    def definitions(self) -> str:
        """The functions and globals, which can be added to the text of another module."""
        return "\n".join([*(function.text() for function in self._functions), *self._globals.values(), ""])

    def text(self) -> str:
        metadata = (f"{name} = !{{{contents}}}" for contents, name in self._metadata.items())
        return self.definitions() + "\n".join([*metadata, ""])


class FunctionBuilder:
    """One function. After a `jump` or `ret`, code goes into a fresh block that nothing reaches."""

    def __init__(
        self, module: ModuleBuilder, symbol: str, returns: str, params: Sequence[str], internal: bool, attributes: str
    ) -> None:
        self.module = module
        self.symbol = symbol
        self.params = [f"%p{n}" for n in range(len(params))]
        self.region = Region("branch", 0, "entry")
        self.location = ""  # debug metadata for the instructions that `do`, `value` and `once` write
        self.hoists_from_branches = False  # as well as from loops, so that branches share their addresses
        self._returns = returns
        listed = ", ".join(f"{param} {name}" for param, name in zip(params, self.params, strict=True))
        self._header = f"define {'internal ' * internal}{returns} {symbol}({listed}) nounwind {attributes} {{"
        self._regions = [self.region]
        self._allocas: list[str] = []
        self._count = 0
        self._depth_of: dict[str, int] = {}
        self._numbered: dict[str, tuple[str, Region]] = {}

    def text(self) -> str:
        ending = "ret void" if self._returns == "void" else "unreachable"
        return "\n".join([self._header, "entry:", *self._allocas, *self._regions[0].lines, ending, "}"])

    def fresh(self, prefix: str = "b") -> str:
        self._count += 1
        return f"{prefix}{self._count}"

    # Instructions

    def do(self, instruction: str) -> None:
        self.region.lines.append(instruction + self.location)

    def value(self, instruction: str) -> str:
        """Run an instruction here and name its result."""
        return self._define(instruction + self.location, self.region)

    def pure(self, instruction: str, *operands: str) -> str:
        """Like `value`, for an instruction that cannot trap and depends only on `operands`.

        It is written once, and outside the loops in which its operands do not change.
        """
        known = self._numbered.get(instruction)
        if known is not None and known[1].is_open:
            return known[0]
        home = self.region
        lowest = max([self._depth_of.get(operand, 0) for operand in operands], default=0)
        for depth in range(home.depth, lowest, -1):
            kind = self._regions[depth].kind
            if kind == "cold":
                break
            if kind == "loop" or self.hoists_from_branches:
                home = self._regions[depth - 1]
        name = self._define(instruction, home)
        self._numbered[instruction] = name, home
        return name

    def once(self, instruction: str, state: object, before_loop: bool = False) -> str:
        """Like `value`, but reuses an earlier result of the same instruction if `state` was the same then."""
        key = f"{instruction};{state}"
        known = self._numbered.get(key)
        if known is None or not known[1].is_open:
            home = self._regions[-2] if before_loop else self.region
            known = self._numbered[key] = self._define(instruction + self.location, home), home
        return known[0]

    def foresee(self, instruction: str, state: object, result: str) -> None:
        """Tell `once` what an instruction would give here."""
        self._numbered[f"{instruction};{state}"] = result, self.region

    def is_invariant(self, operand: str) -> bool:
        """Whether this point is reached in every iteration of the innermost loop, with the same `operand`."""
        return self.region.kind == "loop" and not self.region.has_exit and self.depth_of(operand) < self.region.depth

    def depth_of(self, value: str) -> int:
        """How many regions surround the definition of a value."""
        return self._depth_of.get(value, 0)

    def _define(self, instruction: str, region: Region) -> str:
        self._count += 1
        name = f"%v{self._count}"
        region.lines.append(f"{name} = {instruction}")
        self._depth_of[name] = region.depth
        return name

    def alloca(self, type: str, align: int = 8, initial: str = "") -> str:
        """Stack memory that lasts as long as the function, however often this point is reached."""
        name = self.fresh("%s")
        self._allocas.append(f"{name} = alloca {type}, align {align}")
        if initial:
            self._allocas.append(f"store {type} {initial}, ptr {name}")
        return name

    def inside_alloca(self, type: str, block: str, index: int) -> str:
        """The address of an element of stack memory, which like the memory is known everywhere in the function."""
        name = self.fresh("%s")
        self._allocas.append(f"{name} = getelementptr {type}, ptr {block}, i64 {index}")
        return name

    def load(self, type: str, address: str) -> str:
        return self.value(f"load {type}, ptr {address}")

    def store(self, type: str, value: str, address: str) -> None:
        self.do(f"store {type} {value}, ptr {address}")

    def element(self, type: str, address: str, index: str | int) -> str:
        """The address `index` elements of `type` further on."""
        if index in (0, "0"):
            return address
        return self.pure(f"getelementptr {type}, ptr {address}, i64 {index}", address, str(index))

    def field(self, struct: str, address: str, number: int) -> str:
        return self.pure(f"getelementptr {struct}, ptr {address}, i32 0, i32 {number:d}", address)

    def call(self, returns: str, callee: str, *typed_args: str) -> str:
        """Call a symbol or a function pointer with arguments such as "i64 %v3". A void call gives ""."""
        instruction = f"call {returns} {callee}({', '.join(typed_args)})"
        if returns != "void":
            return self.value(instruction)
        self.do(instruction)
        return ""

    def call_external(self, returns: str, name: str, *args: tuple[str, str]) -> str:
        """Declare and call a function, given `(type, value)` pairs."""
        callee = self.module.declare(name, returns, *(type for type, _ in args))
        return self.call(returns, callee, *(f"{type} {value}" for type, value in args))

    # Control flow

    def label(self, name: str) -> None:
        """Start a block. The one before it must have ended."""
        self.region.lines.append(f"{name}:")
        self.region.block = name

    def _exit(self, instruction: str, onward: str) -> None:
        for region in self._regions:
            region.has_exit = True
        self.do(instruction)
        self.label(onward)

    def jump(self, label: str) -> None:
        self._exit(f"br label %{label}", self.fresh())

    def jump_if(self, condition: str, label: str, likely: bool | None = None) -> None:
        onward = self.fresh()
        self._exit(f"br i1 {condition}, label %{label}, label %{onward}{_WEIGHTS[likely]}", onward)

    def jump_unless(self, condition: str, label: str) -> None:
        onward = self.fresh()
        self._exit(f"br i1 {condition}, label %{onward}, label %{label}", onward)

    def ret(self, value: str = "") -> None:
        self._exit(f"ret {self._returns} {value}", self.fresh())

    def _open(self, kind: Literal["branch", "cold", "loop"], label: str) -> None:
        self.region = Region(kind, len(self._regions), label, [f"{label}:"])
        self._regions.append(self.region)

    def _close(self, successor: str) -> Region:
        self.do(f"br label %{successor}")
        closed = self._regions.pop()
        closed.is_open = False
        self.region = self._regions[-1]
        return closed

    def _attach(self, entry: str, regions: Sequence[Region], after: str) -> None:
        self.do(entry)
        for region in regions:
            self.region.lines += region.lines
        self.label(after)

    @contextmanager
    def when(self, condition: str, likely: bool | None = None) -> Iterator[None]:
        """Run the body of the `with` only where the i1 `condition` holds."""
        then, after = self.fresh(), self.fresh()
        self._open("cold" if likely is False else "branch", then)
        yield
        self._attach(f"br i1 {condition}, label %{then}, label %{after}{_WEIGHTS[likely]}", [self._close(after)], after)

    def choose(
        self,
        condition: str,
        then: Callable[[], str | None],
        otherwise: Callable[[], str | None],
        type: str = "",
        likely: bool | None = None,
    ) -> str:
        """Run one of two arms. With a `type`, each returns a value, and the result is that of the arm that ran."""
        first, second, after = self.fresh(), self.fresh(), self.fresh()
        arms, incoming = [], []
        for label, arm, is_cold in ((first, then, likely is False), (second, otherwise, likely is True)):
            self._open("cold" if is_cold else "branch", label)
            incoming.append(f"[{arm()}, %{self.region.block}]")
            arms.append(self._close(after))
        self._attach(f"br i1 {condition}, label %{first}, label %{second}{_WEIGHTS[likely]}", arms, after)
        return self.value(f"phi {type} {', '.join(incoming)}") if type else ""

    @contextmanager
    def loop(self) -> Iterator[Loop]:
        """Repeat the body of the `with` until it jumps to `done`."""
        loop = Loop(self.fresh(), self.fresh())
        self._open("loop", loop.next)
        yield loop
        self._attach(f"br label %{loop.next}", [self._close(loop.next)], loop.done)

    @contextmanager
    def count(self, start: str | int, stop: str | int) -> Iterator[Loop]:
        """Repeat the body of the `with` for each i64 `counter` in `range(start, stop)`."""
        top, following = self.fresh(), self.fresh("%v")
        loop = Loop(self.fresh(), self.fresh(), self.fresh("%v"))
        with self.when(self.pure(f"icmp slt i64 {start}, {stop}", str(start), str(stop))):
            before = self.region.block
            self._open("loop", top)
            self._depth_of[loop.counter] = self.region.depth
            self.do(f"{loop.counter} = phi i64 [{start}, %{before}], [{following}, %{loop.next}]")
            yield loop
            body = self._close(loop.next)
            body.lines += [
                f"{loop.next}:",
                f"{following} = add nsw i64 {loop.counter}, 1",
                f"{following}.end = icmp eq i64 {following}, {stop}",
                f"br i1 {following}.end, label %{loop.done}, label %{top}",
            ]
            self._attach(f"br label %{top}", [body], loop.done)
