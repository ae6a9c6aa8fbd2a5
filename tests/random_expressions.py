"""Random expressions over the arrays, loops and locals in scope, with indices that stay in range."""

from dataclasses import dataclass

FLOATS = ["float32", "float64", "float16", "bfloat16"]
SIGNED, UNSIGNED = ["int32", "int64", "int8", "int16"], ["uint8", "uint16", "uint32", "uint64"]
MATH = [
    "exp",
    "exp2",
    "expm1",
    "log",
    "log2",
    "log10",
    "log1p",
    "sqrt",
    "rsqrt",
    "sin",
    "cos",
    "tan",
    "asin",
    "acos",
    "atan",
    "sinh",
    "cosh",
    "tanh",
    "erf",
    "sigmoid",
]
EXACT_MATH = ["abs", "ks.floor", "ks.ceil", "np.trunc", "np.rint", "ks.sqrt", "-"]


@dataclass(frozen=True)
class Loop:
    """`size` is a number, a symbol, or a symbol plus 2."""

    name: str
    size: int | str


@dataclass(frozen=True)
class Dim:
    """The sum of `terms`, each a factor and a size, and of `border`."""

    terms: tuple
    border: int = 0

    def __str__(self):
        parts = [f"{factor} * ({size})" if factor > 1 else str(size) for factor, size in self.terms]
        return " + ".join(parts + [str(self.border)] * bool(self.border))


@dataclass(frozen=True)
class Array:
    name: str
    dtype: str
    dims: tuple
    is_made: bool = False


def kind_of(dtype):
    return "bool" if "bool" in dtype else "float" if "float" in dtype else "int"


class Expressions:
    def __init__(self, random, rich):
        self.random, self.rich, self.count = random, rich, 0
        self.arrays, self.parameters, self.loops, self.locals, self.scalars, self.read = [], [], [], {}, {}, set()
        self.sizes = [self.pick([name, name, self.pick([1, 2, 3, 4, 7, 8, 12, 16])]) for name in "MNK"]
        if rich:  # uint64 and a signed type would make a float
            integers = self.pick([SIGNED + UNSIGNED[:3], UNSIGNED])
            self.integers, self.floats = random.sample(integers, 2), random.sample(FLOATS, 2)
            self.dtypes = [*self.integers, *self.floats, "bool_"]
        else:
            self.integers, self.floats = [self.pick(SIGNED[:2] * 3 + ["uint8"])], [self.pick(FLOATS[:2] * 3 + FLOATS)]
            self.dtypes = self.pick([self.integers, self.floats, self.integers + self.floats])

    def pick(self, choices):
        return self.random.choice(choices)

    def chance(self, probability):
        return self.random.randrange(100) < 100 * probability

    def fresh(self, prefix):
        self.count += 1
        return f"{prefix}{self.count}"

    def dtype(self, numeric=False):
        return self.pick([dtype for dtype in self.dtypes if not (numeric and "bool" in dtype)])

    def new_input(self, loops, dtype, plain=False):
        dims = [Dim(((1, loop.size),)) for loop in loops]
        for n, loop in enumerate(loops):
            if not plain and self.chance(0.35):
                window = Dim(((1, loop.size), (1, self.pick(self.loops).size)))
                dims[n] = self.pick([Dim(dims[n].terms, 1), Dim(dims[n].terms, 2), Dim(((2, loop.size),)), window])
        array = Array(self.fresh("x"), dtype, tuple(dims))
        self.arrays.append(array)
        self.parameters.append(array)
        return array

    def walkers(self, size):
        """The ways to walk along `size`, each with how far it stays from the end."""
        found = [(loop, 0) for loop in self.loops if loop.size == size]
        return found + [(loop, 2) for loop in self.loops if f"{loop.size} + 2" == size]

    def readable(self, kind):
        """An array of this kind that the loops in scope can index, made on the spot if need be."""
        known = [
            array
            for array in self.arrays
            if kind in (None, kind_of(array.dtype))
            and all(self.walkers(size) or isinstance(size, int) for dim in array.dims for _, size in dim.terms)
        ]
        made = [array for array in known if array.is_made]
        if made and self.chance(0.75):
            return self.pick([made[-1], *made])
        if known and self.chance(0.5 if len(self.parameters) < 6 else 1):
            return self.pick(known)
        loops = [loop for loop in self.loops if self.chance(0.8)][-3:]
        loops = self.random.sample(loops, len(loops)) if self.chance(0.25) else loops
        dtypes = {"int": self.integers, "float": self.floats, "bool": ["bool_"], None: self.dtypes}[kind]
        return self.new_input(loops, self.pick(dtypes))

    def position(self, size, taken):
        walkers = self.walkers(size)
        if not walkers:
            return (
                f"{self.pick(self.loops).name} % {size}" if self.loops and self.chance(0.5) else self.pick(["0", "-1"])
            )
        loop, room = self.pick([pair for pair in walkers if pair[0] not in taken] or walkers)
        taken.add(loop)
        if room:
            return loop.name + self.pick(["", " + 1", " + 2"])
        if self.chance(0.82):
            return loop.name
        i = loop.name
        if self.chance(0.25):
            return f"int({self.new_input([loop], self.pick(self.integers), plain=True).name}[{i}]) % ({size})"
        return self.pick(
            [
                f"{size} - 1 - {i}",
                f"{i} // 2",
                f"max({i} - 1, 0)",
                f"min({i} + 1, {size} - 1)",
                f"({i} + 1) % ({size})",
                "0",
            ]
        )

    def cell(self, array):
        indices, taken = [], set()
        for dim in array.dims:
            parts = [(factor, self.position(size, taken)) for factor, size in dim.terms]
            text = " + ".join(f"{factor} * ({at})" if factor > 1 else at for factor, at in parts)
            offset = self.random.randrange(dim.border + parts[0][0])
            indices.append(text.replace("-1", "0") + f" + {offset}" * bool(offset) if text != "-1" else text)
        return f"{array.name}[{', '.join(indices) or '()'}]"

    def leaf(self, kind):
        """Never a constant, so that no literal is folded into one that does not fit."""
        own = [name for name, dtype in self.locals.items() if kind_of(dtype) == kind]
        if own and self.chance(0.5):
            return self.pick(own)
        if kind == "int" and self.loops and self.chance(0.1):
            return self.pick(self.loops).name
        if self.chance(0.06):
            dtype = self.pick({"int": self.integers, "float": self.floats, "bool": ["bool_"]}[kind])
            self.scalars[name := self.fresh("s")] = self.pick([kind, f"ks.{dtype}"])
            return name
        array = self.readable(kind)
        self.read.add(array.name)
        return self.cell(array)

    def operand(self, kind, depth):
        if kind == "bool" or self.chance(0.75):
            return self.expression(kind, depth)
        return self.pick(
            ["1", "2", "3", "0", "7", "64", "100"] + ["0.5", "-2.0", "0.1", "-0.0"] * 2 * (kind == "float")
        )

    def expression(self, kind, depth):
        if depth <= 0 or self.chance(0.2):
            return self.leaf(kind)
        forms = {"int": self.integer_forms, "float": self.float_forms, "bool": self.bool_forms}[kind]()
        parts = {
            "x": lambda: self.expression(kind, depth - 1),
            "y": lambda: self.operand(kind, depth - 1),
            "c": lambda: self.condition(depth - 1),
            **{name[0]: lambda name=name: self.expression(name, depth - 1) for name in ("int", "float", "bool")},
            "n": lambda: self.expression(kind_of(self.dtype(numeric=True)), depth - 1),
        }
        return self.pick(forms).format_map(_Lazy(parts))

    def integer_forms(self):
        forms = ["({x} + {y})", "({x} - {y})", "({y} * {x})"] * 3 + [
            "max({x}, {y})",
            "({x} if {c} else {y})",
            "({x} // {y})",
        ]
        if not self.rich:
            return forms
        forms += [f"({{x}} {operator} {{y}})" for operator in ("//", "%", "&", "|", "^", "<<", ">>", "**")]
        forms += ["({y} % {x})", "({y} >> {x})", "(-{x})", "(~{x})", "abs({x})", "min({y}, {x})", "({x} + {b})"]
        casts = [f"ks.{dtype}({{{source}}})" for dtype in self.integers for source in "ifb"]
        return forms + casts + ["int({f})", "round({f})", "math.floor({f})", "({x} or {y})", "({x} and {y})"]

    def float_forms(self):
        forms = ["({x} + {y})", "({x} - {y})", "({y} * {x})"] * 3 + [
            "max({x}, {y})",
            "({x} if {c} else {y})",
            "({x} / 4)",
        ]
        if not self.rich:
            return forms
        forms += [
            "({x} / {y})",
            "({y} / {x})",
            "({x} // {y})",
            "({x} % {y})",
            "({x} ** 2)",
            "min({y}, {x})",
            "({i} / {i})",
        ]
        forms += ["({x} + {i})", "({x} * {b})", "ks.fma({x}, {y}, {y})", "np.copysign({x}, {y})", "float({n})"]
        forms += [f"{self.pick(EXACT_MATH)}({{x}})"] * 4 + [f"ks.{self.pick(MATH)}({{x}})"] * 2
        casts = [f"ks.{dtype}({{{source}}})" for dtype in self.floats for source in "ifb"]
        return forms + casts + [self.pick(["ks.atan2({x}, {y})", "({x} ** {y})"]), "ks.if_then_else({c}, {y}, {x})"]

    def bool_forms(self):
        forms = [
            f"({{n}} {operator} {self.pick(['{n}', '0', '2'])})" for operator in ("<", "<=", ">", ">=", "==", "!=")
        ]
        if not self.rich:
            return forms
        forms += [f"({{x}} {operator} {{x}})" for operator in ("and", "or", "&", "|", "^", "==")]
        return [
            *forms,
            "(not {n})",
            "bool({n})",
            "ks.isnan({f})",
            "np.isinf({f})",
            "(0 <= {n} < {n})",
            "({i} in (1, 3))",
        ]

    def condition(self, depth=1):
        if self.loops and self.chance(0.35):
            i, j = self.pick(self.loops).name, self.pick(self.loops).name
            return self.pick([f"{i} > 0", f"{i} % 2 == 0", f"{i} <= {j}", f"{i} + {j} < 5", f"1 <= {i} < 4"])
        return self.expression("bool", depth) if self.rich else f"{self.leaf(kind_of(self.dtype()))} > 0"

    def value(self, dtype, depth=None):
        """What a store into `dtype` takes, which in a rich kernel may be of any type."""
        kind = kind_of(self.dtype() if self.rich and self.chance(0.2) else dtype)
        return self.expression(kind, self.pick([1, 2, 3] if self.rich else [0, 1, 1, 2]) if depth is None else depth)

    def typed(self, dtype, depth=None):
        return f"ks.{dtype}({self.value(dtype, self.pick([0, 0, 1]) if depth is None else depth)})"


class _Lazy(dict):
    """Gives `str.format_map` a new expression for each field."""

    def __getitem__(self, field):
        return super().__getitem__(field)()
