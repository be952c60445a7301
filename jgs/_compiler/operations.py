"""The table of what a kernel can compute, by the names of JAX's primitives.

Both printers read it. The C++ functions that it names are in `include/operations.h`.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from jgs._structure.dtypes import KERNEL_FLOATS, is_float


class Rule(NamedTuple):
    """The C++ for floats, and for integers and booleans. `{0}` is the first operand and `{T}` its type."""

    floats: str | None
    integers: str | None = None
    fold: Callable[..., Any] | None = None  # It computes the same in NumPy, for steps on constants.
    cost: int = 1  # About how many instructions it takes.
    is_vectorized: bool = True  # Whether a CPU has its float32 form without a call to the C library.


def _function(name: str, cost: int = 20, *, is_vectorized: bool = False, operands: int = 1) -> Rule:
    listed = ", ".join(f"{{{number}}}" for number in range(operands))
    return Rule(f"{name}({listed})", cost=cost, is_vectorized=is_vectorized)


def _arithmetic(symbol: str, fold: Callable[..., Any]) -> Rule:
    return Rule(f"{{0}} {symbol} {{1}}", f"{{T}}(Unsigned({{0}}) {symbol} Unsigned({{1}}))", fold)


def _comparison(symbol: str, fold: Callable[..., Any]) -> Rule:
    return Rule(f"{{0}} {symbol} {{1}}", f"{{0}} {symbol} {{1}}", fold)


_POLYNOMIALS = ("Exp", "Expm1", "Log", "Log1p", "Tanh", "Sin", "Cos", "Erf", "Erfc")
_FROM_LIBRARY = (
    "Exp2",
    "Log2",
    "Cbrt",
    "Tan",
    "Asin",
    "Acos",
    "Atan",
    "Sinh",
    "Cosh",
    "Asinh",
    "Acosh",
    "Atanh",
)

RULES: dict[str, Rule] = {
    "add": _arithmetic("+", np.add),
    "sub": _arithmetic("-", np.subtract),
    "mul": _arithmetic("*", np.multiply),
    "div": Rule("Divide({0}, {1})", "Quotient({0}, {1})", cost=6),
    "rem": Rule("Fmod({0}, {1})", "Remainder({0}, {1})", cost=20, is_vectorized=False),
    "neg": Rule("-{0}", "{T}(0 - Unsigned({0}))", np.negative),
    "abs": Rule("Abs({0})", "{0} < 0 ? {T}(0 - Unsigned({0})) : {0}", np.abs),
    "sign": Rule("Sign({0})", "Sign({0})", cost=3),
    "max": Rule("Max({0}, {1})", "{0} < {1} ? {1} : {0}"),
    "min": Rule("Min({0}, {1})", "{1} < {0} ? {1} : {0}"),
    "eq": _comparison("==", np.equal),
    "ne": _comparison("!=", np.not_equal),
    "lt": _comparison("<", np.less),
    "le": _comparison("<=", np.less_equal),
    "gt": _comparison(">", np.greater),
    "ge": _comparison(">=", np.greater_equal),
    "and": Rule(None, "{0} & {1}", np.bitwise_and),
    "or": Rule(None, "{0} | {1}", np.bitwise_or),
    "xor": Rule(None, "{0} ^ {1}", np.bitwise_xor),
    "shift_left": Rule(None, "ShiftLeft({0}, {1})"),
    "shift_right_logical": Rule(None, "ShiftRight({0}, {1})"),
    "shift_right_arithmetic": Rule(None, "ShiftRightWithSign({0}, {1})"),
    "floor": _function("Floor", 1, is_vectorized=True),
    "ceil": _function("Ceil", 1, is_vectorized=True),
    "sqrt": _function("Sqrt", 6, is_vectorized=True),
    "rsqrt": _function("Rsqrt", 12, is_vectorized=True),
    "logistic": _function("Logistic", 10, is_vectorized=True),
    "fma": _function("Fma", 1, is_vectorized=True, operands=3),
    "fmuladd": _function("MultiplyAdd", 1, is_vectorized=True, operands=3),
    "atan2": _function("Atan2", operands=2),
    **{name.lower(): _function(name, is_vectorized=True) for name in _POLYNOMIALS},
    **{name.lower(): _function(name) for name in _FROM_LIBRARY},
    # No primitive has these names. `COMPOSED` and the lookups use them, and `{R}` is the result's type.
    "select": Rule(None, "{0} ? {2} : {1}", lambda which, no, yes: np.where(which, yes, no)),
    "cast": Rule("{R}({0})", "{R}({0})"),
    "same_bits": Rule("{R}(Bits({0}))", "FromBits(Unsigned({0}))"),
    "saturate": Rule("Saturate<{R}>({0})", cost=4),
    "to_float16": _function("RoundTo<float16>", 2, is_vectorized=True),
    "to_bfloat16": _function("RoundTo<bfloat16>", 2, is_vectorized=True),
    "round_to_even": _function("RoundToEven", 1, is_vectorized=True),
    "round_away": _function("Round", 4),
    "power": _function("Pow", 40, operands=2),
    "clip": Rule(None, "Clip({0}, {1})", cost=2),
    "is_inside": Rule(None, "IsInside({0}, {1})"),
}
TO_BOOLEAN = {"eq", "ne", "lt", "le", "gt", "ge", "is_inside"}

# Each reduction's operation.
REDUCTIONS = {
    "reduce_sum": "add",
    "reduce_prod": "mul",
    **{f"reduce_{name}": name for name in ("max", "min", "and", "or", "xor")},
}


# These primitives are written with others. Each gets a `kernel.Builder`, its operands, its result's type and
# its parameters.


def _bitcast(make: Any, x: int, *, dtype: np.dtype, **_: Any) -> int:
    return (
        make("same_bits", x, dtype=dtype)
        if is_float(dtype) != is_float(make[x].dtype)
        else make.convert(x, dtype)
    )


def _integer_pow(make: Any, x: int, *, dtype: np.dtype, y: int) -> int:
    if y < 0:
        return make("div", make.constant(1, dtype), _integer_pow(make, x, dtype=dtype, y=-y))
    if y < 2:
        return x if y else make.constant(1, dtype)
    half = _integer_pow(make, x, dtype=dtype, y=y // 2)
    return make("mul", make("mul", half, half), x) if y % 2 else make("mul", half, half)


def _select_n(make: Any, which: int, first: int, *cases: int, dtype: np.dtype) -> int:
    for number, case in enumerate(cases, 1):
        kind = make[which].dtype
        chosen = which if kind == np.bool_ else make("ge", which, make.constant(number, kind))
        first = make("select", chosen, first, case)
    return first


def _polynomial(make: Any, x: int, *coefficients: int, dtype: np.dtype, **_: Any) -> int:
    result = coefficients[-1]
    for coefficient in coefficients[-2::-1]:
        result = make("add", make("mul", result, x, is_private=True), coefficient)
    return result


COMPOSED: dict[str, Callable[..., int]] = {
    "add_any": lambda make, x, y, dtype: make("add", x, y),
    "square": lambda make, x, dtype: make("mul", x, x),
    "one_minus_square": lambda make, x, dtype: make(
        "mul", make("add", make.constant(1, dtype), x), make("sub", make.constant(1, dtype), x)
    ),
    "clamp": lambda make, low, x, high, dtype: make("min", make("max", low, x), high),
    "not": lambda make, x, dtype: make("xor", x, make.constant(np.invert(dtype.type(0)), dtype)),
    "is_finite": lambda make, x, dtype: make("lt", make("abs", x), make.constant(np.inf, make[x].dtype)),
    "round": lambda make, x, dtype, rounding_method: make(
        "round_to_even" if rounding_method else "round_away", x
    ),
    "pow": lambda make, x, y, dtype: make("power", x, make.convert(y, dtype)),
    "convert_element_type": lambda make, x, dtype, **_: make.convert(x, dtype),
    "bitcast_convert_type": _bitcast,
    "integer_pow": _integer_pow,
    "select_n": _select_n,
    "polynomial": _polynomial,
}


def is_kernel_type(dtype: Any) -> bool:
    return isinstance(dtype, np.dtype) and (dtype.name in KERNEL_FLOATS or dtype.kind in "iub")


def for_type(name: str, dtype: np.dtype) -> str:
    """On booleans, a sum is "or" and a product is "and"."""
    return {"add": "or", "mul": "and"}.get(name, name) if dtype.kind == "b" else name


def text_of(name: str, dtype: np.dtype) -> str | None:
    """The C++ of an operation whose first operand has this type, if it has any."""
    return RULES[name].floats if is_float(dtype) else RULES[name].integers
