"""Every operation of the kernels' table, in every type, against JAX's own on the CPU."""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import programs
import pytest
from jax import lax

import jgs
from jgs._compiler import operations
from jgs._compiler.program import flatten

FLOATS = [np.float32, np.float64, np.float16, jnp.bfloat16]
INTEGERS = [np.int8, np.uint8, np.int16, np.uint16, np.int32, np.uint32, np.int64, np.uint64]


def _named(names):
    """A function that this JAX lacks is left out."""
    return {name: getattr(lax, name) for name in names.split() if hasattr(lax, name)}


def _unary(names):
    return {name: lambda x, y, function=function: function(x) for name, function in _named(names).items()}


def _reductions(names):
    return {
        name: lambda x, y, function=function: function(x, tuple(range(x.ndim)))
        for name, function in _named(" ".join(f"reduce_{each}" for each in names.split())).items()
    }


ON_ALL = {
    **_named("max min eq ne lt le gt ge"),
    **_reductions("max min"),
    "select": lambda x, y: lax.select(x < y, x, y),
    "select_n": lambda x, y: lax.select_n((x < y).astype(np.int32) + (x != y), x, y, lax.max(x, y)),
    **{f"to {np.dtype(each)}": lambda x, y, each=each: x.astype(each) for each in [*FLOATS, *INTEGERS, bool]},
}
ON_NUMBERS = {
    **_named("add sub mul div rem"),
    **_unary("neg sign square"),
    "abs": lambda x, y: jnp.abs(x),
    "clamp": lambda x, y: lax.clamp(y, x, jnp.ones_like(x)),
    "cube": lambda x, y: x**3,
}
ON_FLOATS = {
    **_named("atan2 pow"),
    **_unary("floor ceil round sqrt rsqrt cbrt logistic is_finite exp exp2 expm1 log log2 log1p erf erfc"),
    **_unary("sin cos tan asin acos atan sinh cosh tanh asinh acosh atanh one_minus_square"),
    "round to even": lambda x, y: jnp.round(x),
    "inverse square": lambda x, y: x**-2,
    "integer power": lambda x, y: lax.pow(x, jnp.where(y > 0, 3, 2).astype(np.int32)),
    "through a negative zero": lambda x, y: jnp.exp(1 / -x),
    "sum": lambda x, y: jnp.abs(x).sum(),
    "product": lambda x, y: jnp.clip(x, -1.5, 1.5).prod(),
    **({"fmuladd": lambda x, y: lax.fmuladd(x, y, x * 0)} if hasattr(lax, "fmuladd") else {}),
    **({"fma": lambda x, y: lax.fma(x, y, x * 0)} if hasattr(lax, "fma") else {}),
    **(
        {"polynomial": lambda x, y: lax.polynomial(abs(x), [abs(y), abs(x)])}
        if hasattr(lax, "polynomial")
        else {}
    ),
}
ON_BITS = {
    **_named("bitwise_and bitwise_or bitwise_xor"),
    **_unary("bitwise_not"),
    **_reductions("and or xor"),
    "dot": lambda x, y: jnp.dot(x.ravel(), y.ravel()),
}
ON_INTEGERS = {**_named("shift_left shift_right_logical shift_right_arithmetic"), **_reductions("sum prod")}


def _without_low_bits(x, y):
    """JAX's own derivative of `erfc` does this."""
    bits = lax.bitcast_convert_type(x, np.dtype(f"i{x.dtype.itemsize}"))
    return lax.bitcast_convert_type(bits & -4096, x.dtype)


def functions_of(dtype):
    if dtype in FLOATS[:2]:
        return ON_ALL | ON_NUMBERS | ON_FLOATS | {"without low bits": _without_low_bits}
    if dtype is bool:
        return ON_ALL | ON_BITS
    return ON_ALL | ON_NUMBERS | (ON_FLOATS if dtype in FLOATS else ON_BITS | ON_INTEGERS)


def pairs_of(dtype):
    """`[2, 256]`: all pairs of sixteen values."""
    if dtype in FLOATS:
        values = np.array([0, 0.0625, 0.5, 1, 2.5, 11, np.inf, np.nan])
        values = np.concatenate([values, -values]).astype(dtype)
    elif dtype is bool:
        values = np.arange(16) < 9
    else:
        low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
        values = np.array([0, 1, 2, 3, 7, 8, 31, 32, 64, 100, -1, -2, -7]).astype(dtype)
        values = np.concatenate([values, np.array([low, high, high - 1], dtype)])
    return np.array(list(itertools.product(values, repeat=2)), dtype).T


def through_kernels(functions, backend, x, y):
    """Each function's results for every row of `x` and `y`."""
    return jgs.propagate(
        lambda source, destination, edge: {name: each(*edge) for name, each in functions.items()},
        np.zeros((2, len(x)), int),
        "none",
        edge=(x, y),
        num_segments=1,
        backend=backend,
    )


def assert_same(got, want, rtol, note):
    assert got.dtype == want.dtype, note
    if not jnp.issubdtype(want.dtype, jnp.floating):
        np.testing.assert_array_equal(got, want, note)
        return
    got, want = np.asarray(got, float), np.asarray(want, float)
    np.testing.assert_allclose(got, want, rtol, 1e-30, err_msg=note)
    np.testing.assert_array_equal(
        np.signbit(got[want == 0]), np.signbit(want[want == 0]), f"{note}: zeros' signs"
    )


def _case(dtype, shape):
    is_usual = dtype in (np.float32, np.int8, bool) and shape
    marks = [] if is_usual else [pytest.mark.thorough, pytest.mark.slow]
    return pytest.param(
        dtype, shape, id=f"{np.dtype(dtype)}-{'vectors' if shape else 'scalars'}", marks=marks
    )


@pytest.mark.parametrize(
    ("dtype", "shape"), [_case(*each) for each in itertools.product([*FLOATS, *INTEGERS, bool], [(16,), ()])]
)
@pytest.mark.slow
def test_every_operation_gives_what_jax_does(dtype, shape, backend):
    if backend == "xla":
        pytest.skip("it has no table")
    functions, (x, y) = functions_of(dtype), pairs_of(dtype).reshape(2, -1, *shape)
    run = functools.partial(through_kernels, functions, backend)
    is_half = dtype in FLOATS and np.dtype(dtype).itemsize == 2

    with jax.enable_x64():
        assert not jgs.fusion_report(run, x, y).left
        lowered = jax.jit(run).lower(x, y)
        assert "propagate" in programs.kernel_names(lowered.as_text(debug_info=True), backend)
        found = lowered.compile()(x, y)
        with jax.default_device(jax.devices("cpu")[0]):
            wanted = jax.jit(
                lambda x, y: {name: expected_of(each, x, y, is_half) for name, each in functions.items()}
            )(x, y)
    rtol = 8 * float(jnp.finfo(dtype).eps) / (8 if is_half else 1) if dtype in FLOATS else 0
    for name in functions:
        assert_same(found[name], wanted[name], rtol, name)


def expected_of(function, x, y, is_half):
    """A half type is computed in float32, and rounded once."""
    wide = jax.vmap(function)(*(each.astype(np.float32) if is_half else each for each in (x, y)))
    return wide.astype(jax.eval_shape(function, x[0], y[0]).dtype)


def test_those_functions_cover_the_table():
    used = {"add_any"}  # Every gradient has it.
    with jax.enable_x64():
        for dtype in np.float32, np.int32:
            for function in functions_of(dtype).values():
                used.update(
                    step.name for step in flatten(jax.make_jaxpr(function)(*np.ones((2, 8), dtype))).steps
                )
    table = {*operations.RULES, *operations.COMPOSED, *operations.REDUCTIONS}
    assert {name for name in table if hasattr(lax, f"{name}_p")} <= used


ACTIVATIONS = """celu elu gelu glu hard_sigmoid hard_silu hard_tanh identity leaky_relu log_sigmoid
log_softmax logsumexp mish relu relu6 selu sigmoid silu soft_sign softmax softplus sparse_plus sparse_sigmoid
squareplus standardize tanh""".split()  # noqa: SIM905
_ACTIVATIONS = [
    *(getattr(jax.nn, name) for name in ACTIVATIONS),
    functools.partial(jax.nn.gelu, approximate=False),
]


@pytest.mark.thorough
@pytest.mark.parametrize("part", range(3))
@pytest.mark.slow
def test_every_activation_is_fused_to_the_second_order(part, backend):
    x = np.random.default_rng(0).normal(0, 2, (3, 16)).astype(np.float32)

    def message(source, destination, edge):
        return [each(source * destination) for each in _ACTIVATIONS[part::3]]

    def second(results):
        first = jax.grad(lambda x: sum(jnp.sin(each).sum() for each in results(x)))
        return jax.grad(lambda x: jnp.sin(first(x) / 16).sum())

    fused = second(
        lambda x: jgs.propagate(message, ([0, 1, 2], [1, 2, 0]), source=x, destination=x, backend=backend)
    )
    with jax.enable_x64(), jax.default_device(jax.devices("cpu")[0]):
        plain = second(lambda x: jax.vmap(message)(x, jnp.roll(x, -1, 0), None))
        wanted = np.asarray(jax.jit(plain)(x.astype(float)))
    np.testing.assert_allclose(jax.jit(fused)(x), wanted, 1e-3, 1e-5 * abs(wanted).max())
    assert backend == "xla" or not jgs.fusion_report(fused, x).left


@pytest.mark.thorough_on_xla
@pytest.mark.parametrize("shape", [(128, 128), (128, 4)])
def test_a_half_product_that_overflows_its_type_is_kept(shape, backend):
    def message(source, destination, edge):
        return (edge @ matrix) * source

    matrix, edge = np.full(shape, 8, np.float16), np.full((5, 128), 100, np.float16)
    source = np.full((1, shape[1]), 0.001, np.float16)
    out = jgs.propagate(message, np.zeros((2, 5), int), source=source, edge=edge, backend=backend)
    assert out.dtype == np.float16 and (out == 512).all()


def test_a_step_with_an_unknown_parameter_is_left_to_xla(backend):
    x = np.full((1, 8), 100, np.int8)
    try:
        lax.mul(x, x, out_dtype=np.int32)
    except TypeError:
        pytest.skip("this JAX's mul has no out_dtype")
    out = jgs.propagate(
        lambda s, d, e: lax.mul(s + d, e, out_dtype=np.int32),
        ([0], [0]),
        source=x,
        destination=0 * x,
        edge=x,
        backend=backend,
    )
    assert out.dtype == np.int32 and (out == 10_000).all()
