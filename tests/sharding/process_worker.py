"""One process of test_sharding_processes.py: runs the example, then checks an aggregation on its devices."""

import functools
import runpy
import sys

import jax
import sample_graphs
from jaxlib import _jax
from operations import OPERATIONS, assert_close, expected_with_gradients, with_gradients

import jgs

# Gloo would listen on the address of the host's name, and JAX has no setting for that.
_jax.make_gloo_tcp_collectives = functools.partial(_jax.make_gloo_tcp_collectives, hostname="127.0.0.1")

sys.argv = sys.argv[1:]
runpy.run_path(sys.argv[0], run_name="__main__")
assert (jax.process_count(), jax.local_device_count()) == (2, 2)

mesh = jax.make_mesh((4,), ("shards",))
graph, op = sample_graphs.small(size=(20, 20, 80)), OPERATIONS["max-E"]
arrays, cotangent = op.draw(graph)
with jax.set_mesh(mesh):
    split = jax.make_array_from_callback(
        graph.index.shape, jax.NamedSharding(mesh, jax.P(None, "shards")), lambda index: graph.index[index]
    )
    for edges in (jgs.distributed.partition(graph.index, 20, mesh), split):

        @jax.jit
        def both(*arguments):
            return jax.reshard(with_gradients(op.bind(graph, "cpu"))(*arguments), jax.P())

        assert_close(both(arrays, edges, cotangent), expected_with_gradients(op, arrays, graph, cotangent))
print("values and gradients match")
