"""Trains a GCN on a graph whose nodes are split between the devices of several processes.

Start it once on each host, with that host's --process-id. To try it on one machine:

    export JAX_PLATFORMS=cpu JAX_NUM_CPU_DEVICES=2
    python examples/distributed_gcn.py --coordinator 127.0.0.1:7654 --processes 2 --process-id 1 &
    python examples/distributed_gcn.py --coordinator 127.0.0.1:7654 --processes 2 --process-id 0

Without --coordinator it is one process, on all its devices.
"""

import argparse
from typing import Any

import jax
import optax
from flax import nnx

import jgs
from jgs.nn import GCNConv


class Model(nnx.Module):
    def __init__(self, features: int, classes: int, rngs: nnx.Rngs) -> None:
        self.first = GCNConv(features, 16, rngs=rngs)
        self.second = GCNConv(16, classes, rngs=rngs)

    def __call__(self, x: jax.Array, graph: Any) -> jax.Array:
        return self.second(nnx.relu(self.first(x, graph)), graph)


@nnx.jit
def step(
    model: Model, optimizer: nnx.Optimizer, graph: Any, nodes: dict[str, jax.Array]
) -> tuple[jax.Array, jax.Array]:
    """Nothing here knows of devices. Both masks are False on the rows that pad the shards."""

    def loss_and_accuracy(model: Model) -> tuple[jax.Array, jax.Array]:
        logits = model(nodes["x"], graph)
        losses = optax.softmax_cross_entropy(logits, nnx.one_hot(nodes["y"], logits.shape[1]))
        correct = logits.argmax(axis=1) == nodes["y"]
        return losses.mean(where=nodes["train_mask"]), correct.mean(where=nodes["test_mask"])

    scores, gradients = nnx.value_and_grad(loss_and_accuracy, has_aux=True)(model)
    optimizer.update(model, gradients)
    return scores


def train(graph: Any, nodes: dict[str, Any], classes: int, epochs: int) -> list[tuple[float, float]]:
    """The training loss and the test accuracy before each epoch."""
    # Every process draws the same parameters from the same seed.
    model = Model(nodes["x"].shape[1], classes, nnx.Rngs(0))
    optimizer = nnx.Optimizer(model, optax.adam(0.01), wrt=nnx.Param)
    scores = (step(model, optimizer, graph, nodes) for _ in range(epochs))
    return [(float(loss), float(accuracy)) for loss, accuracy in scores]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--coordinator", help="address:port of process 0, which listens there")
    parser.add_argument("--processes", type=int)
    parser.add_argument("--process-id", type=int)
    parser.add_argument("--dataset", help="a name or a file, with features and labels; by default generated")
    parser.add_argument("--epochs", type=int, default=50)
    options = parser.parse_args()

    if options.coordinator:
        jax.distributed.initialize(
            options.coordinator,
            options.processes,
            options.process_id,
            coordinator_bind_address=options.coordinator,
        )
    data = jgs.datasets.load(options.dataset) if options.dataset else jgs.datasets.communities()
    nodes = {name: getattr(data, name) for name in ("x", "y", "train_mask", "test_mask")}
    if missing := [name for name, array in nodes.items() if array is None]:
        parser.error(f"{data.name} has no {', '.join(missing)}")

    mesh = jax.make_mesh((jax.device_count(),), ("nodes",))
    graph = jgs.distributed.partition(data.edge_index, data.num_nodes, mesh)
    with jax.set_mesh(mesh):
        classes = int(nodes["y"].max()) + 1
        scores = train(graph, jax.tree.map(graph.shard_nodes, nodes), classes, options.epochs)

    if jax.process_index() == 0:
        print(f"{graph} in {jax.process_count()} processes; a shard receives up to {graph.halo_rows} rows")
        for epoch, (loss, accuracy) in enumerate(scores):
            print(f"epoch {epoch}: loss {loss:.6f}, test accuracy {accuracy:.3f}")


if __name__ == "__main__":
    main()
