"""The GPU's sort and its sums without one, on a GPU if there is one and else on the stand-in."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jgs
from jgs import _backends

BACKEND = "pallas" if jax.default_backend() == "gpu" else "pallas_interpret"


@pytest.mark.parametrize(
    ("num_rows", "num_edges"),
    [
        (5000, 4096 + 77),
        *(
            pytest.param(*each, marks=pytest.mark.slow)
            for each in [(1, 3), (511, 8192), (2**18, 9000), (2**31 - 1, 99)]
        ),
    ],
)
def test_the_sort_is_stable_and_puts_padding_last(num_rows, num_edges):
    rng = np.random.default_rng(0)
    rows = rng.choice([-1, 0, num_rows - 1, *rng.integers(0, num_rows, 300)], num_edges).astype(np.int32)
    values, keys = rng.integers(-1, 99, num_edges, np.int32), np.where(rows < 0, num_rows, rows)
    sort = _backends.load(BACKEND).sort_by_row
    lowered = jax.jit(lambda *given: (sort(given[0], None, num_rows), sort(*given, num_rows))).lower(
        rows, values
    )
    assert "jgs_sort_move" in lowered.as_text() and "stablehlo.sort" not in lowered.as_text()
    order = keys.argsort(kind="stable")
    np.testing.assert_array_equal(
        lowered.compile()(rows, values), [[keys[order], order], [keys[order], values[order]]]
    )


def summed(terms, ids, num_rows):
    function = jax.jit(lambda *given: jgs.segment_sum(*given, num_rows, backend=BACKEND))
    text = function.lower(terms, ids).as_text()
    assert "jgs_unsorted_add" in text and "jgs_spmm" not in text
    return np.asarray(function(terms, ids))


@pytest.mark.parametrize("dtype", [np.float32, pytest.param(jnp.bfloat16, marks=pytest.mark.slow)])
def test_a_narrow_sum_is_rounded_once_in_any_order_and_at_any_scale(dtype):
    rng = np.random.default_rng(0)
    ids = np.where(rng.random(3000) < 0.3, 7, rng.integers(-2, 1002, 3000)).astype(np.int32)
    terms = (rng.normal(size=(3000, 3)) * 10.0 ** (ids[:, None] % 30 * [1, -1, 0])).astype(dtype)
    expected = np.zeros((1004, 3))
    np.add.at(expected, ids, terms.astype(float))
    found = summed(terms, ids, 1000)
    np.testing.assert_allclose(found.astype(float), expected[:1000], rtol=float(jnp.finfo(dtype).eps))
    np.testing.assert_array_equal(found, summed(terms[::-1], ids[::-1], 1000))


def test_a_narrow_sum_of_what_is_not_finite():
    rows = [
        [np.inf, 1],
        [-np.inf, 3e38, -np.inf],
        [np.inf, -np.inf],
        [np.nan, 1],
        [3e38, 3e38],
        [3e38, 3e38, -3e38],
        [],
    ]
    terms = np.float32([[each] * 3 for row in rows for each in row] + [[np.nan] * 3])
    ids = np.int32([index for index, row in enumerate(rows) for _ in row] + [-1])
    expected = np.float32([np.inf, -np.inf, np.nan, np.nan, np.inf, 3e38, 0])
    np.testing.assert_array_equal(summed(terms, ids, len(rows))[:, 1], expected)
