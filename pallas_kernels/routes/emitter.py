"""Prints a kernel as the source of a `triton.jit` function. It needs neither Triton nor a GPU.

The kernel is traced to a jaxpr, and each equation becomes a line by its entry in `RULES`. To teach the
emitter a primitive, add an entry: a template for the expression, or a function that returns the results'
names.

Loads and stores are traced as reads and writes of `jax.new_ref`s, which JAX keeps in order even inside loops.
Those have no masks, so the mask and all else about an access ride on its index, the result of `_access`.
"""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.core import Literal, Primitive

from pallas_kernels.routes.base import Combine, Indices, Kernel, Ref

_program_id, _access = Primitive("program_id"), Primitive("access")
_program_id.def_abstract_eval(lambda axis: jax.core.ShapedArray((), np.int32))
_access.def_abstract_eval(lambda mask, *_, **__: jax.core.ShapedArray(mask.shape, np.int32))


class _TracedRef(Ref):
    def load(self, indices: Indices, mask: Array, other: Array) -> Array:
        return self.memory[_access.bind(mask, *indices, other, shape=self.shape, call="load", option="")]

    def store(self, indices: Indices, value: Array, mask: Array, *, reread: bool) -> None:
        self._write(indices, value, mask, "store", "" if reread else ", eviction_policy='evict_first'")

    def update(self, indices: Indices, value: Array, mask: Array, combine: Combine) -> None:
        self._write(indices, value, mask, f"atomic_{combine}", ", sem='relaxed'")

    def _write(self, indices: Indices, value: Array, mask: Array, call: str, option: str) -> None:
        self.memory[_access.bind(mask, *indices, shape=self.shape, call=call, option=option)] = value


def source_of(kernel: Kernel, name: str, arrays: Sequence[jax.ShapeDtypeStruct]) -> str:
    """A module that defines the function `name`, which takes a pointer to each of `arrays`."""

    def trace(*handles: Array) -> None:
        pairs = zip(handles, arrays, strict=True)
        refs = [_TracedRef(jax.new_ref(handle), array.shape, array.dtype) for handle, array in pairs]
        kernel(lambda axis: _program_id.bind(axis=axis), refs)

    with jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), ())):
        jaxpr = jax.make_jaxpr(trace)(*(jax.ShapeDtypeStruct((2,), array.dtype) for array in arrays))
    printer, pointers = Printer(), [f"array{index}" for index in range(len(arrays))]
    printer.say("import triton\nimport triton.language as tl\n\n\n@triton.jit")
    with printer.block(f"def {name}({', '.join(pointers)}):"):
        for pointer, array in zip(pointers, arrays, strict=True):
            printer.say(f"# {pointer} is {array.dtype}{list(array.shape)}.")
        printer.jaxpr(jaxpr, pointers)
    return "\n".join(printer.lines) + "\n"


class Printer:
    """Collects lines of source. A value is known by the text that stands for it."""

    def __init__(self) -> None:
        self.lines: list[str] = []
        self._depth = 0
        self._names = (f"v{number}" for number in itertools.count())

    def say(self, line: str) -> None:
        self.lines.append("    " * self._depth + line)

    def names(self, count: int) -> list[str]:
        return list(itertools.islice(self._names, count))

    def assign(self, names: Sequence[str], values: Sequence[str]) -> None:
        if names:
            self.say(f"{', '.join(names)} = {', '.join(values)}")

    def define(self, *values: str) -> list[str]:
        """Gives the values new names."""
        self.assign(names := self.names(len(values)), values)
        return names

    @contextmanager
    def block(self, head: str) -> Iterator[None]:
        self.say(head)
        self._depth, length = self._depth + 1, len(self.lines)
        yield
        if len(self.lines) == length:
            self.say("pass")
        self._depth -= 1

    def jaxpr(self, closed: Any, arguments: Sequence[Any]) -> list[Any]:
        """Prints the equations of a closed jaxpr, and returns its results."""
        jaxpr = closed.jaxpr
        known = dict(zip(jaxpr.invars, arguments, strict=True))
        known |= {
            var: _constant(value, var.aval) for var, value in zip(jaxpr.constvars, closed.consts, strict=True)
        }

        def read(atoms: Sequence[Any]) -> list[Any]:
            return [
                _constant(atom.val, atom.aval) if isinstance(atom, Literal) else known[atom] for atom in atoms
            ]

        for equation in jaxpr.eqns:
            if (rule := RULES.get(equation.primitive.name)) is None:
                raise _unsupported(f"the primitive {equation.primitive.name!r}")
            operands = read(equation.invars)
            results: Sequence[Any]
            if isinstance(rule, str):
                results = self.define(
                    rule.format(*operands, type=_type(equation.outvars[0].aval), **equation.params)
                )
            else:
                results = rule(self, equation, *operands)
            known.update(zip(equation.outvars, results, strict=True))
        return read(jaxpr.outvars)


def _unsupported(what: str) -> NotImplementedError:
    return NotImplementedError(f"jgs cannot print {what} as Triton source. Use backend='pallas' or 'xla'.")


def _type(aval: Any) -> str:
    return "tl.int1" if aval.dtype == bool else f"tl.{aval.dtype.name}"


def _constant(value: Any, aval: Any) -> str:
    """Constants are always typed, since Triton would promote a bare number by rules of its own."""
    if aval.shape:
        raise _unsupported(f"a constant of shape {aval.shape}")
    number = float(value) if jnp.issubdtype(aval.dtype, jnp.floating) else int(value)
    return f"tl.full([], {number if math.isfinite(number) else f'float({str(number)!r})'}, {_type(aval)})"


def _same(printer: Printer, equation: Any, *operands: str) -> Sequence[str]:
    return operands


def _address(printer: Printer, equation: Any, mask: str, *operands: str) -> list[Any]:
    """The result is not a name, but the parts from which `_load` and `_write` make their calls."""
    shape, terms = equation.params["shape"], []
    for axis, index in enumerate(operands[: len(shape)]):
        stride = math.prod(shape[axis + 1 :])
        index = f"{index}.to(tl.int64)" if math.prod(shape) >= 2**31 else index
        terms.append(index if stride == 1 else f"{index} * {stride}")
    return [(f"({' + '.join(terms)})", ", ".join([mask, *operands[len(shape) :]]), equation.params)]


def _load(printer: Printer, equation: Any, pointer: str, access: Any) -> list[str]:
    offsets, mask_and_other, _ = access
    return printer.define(f"tl.load({pointer} + {offsets}, {mask_and_other})")


def _write(printer: Printer, equation: Any, pointer: str, value: str, access: Any) -> list[None]:
    offsets, mask, params = access
    printer.say(f"tl.{params['call']}({pointer} + {offsets}, {value}, {mask}{params['option']})")
    return [None]


def _broadcast(printer: Printer, equation: Any, value: str) -> list[str]:
    shape, kept = equation.params["shape"], equation.params["broadcast_dimensions"]
    given = dict(zip(kept, equation.invars[0].aval.shape, strict=True))
    if 0 < len(kept) < len(shape):
        value += f"[{', '.join(':' if axis in kept else 'None' for axis in range(len(shape)))}]"
    grows = any(given.get(axis, 1) != size for axis, size in enumerate(shape)) or (shape and not kept)
    return printer.define(f"tl.broadcast_to({value}, {list(shape)})" if grows else value)


def _reshape(printer: Printer, equation: Any, value: str) -> list[str]:
    return printer.define(f"tl.reshape({value}, {list(equation.outvars[0].aval.shape)})")


def _iota(printer: Printer, equation: Any) -> list[str]:
    if len(shape := equation.params["shape"]) != 1 or equation.params["dtype"] != np.int32:
        raise _unsupported("an iota other than a vector of int32")
    return printer.define(f"tl.arange(0, {shape[0]})")


def _divide(printer: Printer, equation: Any, left: str, right: str) -> list[str]:
    """Triton's `//` and `%` round towards zero, as those of `lax` do."""
    return printer.define(f"{left} {'//' if equation.outvars[0].aval.dtype.kind in 'iu' else '/'} {right}")


def _select(printer: Printer, equation: Any, which: str, *cases: str) -> list[str]:
    if len(cases) != 2:
        raise _unsupported(f"a select_n of {len(cases)} cases")
    return printer.define(f"tl.where({which}, {cases[1]}, {cases[0]})")


def _reduce(printer: Printer, equation: Any, value: str) -> list[str]:
    """Like Pallas' lowering, and unlike XLA, `tl.max` and `tl.min` drop NaN."""
    for axis in sorted(equation.params["axes"], reverse=True):
        value = f"tl.{equation.primitive.name.removeprefix('reduce_')}({value}, {axis})"
    return printer.define(value)


def _dot(printer: Printer, equation: Any, left: str, right: str) -> list[str]:
    if equation.params["dimension_numbers"] != (((1,), (0,)), ((), ())):
        raise _unsupported("a dot_general other than the product of two matrices")
    precision = "ieee" if lax.Precision.HIGHEST in (equation.params["precision"] or ()) else "tf32"
    if precision == "tf32" and equation.invars[0].aval.dtype == np.float32:
        left, right = _round_to_tf32(printer, left), _round_to_tf32(printer, right)
    return printer.define(
        f"tl.dot({left}, {right}, input_precision={precision!r}).to({_type(equation.outvars[0].aval)})"
    )


def _round_to_tf32(printer: Printer, value: str) -> str:
    """Tensor cores ignore the last 13 bits of a float32, which would shrink every product.

    Adding half of the last bit that they keep makes that a rounding to nearest. The sum could turn a NaN
    into zero and the largest numbers into infinity, so those stay as they are.
    """
    rounded = f"({value}.to(tl.int32, bitcast=True) + 0x1000).to(tl.float32, bitcast=True)"
    return printer.define(f"tl.where(tl.abs({value}) < 3.4e38, {rounded}, {value})")[0]


def _inline(printer: Printer, equation: Any, *operands: str) -> list[Any]:
    return printer.jaxpr(equation.params["jaxpr"], operands)


def _cond(printer: Printer, equation: Any, index: str, *operands: str) -> list[str]:
    if len(branches := equation.params["branches"]) != 2:
        raise _unsupported(f"a switch of {len(branches)} branches")
    results = printer.names(len(equation.outvars))
    for head, branch in zip((f"if {index} != 0:", "else:"), branches[::-1], strict=True):
        with printer.block(head):
            printer.assign(results, printer.jaxpr(branch, operands))
    return results


def _loop(printer: Printer, steps: str, body: Any, operands: Sequence[str]) -> list[str]:
    """A `for` loop over a body whose arguments are some constants, and then the values that it returns."""
    constants = len(operands) - len(body.jaxpr.outvars)
    carried = printer.define(*operands[constants:])
    with printer.block(f"for {printer.names(1)[0]} in range({steps}):"):
        printer.assign(carried, printer.jaxpr(body, [*operands[:constants], *carried]))
    return carried


def _scan(printer: Printer, equation: Any, *operands: str) -> list[str]:
    """`fori_loop` is a scan over nothing where its bounds are known while tracing."""
    body = equation.params["jaxpr"]
    outer, inner = [*equation.invars, *equation.outvars], [*body.jaxpr.invars, *body.jaxpr.outvars]
    if any(one.aval.shape != other.aval.shape for one, other in zip(outer, inner, strict=True)):
        raise _unsupported("a scan over arrays")
    return _loop(printer, equation.params["length"], body, operands)


def _while(printer: Printer, equation: Any, *operands: str) -> list[str]:
    """Takes only the `while` of a `fori_loop`, and prints it as a `for`.

    Triton moves the values that a `while` carries between layouts through shared memory, at every step.
    """
    test, body = equation.params["cond_jaxpr"].jaxpr, equation.params["body_jaxpr"]
    skipped = equation.params["cond_nconsts"]
    start = operands[len(operands) - len(equation.outvars) :]
    known = dict(zip(test.invars, [*operands[:skipped], *start], strict=True))
    following = dict(zip(test.invars[skipped:], body.jaxpr.outvars, strict=True))
    current = dict(zip(test.invars[skipped:], body.jaxpr.invars[-len(start) :], strict=True))
    if [each.primitive.name for each in test.eqns] == ["lt"]:
        counter, stop = test.eqns[0].invars
        is_fixed = isinstance(stop, Literal) or following.get(stop) is current.get(stop)
        counts_up = any(
            each.primitive.name == "add" and each.outvars[0] is following.get(counter)
            and each.invars[0] is current[counter] and getattr(each.invars[1], "val", None) == 1
            for each in body.jaxpr.eqns
        )  # fmt: skip
        if is_fixed and counts_up:
            end = _constant(stop.val, stop.aval) if isinstance(stop, Literal) else known[stop]
            return _loop(printer, f"{known[counter]}, {end}", body, operands[skipped:])
    raise _unsupported("a while_loop other than that of a fori_loop")


_ARITHMETIC = {"add": "+", "sub": "-", "mul": "*", "rem": "%"}
_BITWISE = {"and": "&", "or": "|", "xor": "^", "shift_right_arithmetic": ">>"}
_COMPARISONS = {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}

# A template gets the operands by position, the equation's parameters by name, and the result's `type`.
RULES: dict[str, str | Callable[..., Sequence[Any]]] = {
    **{name: f"{{0}} {sign} {{1}}" for name, sign in (_ARITHMETIC | _BITWISE | _COMPARISONS).items()},
    "neg": "-{0}",
    "not": "~{0}",
    "abs": "tl.abs({0})",
    "exp": "tl.exp({0})",
    "max": "tl.maximum({0}, {1}, tl.PropagateNan.ALL)",
    "min": "tl.minimum({0}, {1}, tl.PropagateNan.ALL)",
    "convert_element_type": "{0}.to({type})",
    "bitcast_convert_type": "{0}.to({type}, bitcast=True)",
    "program_id": "tl.program_id({axis})",
    "div": _divide,
    "select_n": _select,
    "iota": _iota,
    "broadcast_in_dim": _broadcast,
    "reshape": _reshape,
    "reduce_sum": _reduce,
    "reduce_max": _reduce,
    "reduce_min": _reduce,
    "dot_general": _dot,
    "copy": _same,
    "new_ref": _same,
    "access": _address,
    "get": _load,
    "swap": _write,
    "jit": _inline,
    "cond": _cond,
    "scan": _scan,
    "while": _while,
}
