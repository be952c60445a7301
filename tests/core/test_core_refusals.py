"""Bad input is refused while tracing, with the argument, what came and the remedy. Odd input is warned of."""

import re
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jgs
from jgs import gather_segment_reduce as reduce

X = np.ones((3, 2), np.float32)
HEADS = np.ones((3, 2, 4), np.float32)
EDGES = np.int32([[0, 1, 2, 2], [1, 0, 0, 2]])
DATA, IDS = np.ones(4, np.float32), EDGES[1]


def graph(counts=3):
    return jgs.prepare(EDGES, counts)


def abstractly(function, *shapes):
    """Traces `function` on arrays too large to make."""
    return jax.eval_shape(function, *(jax.ShapeDtypeStruct(*shape) for shape in shapes))


REFUSALS = {
    "[E, 2] edges": (lambda: reduce(X, EDGES.T), r"edge_index.*\[2, E\].*\(4, 2\).*edge_index\.T"),
    "a list of pairs": (lambda: reduce(X, [(0, 1), (1, 2), (2, 0)]), r"edge_index.*\(3, 2\)"),
    "a batch of edges": (lambda: reduce(X, np.stack([EDGES] * 2)), r"edge_index.*\(2, 2, 4\).*vmap"),
    "float indices": (lambda: reduce(X, EDGES.astype("f4")), "edge_index.*integers.*float32.*astype"),
    "bool indices": (lambda: jgs.gather(X, IDS > 0), "indices.*integers.*bool"),
    "no edges at all": (lambda: reduce(X, None), "edge_index"),
    "unequal ends": (lambda: reduce(X, (IDS, IDS[:3])), r"edge_index.*equal length.*\(4,\) and \(3,\)"),
    "unequal data and ids": (lambda: jgs.segment_sum(DATA[:3], IDS), "data has 3 rows.*4 segment_ids"),
    "2-D ids": (lambda: jgs.segment_sum(DATA, EDGES.T), "data has 4 rows.*4 x 2 segment_ids.*flatten"),
    "a short weight": (
        lambda: reduce(X, EDGES, edge_weight=DATA[:3]),
        r"edge_weight.*\(3,\).*Pass shape \(4,\)",
    ),
    "one weight for all": (lambda: reduce(X, EDGES, edge_weight=DATA[:1]), r"edge_weight.*\(1,\)"),
    "a scalar weight": (lambda: reduce(X, EDGES, edge_weight=2.0), "edge_weight.*scalar"),
    "a weight on the last axis": (
        lambda: reduce(HEADS, EDGES, edge_weight=np.ones((4, 4))),
        r"edge_weight.*\(4, 4\).*leading",
    ),
    "a weight of higher rank": (
        lambda: reduce(X[:, 0], EDGES, edge_weight=np.ones((4, 1))),
        r"edge_weight.*\(4, 1\)",
    ),
    "an unknown reduction": (lambda: reduce(X, EDGES, "prod"), "reduce 'prod'.*'sum'"),
    "an unknown backend": (lambda: reduce(X, EDGES, backend="gpu"), "backend 'gpu'.*'auto'"),
    "an unknown strategy": (
        lambda: jgs.gather_segment_matmul(X, X.T, EDGES, strategy="best"),
        "strategy 'best'.*'fused'",
    ),
    "a Graph of other sources": (lambda: reduce(X, graph(4)), "edge_index.*4 sources.*3 sources.*prepare"),
    "a Graph of other destinations": (
        lambda: reduce(X, graph(), num_segments=5),
        "3 destinations.*5 destinations",
    ),
    "a Graph for the wrong end": (
        lambda: jgs.gather(X, graph((3, 5))),
        r"indices.*5 destinations.*3 rows.*graph\.T",
    ),
    "a batch of Graphs": (
        lambda: reduce(X, jax.tree.map(lambda leaf: np.stack([leaf] * 2), graph())),
        "batch.*vmap",
    ),
    "bipartite self-loops": (lambda: graph((3, 5)).with_self_loops(), "as many sources as destinations"),
    "a wide int64": (
        lambda: jgs.segment_sum(DATA[:1], np.int64([-(2**32)]), 2),
        "segment_ids holds -4294967296",
    ),
    "a wide uint32": (lambda: jgs.gather(X, jnp.asarray(np.uint32([2**31]))), "indices holds 2147483648"),
    "a wide Python int": (lambda: jgs.prepare(([0], [2**32]), 3), "edge_index holds 4294967296"),
    "traced ids without a count": (lambda: jax.jit(jgs.segment_sum)(DATA, IDS), "Pass num_segments"),
    "a traced count": (lambda: jax.jit(jgs.segment_sum)(DATA, IDS, 3), "num_segments is traced.*static"),
    "a negative count": (lambda: reduce(X, EDGES, num_segments=-1), "num_segments.*-1"),
    "a float count": (lambda: jgs.prepare(EDGES, 3.0), r"num_nodes must be an integer, got 3\.0"),
    "three counts": (lambda: jgs.prepare(EDGES, (3, 3, 3)), "num_nodes.*pair"),
    "no count": (lambda: jgs.prepare(EDGES), "needs num_nodes"),
    "2**31 segments": (lambda: reduce(X, EDGES, num_segments=2**31), r"num_segments.*below 2\*\*31"),
    "2**31 sources": (
        lambda: abstractly(lambda x: reduce(x, EDGES), ((2**31,), "f4")),
        r"source.*below 2\*\*31",
    ),
    "2**31 edges": (
        lambda: abstractly(lambda e: reduce(X, e), ((2, 2**31), "i4")),
        r"edge_index.*2\*\*31 edges",
    ),
    "2**31 edges in a batch": (
        lambda: abstractly(jax.vmap(lambda e: reduce(X, e)), ((4, 2, 2**29), "i4")),
        r"vmap.*2\*\*31",
    ),
    "complex data": (lambda: reduce(X.astype("c8"), EDGES), r"x \(complex64\).*real and imaginary"),
    "bool data": (lambda: jgs.segment_max(DATA > 0, IDS), r"data \(bool\).*astype"),
    "a scalar for data": (lambda: reduce(1.0, EDGES), "x must have a row"),
    "a dict for data": (lambda: jgs.segment_sum({"a": DATA}, IDS), "data must be an array, got dict"),
    "an infinite empty integer": (
        lambda: reduce(X.astype("i4"), EDGES, "max", empty_value=-np.inf),
        "empty_value=-inf.*int32",
    ),
    "a fractional empty integer": (
        lambda: reduce(X.astype("i4"), EDGES, "max", empty_value=0.5),
        r"empty_value=0\.5",
    ),
    "a negative empty unsigned": (
        lambda: reduce(X.astype("u1"), EDGES, "min", empty_value=-1),
        "empty_value=-1.*uint8",
    ),
    "a large empty half": (
        lambda: reduce(X.astype("f2"), EDGES, "max", empty_value=-1e9),
        "empty_value.*float16",
    ),
    "a traced empty_value": (
        lambda: jax.jit(lambda v: reduce(X, EDGES, "max", empty_value=v))(0.0),
        "empty_value is traced",
    ),
    "edge_dot of unequal widths": (
        lambda: jgs.edge_dot(X, X[:, :1], EDGES),
        r"a and b.*\(3, 2\) and \(3, 1\)",
    ),
    "a kernel that does not fit": (
        lambda: jgs.gather_segment_matmul(X, X, EDGES),
        r"kernel.*\(3, 2\) and \(3, 2\)",
    ),
    "transforming before a max": (
        lambda: jgs.gather_segment_matmul(X, X.T, EDGES, "max", strategy="transform_first"),
        "does not apply.*'auto'",
    ),
    "fusing a weight per feature": (
        lambda: jgs.gather_segment_matmul(X, X.T, EDGES, edge_weight=np.ones((4, 2), "f4"), strategy="fused"),
        "does not apply",
    ),
    "scores of other heads": (
        lambda: jgs.gat_attention(X, X[:, :1], HEADS, EDGES),
        r"score_dst.*heads=2.*\(3, 1\)",
    ),
    "att of another width": (
        lambda: jgs.gatv2_attention(HEADS, HEADS, X[:2], EDGES),
        r"att.*width=4.*\(2, 2\)",
    ),
    "a bias without heads": (
        lambda: jgs.dot_product_attention(HEADS, HEADS, HEADS, EDGES, edge_bias=DATA),
        r"edge_bias.*edges=4, heads=2.*\(4,\)",
    ),
    "a query without heads": (lambda: jgs.dot_product_attention(X, HEADS, HEADS, EDGES), r"query.*\(3, 2\)"),
    "a scatter on cpu": (lambda: jgs.gather_scatter(X, EDGES, backend="cpu"), "no scatter kernels.*'xla'"),
}


@pytest.mark.parametrize("case", REFUSALS)
def test_refusal(case):
    call, message = REFUSALS[case]
    with pytest.raises((ValueError, TypeError), match=message):
        call()


def test_the_largest_counts_are_taken():
    limit = 2**31 - 1
    assert abstractly(reduce, ((limit, 2), "f4"), ((2, limit), "i4")).shape == (limit, 2)


@pytest.mark.parametrize(
    "call",
    [
        lambda ids: reduce(X, (IDS, ids)),
        lambda ids: reduce(X, np.stack([ids, IDS])),
        lambda ids: jgs.prepare((IDS, ids), 3),
        lambda ids: jgs.segment_sum(DATA, ids, 3),
        lambda ids: jgs.segment_softmax(DATA, ids, 3),
        lambda ids: jgs.gather(X, ids),
        lambda ids: jgs.edge_dot(X, X, (IDS, ids)),
        lambda ids: jgs.gat_attention(X, X, HEADS, (IDS, ids)),
    ],
    ids=["destinations", "sources", "prepare", "segment_sum", "softmax", "gather", "edge_dot", "attention"],
)
@pytest.mark.parametrize("as_array", [np.int32, jnp.int32], ids=["numpy", "jax"])
def test_concrete_indices_beyond_the_usual_pads_warn_at_the_callers_line(call, as_array):
    for index in (-2, 4):
        ids = as_array(np.int32([0, 1, index, 2]))
        with pytest.warns(UserWarning, match=f"holds {index}, out of range for 3 nodes") as caught:
            jax.eval_shape(lambda ids=ids: call(ids))
        assert [warning.filename for warning in caught] == [__file__]
    with warnings.catch_warnings(action="error"):
        jax.eval_shape(lambda: call(np.int32([0, -1, 3, 2])))


@pytest.mark.parametrize("place", ["numpy", "jax", "accelerator"])
@pytest.mark.parametrize(
    "edges, message",
    [
        ([[500, 731], [912, 500]], "holds (731|912), out of range for 3 nodes"),
        ([[0, -2], [1, 1]], "holds -2"),
        ([[1, 2], [2, 3]], "holds 3.*numbered from 1"),
        ([[3, 2], [1, 1]], "holds 3.*numbered from 1"),
        ([[1, 3], [2, 3]], None),  # padding at both ends, as in jax-md
        ([[0, 3], [1, 2]], None),
        ([[1, -1], [3, -1]], None),
    ],
)
def test_concrete_ids_that_look_wrong_get_a_warning(edges, message, place, monkeypatch):
    if place == "accelerator":  # There, the extremes are found before anything is copied to the host.
        monkeypatch.setattr("jgs._graph.indices._is_dear_to_copy", lambda _: True)
    edges = np.int32(edges) if place == "numpy" else jnp.array(edges)
    for call in (
        lambda: jgs.prepare(edges, 3),
        lambda: reduce(X, edges),
        lambda: jax.eval_shape(lambda: jgs.prepare(edges, 3)),
    ):
        with warnings.catch_warnings(record=True, action="always") as caught:
            call()
        assert {warning.filename for warning in caught} == ({__file__} if message else set())
        assert all(re.search(message, str(warning.message)) for warning in caught)


def test_numpy_ids_from_one_are_told_from_padding():
    for ids in ([1, 2, 3, 3], [3, 1, 1, 1]):
        for call in (lambda ids: jgs.segment_sum(DATA, ids, 3), lambda ids: jgs.gather(X, ids)):
            with pytest.warns(UserWarning, match="numbered from 1"):
                jax.eval_shape(lambda call=call, ids=ids: call(np.int32(ids)))
    with pytest.warns(UserWarning, match="numbered from 1"):
        jax.eval_shape(lambda: reduce(X, np.int32([[1, 2, 3], [2, 3, 1]])))
    with warnings.catch_warnings(action="error"):
        for ids in ([1, 1, 3, 3], [0, 3, 1, 2], [3, 3, 3, 3]):
            jax.eval_shape(lambda ids=ids: jgs.segment_sum(DATA, np.int32(ids), 3))


@pytest.mark.parametrize("function", [jgs.scatter, jgs.scatter_add])
def test_a_call_as_torch_scatter_writes_it_is_refused(function):
    with pytest.raises(ValueError, match=r"torch_scatter.*segment_sum.*jnp\.zeros"):
        function(DATA, IDS, 0)
    for arguments in ((IDS, 1), (IDS, jnp.zeros((), DATA.dtype)), (IDS[:2], 0)):
        assert jax.eval_shape(lambda arguments=arguments: function(DATA, *arguments)).shape == DATA.shape
