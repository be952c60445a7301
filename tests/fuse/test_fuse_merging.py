"""Calls of `jgs.propagate` on the same edges become one."""

import jax
import jax.numpy as jnp
import pytest
from fuse_support import EDGES, NODES, RECEIVERS, SENDERS, WIDTH, X, assert_close, normal

import jgs
from jgs._compiler.program import flatten

EDGE = normal(3, EDGES, WIDTH)


def calls(fn, *args):
    return [step.name for step in flatten(jax.make_jaxpr(fn)(*args)).steps].count("jgs_propagate")


def gated(x, gate, graph):
    return jgs.propagate(lambda s, d, e: jnp.tanh(s * e), graph, source=x, edge=gate, num_segments=NODES)


def gate_of(x, edge, graph):
    return jgs.propagate(
        lambda s, d, e: jnp.sin(s - d + e), graph, "none", source=x, destination=x, edge=edge
    )


def chained(x, edge, graph):
    gate = gate_of(x, edge, graph)
    return gated(x, gate, graph), gate.sum()


def beside(x, edge, graph):
    return jnp.cos(gated(x, edge, graph)), gate_of(x, edge, graph)


def layers(x, edge, graph):
    return gated(jnp.cos(gated(x, edge, graph)), edge, graph)


def reversed_edges(x, edge, graph):
    return gated(x, edge, graph), gated(x, edge, graph[::-1] if isinstance(graph, jax.Array) else graph.T)


@pytest.mark.parametrize("prepared", [True, False])
@pytest.mark.parametrize(("model", "count"), [(chained, 1), (beside, 1), (layers, 2), (reversed_edges, 2)])
@pytest.mark.slow
def test_calls_merge_unless_one_waits_for_the_nodes_of_another(model, count, prepared):
    index = jnp.stack([SENDERS, RECEIVERS]).at[:, 5].set(-1)
    arguments = X, EDGE, jgs.prepare(index, NODES) if prepared else index
    assert (calls(model, *arguments), calls(jgs.fuse(model), *arguments)) == (2, count)
    if prepared:

        def gradients(fn):
            loss = lambda *given: sum(jnp.sin(leaf).sum() for leaf in jax.tree.leaves(fn(*given)))  # noqa: E731
            return jax.jit(jax.value_and_grad(loss, (0, 1)))(*arguments)

        assert_close(gradients(jgs.fuse(model)), gradients(model))


def test_a_message_and_its_tangent_are_one_pass():
    graph = jgs.prepare(jnp.stack([SENDERS, RECEIVERS]), NODES)

    def both(x, edge):
        return jax.jvp(lambda x: gated(x, edge, graph), [x], [x**2])

    assert (calls(both, X, EDGE), calls(jgs.fuse(both), X, EDGE)) == (2, 1)
    assert_close(jax.jit(jgs.fuse(both))(X, EDGE), jax.jit(both)(X, EDGE))
