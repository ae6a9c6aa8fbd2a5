"""The functions that a `Call` may name."""

# Float arguments and a result of the same type. `mathlib` defines these from operators and primitives.
MATH = {
    **dict.fromkeys(("exp", "exp2", "expm1", "log", "log2", "log10", "log1p", "rsqrt"), 1),
    **dict.fromkeys(("sin", "cos", "tan", "asin", "acos", "atan", "sinh", "cosh", "tanh", "erf", "sigmoid"), 1),
    "atan2": 2,
    "pow": 2,  # on integers too, where it wraps and a negative exponent truncates towards zero
}

# Exact operations that an emitter translates itself, with their number of arguments.
PRIMITIVES = {
    **dict.fromkeys(("sqrt", "floor", "ceil", "trunc", "rint", "isnan", "isinf"), 1),
    "abs": 1,  # on integers too
    "copysign": 2,
    "fma": 3,
}

# Primitives that only `mathlib` and lowering use.
INTERNAL = {
    "muladd": 3,  # a * b + c, fused where the machine can
    "reinterpret": 1,  # the same bits as another type of the same width
    "fmod": 2,  # C's exact remainder
    "lookup": None,  # (index, *constants): the constant at an index that is in range
    "opaque": 1,  # an int64 as it is, in a loop too short to be worth stepping what depends on it
    "address": 1,  # the int64 address of a Load, which is not read
}
