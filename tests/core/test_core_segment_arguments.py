"""The segment functions take what `jax.ops` takes."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jgs

IDS = np.int32([0, 0, 1])
ROWS = np.float32([[1, 2], [3, -4], [5, 6]])
CASES = {
    "a Python scalar": (1.0, IDS),
    "an integer scalar": (np.int32(2), IDS),
    "one row": (ROWS[:1], IDS),
    "2-D ids": (ROWS, np.int32([[0, 0, 1], [1, -1, 0]])),
    "2-D ids and a scalar": (1, np.int32([[0, 0], [1, 0]])),
    "a scalar id": (2.0, np.int32(1)),
    "no ids": (1.0, IDS[:0]),
}


@pytest.mark.parametrize("case", CASES)
def test_data_broadcasts_against_the_ids(case):
    data, ids = CASES[case]
    names = "segment_sum", "segment_max", "segment_min"
    ours, theirs = (
        jax.jit(lambda ids, module=module: [getattr(module, name)(data, ids, 3) for name in names])(ids)
        for module in (jgs, jax.ops)
    )
    for got, expected in zip(ours, theirs, strict=True):
        assert_array_equal(got, expected, strict=True)


def test_the_other_functions_broadcast_alike():
    assert_array_equal(jgs.segment_sum(1.0, IDS, 3), [2, 1, 0])
    assert_array_equal(jgs.segment_mean(ROWS[:1], IDS, 3), [[1, 2], [1, 2], [0, 0]])
    assert_array_equal(jgs.segment_reduce(2, jgs.prepare((IDS, IDS), 3)), [4, 2, 0])
    assert_allclose(jgs.segment_softmax(0.0, np.int32([[0, 1], [0, -1]]), 2), [[0.5, 1], [0.5, 0]])


def test_the_gradient_of_a_repeated_half_row_is_rounded_once():
    gradient = jax.grad(lambda row: jgs.segment_sum(row, np.zeros(3000, np.int32), 1).sum())
    assert gradient(jnp.ones(1, jnp.bfloat16)) == jnp.bfloat16(3000)


def test_the_remaining_arguments_of_jax_ops():
    ids = jnp.int32([-5, 1, 7])
    assert_array_equal(jgs.segment_sum(ROWS, ids, 2, False, False, 2, "drop"), [[0, 0], [3, -4]])
    assert_array_equal(jgs.segment_sum(ROWS, ids, 2, mode="clip"), [[1, 2], [8, 2]])
    with pytest.raises(ValueError, match="wrap"):
        jgs.segment_sum(ROWS, ids, 2, mode="wrap")
    mesh = jax.make_mesh((2,), ("rows",), devices=jax.devices("cpu")[:2])
    with jax.set_mesh(mesh):
        out = jgs.segment_sum(ROWS, IDS, 2, out_sharding=jax.P("rows"))
    assert [shard.data.tolist() for shard in out.addressable_shards] == [[[4, -2]], [[5, 6]]]
