"""What the compiled programs do and do not contain: sorts, constants, temporaries, recompilations."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import programs
import pytest
import sample_graphs
from operations import OPERATIONS, each_operation, with_gradients

import jgs
from jgs._backends import library as cpu_library

SQUARE = sample_graphs.small(size=(7, 7, 29))
X = np.ones((7, 4), np.float32)
count_sorts = functools.partial(programs.count_edge_sorts, num_edges=29)


@pytest.mark.thorough
@pytest.mark.thorough_on_xla
def test_three_layers_sort_once_each_way_and_inference_once(backend):
    def model(x, edges, **options):
        for reduce in ("sum", "mean", "max"):
            x = jnp.tanh(jgs.gather_segment_reduce(x, edges, reduce, backend=backend, **options))
        return x.sum()

    per_direction = 0 if backend == "xla" else 1
    assert count_sorts(model, X, SQUARE.index) == per_direction
    assert count_sorts(jax.grad(model), X, SQUARE.index) == 2 * per_direction


def test_what_saves_sorts():
    def infer(x, edges):
        return jgs.gather_segment_reduce(x, edges).sum()

    def looped(x, edges):
        return infer(x, jgs.prepare(edges, 7).with_self_loops())

    assert count_sorts(jax.value_and_grad(infer), X, jgs.prepare(SQUARE.index, 7)) == 0
    assert count_sorts(looped, X, SQUARE.index) == 1
    assert count_sorts(jax.value_and_grad(looped), X, SQUARE.index) == 2
    assert count_sorts(lambda x, edges: jgs.gather(x, edges[0]), X, SQUARE.index) == 0


def test_a_promise_of_order_saves_one_sort(backend):
    def promised(x, edges):
        return jgs.gather_segment_reduce(x, edges, sorted=True, backend=backend).sum()

    assert count_sorts(promised, X, SQUARE.index) == 0
    assert count_sorts(jax.value_and_grad(promised), X, SQUARE.index) == (backend != "xla")


def test_attention_layers_share_their_sorts():
    def model(x, edges):
        x = jgs.dot_product_attention(x, x, x, edges)
        return jgs.gatv2_attention(x, x, x[0], edges).sum()

    assert count_sorts(model, X[:, None], SQUARE.index) == 1
    assert count_sorts(jax.grad(model), X[:, None], SQUARE.index) == 2


@pytest.mark.parametrize("use", ["raw", "prepared", "self-loops"])
def test_closed_over_edges_are_not_sorted_or_counted_while_compiling(use, monkeypatch):
    """Whatever XLA folded would be a constant with a row for each node."""
    monkeypatch.setattr(cpu_library, "problem", lambda: "hidden, as a custom call is never folded")
    graph = sample_graphs.small(size=(53, 53, 211))
    edges = jgs.prepare(graph.index, 53) if use == "self-loops" else jnp.asarray(graph.index)

    def model(x):
        changed = {
            "raw": lambda: edges,
            "prepared": lambda: jgs.prepare(edges, 53),
            "self-loops": lambda: edges.with_self_loops(),
        }[use]()
        return jgs.gather_segment_reduce(x, changed, "mean", backend="xla")

    x = np.ones((53, 4), np.float32)
    text = programs.optimised_text(model, x)
    constants = set(re.findall(r"\[([\d,]+)\]\S* constant\(", text))
    # A prepared Graph brings arrays for each node of its own, but none for the edges and the loops together.
    assert not any(str(211 + 53 if use == "self-loops" else 53) in shape.split(",") for shape in constants)
    assert programs.count_edge_sorts(model, x, num_edges=211) == (use == "prepared")


@each_operation("segment-sum", thorough="mean-E")
def test_new_index_values_do_not_recompile(op, backend, caplog):
    graphs = [sample_graphs.small(seed, size=(5, 4, 23)) for seed in range(3)]
    function, compilations = op.bind(graphs[0], backend), []
    for graph in graphs:
        caplog.clear()
        with jax.log_compiles():
            function(op.draw(graph)[0], graph.index)
            if backend != "pallas_interpret":
                function(op.draw(graph)[0], jgs.prepare(graph.index, graph.counts))
        compilations.append(sum("Compiling" in message for message in caplog.messages))
    assert compilations[0] > 0 and compilations[1:] == [0, 0]


def temporary_bytes(op, num_edges, backend="cpu"):
    """Of the results and all gradients from raw edges, on 100 nodes with 4 heads of 64."""
    sizes = {"S": 100, "N": 100, "E": num_edges, "H": 4, "D": 64, "K": 64}
    if "kernel" in op.axes:
        sizes["D"] = 256

    def like(axes):
        return jax.ShapeDtypeStruct([sizes[axis] for axis in axes], np.float32)

    function = with_gradients(op.bind(SQUARE._replace(num_destinations=100), backend))
    arguments = jax.tree.map(like, op.axes), jax.ShapeDtypeStruct((2, num_edges), np.int32), like(op.result)
    with jax.default_device(jax.devices("cpu")[0]):
        return jax.jit(function).lower(*arguments).compile().memory_analysis().temp_size_in_bytes


# E x F floats are 1024 bytes an edge. Indices, the sort and a few numbers for each head take a small part.
BYTES_PER_EDGE = 128


@each_operation(
    "sum mean-E max-EH min max-EHD segment-max edge_dot gat gatv2 dot gatv2-bias dot-all fused-mean-E"
)
@pytest.mark.slow
def test_cpu_stores_nothing_of_edges_by_features(op):
    assert temporary_bytes(op, 100_000) < 100_000 * BYTES_PER_EDGE


def test_the_memory_bound_is_one_that_plain_jax_breaks():
    assert temporary_bytes(OPERATIONS["gatv2"], 100_000, "xla") > 100_000 * 1024


@each_operation("max-E softmax gat")
def test_ten_times_the_edges_take_at_most_eleven_times_the_memory(op):
    assert temporary_bytes(op, 1_000_000) <= 11 * temporary_bytes(op, 100_000)
