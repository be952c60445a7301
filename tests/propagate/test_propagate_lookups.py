"""Messages that index: tables by an edge's own integers, and features by constant ones."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import sample_graphs
from jax import lax
from operations import assert_close
from plain_messages import plain

import jgs

GRAPH = sample_graphs.small()
NODES, EDGES = GRAPH.num_sources, len(GRAPH.senders)
RNG = np.random.default_rng(0)
PICKED, PLACES, SIGNS = (
    *(RNG.integers(top, size=12, dtype=np.int32) for top in (5, 4)),
    RNG.normal(size=12).astype("f4"),
)


def check(message, shape, ids, backend, *, is_fused=True, order=1):
    """`message(table, x, z, k)` gets the source's features and its integer, and the edge's integer."""
    rng = np.random.default_rng(1)
    operands = rng.normal(size=shape).astype("f4"), rng.normal(size=(NODES, 5, 8)).astype("f4")
    z, k = rng.choice(ids, NODES), rng.choice(ids, EDGES)

    def derivatives(run, operands):
        def loss(operands):
            table, x = operands
            return jnp.sin(run(lambda s, d, e: message(table, *s, e), source=(x, z), edge=k)).sum()

        first = jax.value_and_grad(loss)
        second = jax.grad(lambda operands: sum(jnp.sin(each).sum() for each in first(operands)[1]))
        return first(operands), second(operands) if order == 2 else ()

    run = functools.partial(
        jgs.propagate, edge_index=GRAPH.index, num_segments=GRAPH.num_destinations, backend=backend
    )
    fused = functools.partial(derivatives, run)
    with jax.default_device(jax.devices("cpu")[0]):
        expected = jax.device_get(
            jax.jit(functools.partial(derivatives, functools.partial(plain, graph=GRAPH)))(operands)
        )
    assert_close(jax.jit(fused)(operands), expected, slack=20)
    if is_fused and backend != "xla":
        assert not jgs.fusion_report(fused, operands).left


@pytest.mark.thorough_on_xla
@pytest.mark.parametrize(
    "dtype",
    [np.uint8, *(pytest.param(each, marks=pytest.mark.thorough) for each in (np.int8, np.uint16, np.uint32))],
)
@pytest.mark.slow
def test_an_index_type_that_just_covers_the_table(dtype, backend):
    rows = min(np.iinfo(dtype).max + 1, 256)
    check(
        lambda table, x, z, k: jnp.take(table, k, axis=0) * x,
        (rows, 8),
        np.array([0, 3, rows - 1], dtype),
        backend,
    )


LOOKUPS = {
    "pair": ((6, 6, 8), lambda table, x, z, k: table[z, k] * x),
    "scalar": ((6, 6), lambda table, x, z, k: table[z, k] * x),
    "column": ((8, 6), lambda table, x, z, k: table[:, k] * x),
    "computed index": ((6, 8), lambda table, x, z, k: table[(z + 2 * k) % 6] * x),
    "several rows": ((6, 8), lambda table, x, z, k: table[jnp.stack([z, k, z, 0, 1])] * x),
    "filled": ((3, 8), lambda table, x, z, k: table.at[k].get(mode="fill", fill_value=2.0) * x),
    "clipped": ((3, 8), lambda table, x, z, k: jnp.take(table, k, 0, mode="clip") * x),
    "window": ((12,), lambda table, x, z, k: lax.dynamic_slice(table, [k], [8]) * x),
    "small matrix": ((6, 8, 3), lambda table, x, z, k: x @ table[k]),
}


@pytest.mark.thorough
@pytest.mark.parametrize("name", LOOKUPS)
@pytest.mark.slow
def test_lookups_with_negative_and_large_indices(name, backend):
    shape, message = LOOKUPS[name]
    check(message, shape, np.int32([-2, 0, 1, 2, 5, 7]), backend, order=1 + (name == "pair"))


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("shape", "message"),
    [
        ((6, 8, 200), lambda table, x, z, k: (x[0] @ table[k])[:8]),
        ((6, 6, 300), lambda table, x, z, k: table[z][k][:8] * x),
        ((8,), lambda table, x, z, k: x[k] * table),
    ],
    ids=["a matrix for each kind", "one index after another", "the source's own rows"],
)
def test_lookups_that_xla_takes_part_in(shape, message, backend, monkeypatch):
    monkeypatch.setattr("jgs._compiler.totals.BULKY_AT_ONCE", 1)
    monkeypatch.setattr("jgs._compiler.batch.BULKY_AT_ONCE", 16_000)
    check(message, shape, np.int32([0, 1, 2, 4]), backend, is_fused=False)


@pytest.mark.thorough
def test_a_tensor_product_written_with_index_tables(backend):
    def message(table, x, z, k):
        return jnp.zeros((4, 8)).at[PLACES].add(x[PICKED] * SIGNS[:, None] * table[k][PLACES])

    check(message, (3, 4, 8), np.arange(3, dtype=np.int32), backend, order=2)


def test_a_nan_that_meets_only_zeros_of_a_constant_table_is_not_seen(backend):
    if backend == "xla":
        pytest.skip("XLA multiplies by the zeros too")
    table, x = np.float32([[2, 0], [0, 0], [0, 3]]), np.float32([[1, np.nan, 1]])
    out = jgs.propagate(
        lambda s, d, e: (s * e) @ table, ([0], [0]), source=x, edge=np.ones((1, 3), "f4"), backend=backend
    )
    assert out.tolist() == [[2, 3]]


@pytest.mark.thorough_on_xla
@pytest.mark.parametrize(
    ("shape", "count", "message", "most"),
    [
        ((100, 100, 32), 2000, lambda table, x, z, k: table[z, k] * x, 8 << 20),
        ((100, 32, 512), 20_000, lambda table, x, z, k: (x @ table[k])[:32], 200 << 20),
    ],
    ids=["pairs", "matrices"],
)
@pytest.mark.slow
def test_memory_follows_the_edges_and_the_table_and_not_their_product(shape, count, message, most, backend):
    def loss(table, x, edge_index, z, k):
        return jnp.sin(
            jgs.propagate(
                lambda s, d, e: message(table, *s, e), edge_index, source=(x, z), edge=k, backend=backend
            )
        ).sum()

    floats = [jax.ShapeDtypeStruct(each, np.float32) for each in (shape, (50, 32))]
    integers = [jax.ShapeDtypeStruct(each, np.int32) for each in ((2, count), (50,), (count,))]
    compiled = jax.jit(jax.grad(loss, (0, 1))).lower(*floats, *integers).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < most
