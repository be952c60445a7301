"""What the array functions accept and refuse, and which back end `auto` gives them."""

import warnings

import jax
import jax.numpy as jnp
import numpy as np
import programs
import pytest
from numpy.testing import assert_array_equal

import jgs
from jgs import _backends

X, INDICES = np.arange(12, dtype=np.float32).reshape(4, 3), np.array([1, 1])
SQUARE = np.zeros((64, 64), np.int32)


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda: jgs.take_along_axis(X, INDICES, 0), ValueError, "rank of x"),
        (lambda: jgs.take_along_axis(X, np.zeros((2, 2), int), 0), ValueError, "match or be 1"),
        (lambda: jgs.take_along_axis(X, np.zeros((2, 3)), 0), TypeError, "must hold integers"),
        (lambda: jgs.take_along_axis(X > 0, np.zeros((2, 3), int), 0), TypeError, "Convert booleans"),
        (lambda: jgs.scatter(X, np.zeros((2, 2), int), X[:2, :2]), ValueError, r"indices has shape \(2, 2\)"),
        (lambda: jgs.scatter(X, np.zeros((2, 1, 1), int), 1), ValueError, "one axis or as many"),
        (lambda: jgs.scatter_add(X, INDICES, X), ValueError, r"updates has shape \(4, 3\).*\(2, 3\)"),
        (lambda: jgs.scatter_add(X, INDICES, X[0]), ValueError, r"updates has shape \(3,\)"),
        (lambda: jgs.scatter_add(X, INDICES, 1, 2), ValueError, "axis=2 is not an axis"),
        (lambda: jax.jit(jgs.scatter_add)(X, INDICES, 1, 0), TypeError, "static under jit"),
        (lambda: jgs.scatter_add(X, np.array([2**32 + 1]), 1), ValueError, "does not fit int32"),
        (lambda: jgs.scatter_add(X.astype(np.int8), INDICES, 300), ValueError, "does not fit int8"),
        (lambda: jgs.scatter_add(X, INDICES, 1, backend="cpu"), ValueError, "no scatter kernels"),
    ],
)
def test_refusals(call, error, words):
    with pytest.raises(error, match=words):
        call()


def test_types_and_flattening():
    assert jgs.scatter_add(X.astype(np.int32), INDICES, 0.5)[1].tolist() == [4, 5, 6]
    assert jgs.scatter(X.astype(np.float16), INDICES, 0.5).dtype == np.float16
    assert jgs.take_along_axis(X, [11, -2], None).tolist() == [11, 10]


@pytest.mark.parametrize("name", ["xla", "pallas_interpret"])
def test_empty_arrays(name):
    for update in (jgs.scatter, jgs.scatter_add):
        assert_array_equal(update(X, INDICES[:0], X[:0], backend=name), X)
        assert update(X[:0], INDICES, X[:2], backend=name).shape == (0, 3)
        assert update(X[:, :0], INDICES, 1, backend=name).shape == (4, 0)
    assert_array_equal(jgs.take_along_axis(X[:0], INDICES[:, None], 0, backend=name), np.zeros((2, 3)))
    assert jgs.take_along_axis(X[:, :0], INDICES[:, None], 0, backend=name).shape == (2, 0)


def test_split_operands_stay_split():
    devices = jax.devices("cpu")[:2]
    mesh = jax.make_mesh((2,), ("i",), (jax.sharding.AxisType.Explicit,), devices=devices)
    with jax.set_mesh(mesh):
        x = jax.device_put(X, jax.P("i"))
        out = jgs.scatter_add(x, INDICES, 1, 1)
        assert out.sharding.spec[0] == "i"
        assert_array_equal(out, X + np.array([0, 2, 0]))
        gradient = jax.grad(lambda x: jgs.take_along_axis(x, INDICES[None], 1).sum())(x)
        assert_array_equal(gradient, [[0, 2, 0]] * 4)
        with pytest.raises(ValueError, match="axis 0 must be whole"):
            jgs.scatter(x, INDICES, 1)


@pytest.mark.parametrize(
    ("operation", "function"),
    [
        ("gather_scatter", lambda x: jgs.gather_scatter(x, (INDICES, INDICES))),
        ("scatter_add", lambda x: jgs.scatter_add(x, INDICES, 1)),
        ("scatter", lambda x: jgs.scatter(x, INDICES, 1)),
        ("take_along_axis", lambda x: jgs.take_along_axis(jnp.resize(x, SQUARE.shape), SQUARE, 0)),
    ],
)
@programs.needs_pallas
def test_auto_follows_its_table_on_a_gpu_and_is_xla_on_a_cpu(operation, function, monkeypatch):
    for chosen in (("pallas",), ()):
        table = dict.fromkeys(_backends._PREFERRED_UNORDERED, ()) | {operation: chosen}
        monkeypatch.setattr(_backends, "_PREFERRED_UNORDERED", table)
        jax.clear_caches()
        with warnings.catch_warnings(action="error"):
            on_cpu, on_gpu = (programs.lowered_text(function, X, platform=name) for name in ("cpu", "cuda"))
        assert not programs.count_kernels(on_cpu, "xla")
        assert bool(programs.kernel_names(on_gpu, "pallas")) == bool(chosen)


@pytest.mark.parametrize(("side", "axis"), [(64, 1), (32, 0), (256, 0)])
def test_auto_takes_with_xla_where_no_kernel_measures_faster(side, axis, monkeypatch):
    monkeypatch.setitem(_backends._PREFERRED_UNORDERED, "take_along_axis", ("pallas",))
    indices = np.zeros((side, side), np.int32)
    text = programs.lowered_text(lambda x: jgs.take_along_axis(x, indices, axis), indices, platform="cuda")
    assert not programs.count_kernels(text, "pallas")


def test_the_kernels_refuse_more_places_than_they_can_number():
    def add(operand, indices):
        return jgs.scatter_add(operand, indices, 1, backend="pallas_interpret")

    shapes = jax.ShapeDtypeStruct((2**16, 2**16), jnp.float32), jax.ShapeDtypeStruct((1, 2**16), jnp.int32)
    with pytest.raises(ValueError, match="Use backend='xla'"):
        programs.lowered_text(add, *shapes)
