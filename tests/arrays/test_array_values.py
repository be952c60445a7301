"""`scatter_add`, `scatter` and `take_along_axis` against loops in NumPy, on every back end."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scatter_backends
from numpy.testing import assert_allclose, assert_array_equal
from scatter_backends import assert_runs

import jgs

pytestmark = [pytest.mark.usefixtures("strict_promotion"), pytest.mark.thorough_on_xla]
backend = scatter_backends.backend
thorough = pytest.mark.thorough


def pairs(array_shape, indices, axis):
    """Each position among the updates, or the taken, with the element of the array that it names."""
    shape = [max(sizes) for sizes in zip(array_shape, indices.shape, strict=True)]
    shape[axis] = indices.shape[axis]
    for at in np.ndindex(*shape):
        index = int(np.broadcast_to(indices, shape)[at])
        if -array_shape[axis] <= index < array_shape[axis]:
            place = [coordinate % size for coordinate, size in zip(at, array_shape, strict=True)]
            place[axis] = index % array_shape[axis]
            yield at, tuple(place)


def squeezed(at, array):
    return tuple(coordinate % size for coordinate, size in zip(at, array.shape, strict=True))


def expected_update(name, operand, indices, updates, axis, cotangent):
    out, of_operand, of_updates = operand.astype(float), cotangent.astype(float), np.zeros(updates.shape)
    found = list(pairs(operand.shape, indices, axis))
    if name == "scatter":
        found = [(at, place) for place, at in {place: at for at, place in found}.items()]
        for _, place in found:
            out[place] = of_operand[place] = 0
    for at, place in found:
        out[place] += updates[squeezed(at, updates)]
        of_updates[squeezed(at, updates)] += cotangent[place]
    return out, of_operand, of_updates


def expected_take(x, indices, axis, cotangent):
    out, gradient = np.zeros(cotangent.shape), np.zeros(x.shape)
    for at, place in pairs(x.shape, indices, axis):
        out[at] = x[place]
        gradient[place] += cotangent[at]
    return out, gradient


def draw(length, index_shape, *shapes):
    """Indices with duplicates, negative ones and some out of range on both sides, then float arrays."""
    rng = np.random.default_rng(0)
    indices = rng.integers(-length - 2, length + 2, index_shape).astype(np.int32)
    return indices, *(rng.normal(size=shape).astype(np.float32) for shape in shapes)


def with_gradients(function):
    def both(cotangent, *arrays):
        out, pullback = jax.vjp(function, *arrays)
        return out, *pullback(cotangent)

    return jax.jit(both)


def assert_all_close(actual, expected):
    for got, want in zip(actual, expected, strict=True):
        assert (got.shape, got.dtype) == (want.shape, np.float32)
        assert_allclose(got, want, rtol=0, atol=1e-5)


@pytest.mark.parametrize("name", ["scatter_add", "scatter"])
@pytest.mark.parametrize(
    ("operand", "indices", "updates", "axis"),
    [
        pytest.param((5, 12), (40, 1), (40, 12), 0, id="rows"),
        pytest.param((3, 5, 2), (3, 9, 2), (3, 9, 2), -2, id="elements", marks=thorough),
        pytest.param((2, 3, 4, 3, 2), (1, 3, 7, 3, 1), (2, 1, 7, 1, 2), 2, id="broadcast", marks=thorough),
    ],
)
def test_updates_and_their_gradients(name, operand, indices, updates, axis, backend):
    indices, operand, updates, cotangent = draw(operand[axis], indices, operand, updates, operand)
    run = with_gradients(lambda a, b: getattr(jgs, name)(a, indices, b, axis, backend=backend))
    expected = expected_update(name, operand, indices, updates, axis, cotangent)
    assert_all_close(run(cotangent, operand, updates), expected)


@pytest.mark.parametrize(
    ("x", "indices", "axis", "out"),
    [
        pytest.param((2, 1, 6, 3, 1), (1, 3, 4, 3, 2), 2, (2, 3, 4, 3, 2), id="both broadcast"),
        pytest.param((3, 20, 35), (3, 50, 35), 1, (3, 50, 35), id="several tiles", marks=thorough),
        pytest.param((70, 9), (70, 9), -1, (70, 9), id="last axis", marks=thorough),
        pytest.param((1, 300, 1), (4, 5, 3), 1, (4, 5, 3), id="one long table", marks=thorough),
        pytest.param((2, 6, 5), (1, 4, 1), 1, (2, 4, 5), id="rows", marks=thorough),
    ],
)
def test_take_and_its_gradient(x, indices, axis, out, backend):
    indices, x, cotangent = draw(x[axis], indices, x, out)
    run = with_gradients(lambda x: jgs.take_along_axis(x, indices, axis, backend=backend))
    assert_all_close(run(cotangent, x), expected_take(x, indices, axis, cotangent))


@thorough
def test_the_operand_and_the_result_may_be_slices(backend):
    x, indices = np.arange(64 * 64, dtype="f4").reshape(64, 64), np.arange(32, dtype="i4")[::-1]

    def run(x, out):
        return out.at[:32].set(jgs.scatter_add(x[32:], indices, x[:32], backend=backend))

    assert_array_equal(
        jax.jit(run, donate_argnums=1)(x, -x), np.concatenate([x[32:] + x[:32][::-1], -x[32:]])
    )


def test_a_bincount_and_the_kernels_that_run(backend):
    indices = np.random.default_rng(0).integers(7, size=1000).astype(np.uint8)

    def count(indices):
        return jgs.scatter_add(jnp.zeros(7, jnp.int32), indices, 1, backend=backend)

    assert_array_equal(count(indices), np.bincount(indices).astype(np.int32), strict=True)
    assert_runs("scatter", backend, count, indices)
    assert_runs("take", backend, lambda x: jgs.take_along_axis(x, x, 0, backend=backend), indices)
    assert_runs("take", backend, lambda x: jgs.scatter(x, x, x, backend=backend), indices)


@thorough
def test_half_types_are_rounded_once_and_narrow_integers_wrap(backend):
    @jax.jit
    def run(zeros):
        one = jnp.ones(1, jnp.bfloat16)
        _, pullback = jax.vjp(lambda x: jgs.take_along_axis(x, zeros, 0, backend=backend), one)
        return (
            jgs.scatter_add(0 * one, zeros, 1, backend=backend),
            pullback(jnp.ones(len(zeros), jnp.bfloat16))[0],
            jgs.scatter_add(jnp.zeros(1, jnp.int8), zeros[:2], 100, backend=backend),
            jgs.take_along_axis(jnp.array([-7, 1], jnp.int8), zeros[:1], 0, backend=backend),
        )

    found = [(out.dtype.name, float(out[0])) for out in run(np.zeros(3000, np.int32))]
    assert found == [("bfloat16", 3008), ("bfloat16", 3008), ("int8", -56), ("int8", -7)]


@thorough
def test_what_is_dropped_or_overwritten_leaves_no_nan(backend):
    operand, indices = np.array([1, np.nan], np.float32), np.array([-3, 1, 2, -1], np.int32)
    updates = np.array([np.nan, np.nan, np.nan, 5], np.float32)
    assert_array_equal(jgs.scatter(operand, indices, updates, backend=backend), [1, 5])
    assert_array_equal(jgs.scatter_add(operand, indices, updates, backend=backend), [1, np.nan])
    assert_array_equal(jgs.take_along_axis(operand[::-1], indices, 0, backend=backend), [0, 1, 0, 1])


@thorough
def test_wide_indices_stay_out_of_range(backend):
    with jax.enable_x64():
        x, indices = np.array([2**40, 3]), np.array([2**32, -(2**32) + 1, -2, 0])
        take = jax.jit(lambda at: jgs.take_along_axis(x, at, 0, backend=backend))
        assert take(indices).tolist() == [0, 0, 2**40, 2**40]
        add = jax.jit(lambda at: jgs.scatter_add(x, at, 2**33, backend=backend))
        assert add(indices).tolist() == [2**40 + 2**34, 3]
    take = jax.jit(lambda at: jgs.take_along_axis(np.ones(2, np.float32), at, 0, backend=backend))
    assert take(np.array([2**32 - 1, 1], np.uint32)).tolist() == [0, 1]


@thorough
@pytest.mark.parametrize("name", ["scatter_add", "scatter"])
@pytest.mark.parametrize("batched", [0, 1, 2], ids=["operand", "indices", "updates"])
def test_vmap_of_jvp(name, batched, backend):
    indices, operand, updates = draw(4, (2, 6, 1), (2, 4, 3), (2, 6, 3))
    examples = [operand, indices, updates]

    def tangent(operand, indices, updates):
        def function(operand, updates):
            return getattr(jgs, name)(operand, indices[:, 0], updates, backend=backend)

        return jax.jvp(function, (operand, updates), (operand, updates))[1]  # it is linear

    def arguments(pick):
        return [pick(each) if place == batched else each[0] for place, each in enumerate(examples)]

    run = jax.jit(jax.vmap(tangent, [1 if place == batched else None for place in range(3)]))
    expected = [expected_update(name, *arguments(lambda a, i=i: a[i]), 0, operand[0])[0] for i in range(2)]
    assert_all_close([run(*arguments(lambda each: each.swapaxes(0, 1)))], [np.stack(expected)])


@thorough
def test_the_hessian_of_a_take(backend):
    def loss(x):
        return (jgs.take_along_axis(x, np.array([0, -3, 2, 9]), 0, backend=backend) ** 2).sum()

    assert_array_equal(jax.jit(jax.hessian(loss))(np.ones(3, np.float32)), np.diag([4, 0, 2]))
