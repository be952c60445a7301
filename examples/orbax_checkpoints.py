"""Saves a model and its optimiser with Orbax, and goes on from the last checkpoint when it is run again.

python examples/orbax_checkpoints.py checkpoints --steps 40
python examples/orbax_checkpoints.py checkpoints --steps 100
"""

import argparse
from pathlib import Path

import jax
import optax
import orbax.checkpoint as ocp
from flax import nnx

import jgs

ADAM = optax.adam(0.01)


@nnx.jit
def train_step(
    model: jgs.nn.GATConv,
    optimizer: nnx.Optimizer,
    x: jax.Array,
    graph: jgs.Graph,
    y: jax.Array,
    mask: jax.Array,
) -> jax.Array:
    def loss_of(model: jgs.nn.GATConv) -> jax.Array:
        return optax.softmax_cross_entropy_with_integer_labels(model(x, graph), y).mean(where=mask)

    loss, gradients = nnx.value_and_grad(loss_of)(model)
    optimizer.update(model, gradients)
    return loss


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path, help="where the checkpoints are kept")
    parser.add_argument("--steps", type=int, default=100, help="the step to stop at")
    parser.add_argument("--save-every", type=int, default=20)
    args = parser.parse_args(argv)
    if args.save_every < 1:
        parser.error("--save-every must be at least 1")

    data = jgs.datasets.load("communities")
    x, y, mask = jax.device_put((data.x, data.y, data.train_mask))
    graph = jgs.prepare(data.edge_index, data.num_nodes)  # No layer keeps a graph, so none is saved.
    model = jgs.nn.GATConv(x.shape[1], int(y.max()) + 1, dropout=0.3, rngs=nnx.Rngs(0))
    optimizer = nnx.Optimizer(model, ADAM, wrt=nnx.Param)
    # The state of both holds the parameters, the dropout's random stream and Adam's moments.
    training = nnx.Dict(model=model, optimizer=optimizer)

    with ocp.CheckpointManager(args.folder.resolve()) as manager:
        if last := manager.latest_step() or 0:
            nnx.update(training, manager.restore(last, args=ocp.args.StandardRestore(nnx.state(training))))
            print(f"restored step {last}")
        for step in range(last + 1, args.steps + 1):
            loss = train_step(model, optimizer, x, graph, y, mask)
            if step == args.steps or step % args.save_every == 0:
                manager.save(step, args=ocp.args.StandardSave(nnx.state(training)))
                print(f"step {step}: training loss {loss:.7f}", flush=True)


if __name__ == "__main__":
    main()
