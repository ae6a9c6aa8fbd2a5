"""PTX text to lists of instructions, with every name resolved."""

import re
from collections import ChainMap
from dataclasses import dataclass, field
from typing import TypeAlias

from kscript.errors import DeviceError
from kscript_cuda.simulator.memory import CONSTANTS, window


@dataclass(frozen=True, slots=True)
class Register:
    """`name` is unique in its kernel. A predicate has 1 bit."""

    name: str
    bits: int
    negated: bool = False


@dataclass(frozen=True, slots=True)
class Address:
    """`coordinates` are those of a tensor map."""

    base: "Operand"
    offset: int = 0
    coordinates: "tuple[Operand, ...]" = ()


@dataclass(slots=True)
class Label:
    position: int = -1


# An int is a literal's bits or a variable's address, and None is the destination `_`.
Operand: TypeAlias = "Register | Address | Label | tuple[Operand, ...] | int | None"


@dataclass(frozen=True, slots=True)
class Instruction:
    """`source` is the file and line that the last `.loc` named."""

    name: str
    modifiers: tuple[str, ...]
    operands: tuple[Operand, ...]
    guard: Register | None
    text: str
    source: tuple[str, int] | None


@dataclass(slots=True)
class Entry:
    """One kernel. `shared_bytes` is where the dynamic part of its shared memory starts."""

    name: str
    instructions: list[Instruction] = field(default_factory=list)
    parameter_bytes: int = 0
    shared_bytes: int = 0
    local_bytes: int = 0
    register_bytes: int = 0
    most_threads: int = 1024
    constants: bytes = b""


# What Python and numpy raise where PTX has operands of the wrong kind, type or number.
MALFORMED = (ArithmeticError, AssertionError, AttributeError, LookupError, RecursionError, TypeError, ValueError)
_MOST_BYTES = 1 << 19  # in a block's shared memory, a thread's local memory, or a kernel's parameters or constants
_DEEPEST = 64
_AXES = [f"%{name}.{axis}" for name in ("tid", "ntid", "ctaid", "nctaid") for axis in "xyz"]
_SPECIAL = {name: Register(name, 32) for name in (*_AXES, "%laneid", "%warpid")}

_COMMENT = re.compile(r"//.*|/\*[\s\S]*?(?:\*/|\Z)")
_FILE = re.compile(r'^[ \t]*\.file\s+(\d+)\s+"([^"]*)".*', re.M)
_ENTRY = re.compile(r"\.entry\s+([\w$]+)\s*(?:\(([^){]*)\)?)?([^{]*)\{?")
_VARIABLE = re.compile(
    r"\.(shared|local|global|const|param)\s+(?:\.align\s+(\d+)\s+)?\.[a-z]+(\d+)\s+(?:\.\w+\s*(?:\d+\s+)?)*"
    r"([\w$]+)\s*(?:\[(\d*)\])?(?:\s*=\s*\{?([^};]*))?"
)
_STATEMENT = re.compile(r"\s*+(?:([{}])|\.loc\s+(\d+)\s+(\d+).*|([\w$]+)\s*:(?!:)|([^;]*);)")
_INSTRUCTION = re.compile(r"(?:@(\S+)\s+)?([\w.:]+)(.*)", re.S)
_OPERAND = re.compile(r"\[[^][]*\]|\{[^{}]*\}|[^,\s]+(?:\s*[|+]\s*[^,\s]+)?")


def parse(text: str) -> dict[str, Entry]:
    files = dict(_FILE.findall(text))
    text = _COMMENT.sub("", _FILE.sub("", text))
    entries, outside, position = {}, "", 0
    while header := _ENTRY.search(text, position):
        outside += text[position : header.start()]
        try:
            reader = _EntryReader(header, outside, files)
            position = reader.read_body(text, header.end())
            entries[header[1]] = reader.finish()
        except MALFORMED as error:
            raise DeviceError(f"the simulator cannot read a declaration in the PTX of {header[1]}: {error}") from error
    return entries


def _literal(text: str) -> int:
    return int(text[2:], 16) if text[:2] in ("0f", "0F", "0d", "0D") else int(text.rstrip("U"), 0)


def _within_limit(size: int) -> int:
    if size > _MOST_BYTES:
        raise ValueError(f"it needs {size:,} bytes, and the limit is {_MOST_BYTES:,}")
    return size


@dataclass(slots=True)
class _Scope:
    """What one pair of braces declares. `%r<9>` declares the family `%r`."""

    number: int
    names: ChainMap[str, Operand]
    families: ChainMap[str, tuple[int, int]]


class _EntryReader:
    def __init__(self, header: re.Match[str], outside: str, files: dict[str, str]) -> None:
        self._entry = Entry(header[1])
        self._files = files
        self._scopes = [_Scope(0, ChainMap(dict(_SPECIAL)), ChainMap())]
        self._statements: list[tuple[str, _Scope, tuple[str, int] | None]] = []
        self._sizes = dict.fromkeys(("param", "shared", "local"), 0)
        self._dynamic: dict[str, int] = {}
        for variable in _VARIABLE.finditer(f"{outside} {header[2] or ''}"):
            self._declare_variable(variable)
        if limit := re.search(r"\.(?:maxntid|reqntid)\s+([\d,\s]+)", header[3]):
            self._entry.most_threads = 1
            for extent in limit[1].split(","):
                self._entry.most_threads *= int(extent)

    def read_body(self, text: str, position: int) -> int:
        source = None
        while self._scopes:
            statement = _STATEMENT.match(text, position)
            if statement is None:
                raise DeviceError(f"the PTX of {self._entry.name} ends in the middle of the kernel")
            position, scope = statement.end(), self._scopes[-1]
            brace, file, line, label, rest = statement.groups()
            if brace == "{":
                if len(self._scopes) == _DEEPEST:
                    raise ValueError(f"its braces go more than {_DEEPEST} deep")
                self._scopes.append(_Scope(position, scope.names.new_child(), scope.families.new_child()))
            elif brace:
                self._outermost = self._scopes.pop()
            elif file:
                source = (self._files.get(file, ""), int(line)) if int(line) else source
            elif label:
                scope.names[label] = Label(len(self._statements))
            elif rest.startswith(".reg"):
                self._declare_registers(rest)
            elif variable := _VARIABLE.match(rest):
                self._declare_variable(variable)
            elif rest and not rest.startswith(".pragma"):
                self._statements.append((rest, scope, source))
        return position

    def finish(self) -> Entry:
        entry = self._entry
        for name, alignment in self._dynamic.items():
            self._outermost.names[name] = self._place("shared", 0, alignment)
        entry.parameter_bytes, entry.shared_bytes, entry.local_bytes = self._sizes.values()
        entry.instructions = [self._instruction(*statement) for statement in self._statements]
        return entry

    # Declarations

    def _place(self, space: str, size: int, alignment: int) -> int:
        start = -(-self._sizes[space] // alignment) * alignment
        self._sizes[space] = _within_limit(start + size)
        return start

    def _declare_variable(self, variable: re.Match[str]) -> None:
        space, alignment, bits, name, count, initial = variable.groups()
        item = int(bits) // 8
        size, names = item * int(count or 1), self._scopes[-1].names
        if space == "shared" and count == "":
            self._dynamic[name] = int(alignment or item)
        elif space in self._sizes:
            names[name] = self._place(space, size, int(alignment or item))
        else:
            _within_limit(len(self._entry.constants) + max(size, item))
            values = [_literal(value.strip()) % (1 << 8 * item) for value in initial.split(",")] if initial else []
            names[name] = len(self._entry.constants) + (window(CONSTANTS) if space == "global" else 0)
            data = b"".join(value.to_bytes(item, "little") for value in values)
            self._entry.constants += data.ljust(-(-size // 16) * 16, b"\0")

    def _declare_registers(self, declaration: str) -> None:
        scope = self._scopes[-1]
        kind, *names = declaration.removeprefix(".reg").replace(",", " ").split()
        bits = 1 if kind == ".pred" else 32 if kind.endswith("x2") else int(kind.lstrip(".bsuf"))
        for name in names:
            family, _, count = name.rstrip(">").partition("<")
            self._entry.register_bytes += int(count or 1) * max(bits // 8, 1)
            if count:
                scope.families[family] = bits, scope.number
            else:
                scope.names[name] = Register(f"{name}@{scope.number}", bits)

    # Instructions

    def _instruction(self, text: str, scope: _Scope, source: tuple[str, int] | None) -> Instruction:
        text = " ".join(text.split())
        parts = _INSTRUCTION.match(text)
        try:
            if parts is None:
                raise ValueError(text)
            name, *modifiers = parts[2].split(".")
            operands = tuple(self._operand(operand, scope) for operand in _OPERAND.findall(parts[3]))
            guard = self._operand(parts[1], scope) if parts[1] else None
            assert guard is None or isinstance(guard, Register)
        except MALFORMED:
            raise DeviceError(f"the simulator does not know an operand of the PTX instruction `{text}`") from None
        return Instruction(name, tuple(modifiers), operands, guard, text, source)

    def _operand(self, text: str, scope: _Scope) -> Operand:
        text = text.strip()
        if text in scope.names:
            return scope.names[text]
        if text[0] == "[":
            place, _, rest = text[1:-1].partition(",")
            base, _, offset = place.partition("+")
            coordinates = self._operand(rest, scope) if rest else ()
            assert isinstance(coordinates, tuple)
            return Address(self._operand(base, scope), _literal(offset.strip() or "0"), coordinates)
        if text[0] == "{" or "|" in text:
            return tuple(self._operand(part, scope) for part in re.split(r"[,|]", text.strip("{}")))
        if text[0] == "!" and isinstance(register := self._operand(text[1:], scope), Register):
            return Register(register.name, register.bits, negated=True)
        if (family := text.rstrip("0123456789")) in scope.families:
            bits, number = scope.families[family]
            register = scope.names[text] = Register(f"{text}@{number}", bits)
            return register
        return None if text == "_" else _literal(text)
