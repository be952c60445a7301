"""Classifies the nodes of one graph, with the hyper-parameters of each model's paper.

python examples/node_classification.py --model gat --dataset cora --seeds 10
"""

import argparse
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from jax.experimental.sparse import BCOO

import jgs
from jgs.nn import APPNP, GATConv, GCNConv, SAGEConv

# Learning rate, weight decay and most epochs. SAGE borrows GCN's.
SETTINGS = {
    "gcn": (0.01, 5e-4, 200),
    "sage": (0.01, 5e-4, 200),
    "gat": (0.005, 5e-4, 1000),
    "appnp": (0.01, 5e-3, 1000),
}
PATIENCE = 100  # epochs without a better validation loss or accuracy, after which training stops


class Model(nnx.Module):
    def __init__(self, kind: str, features: int, classes: int, rngs: nnx.Rngs, **options: Any) -> None:
        self.kind = kind
        self.dropout = nnx.Dropout(0.6 if kind == "gat" else 0.5, rngs=rngs)
        self.first: Any
        self.second: Any
        if kind == "gat":
            self.first = GATConv(features, 8, heads=8, dropout=0.6, rngs=rngs, **options)
            self.second = GATConv(8 * 8, classes, dropout=0.6, rngs=rngs, **options)
        elif kind == "appnp":
            self.first = nnx.Linear(features, 64, use_bias=False, rngs=rngs)
            self.second = nnx.Linear(64, classes, use_bias=False, rngs=rngs)
            self.propagate = APPNP(K=10, alpha=0.1, dropout=0.5, rngs=rngs, **options)
        else:
            layer = GCNConv if kind == "gcn" else SAGEConv
            self.first = layer(features, 16, rngs=rngs, **options)
            self.second = layer(16, classes, rngs=rngs, **options)

    def __call__(self, x: BCOO, graph: jgs.Graph) -> jax.Array:
        # Bags of words are 99% zeros, so they stay sparse and only the stored entries are dropped out.
        x = BCOO((self.dropout(x.data), x.indices), shape=x.shape)
        if self.kind == "appnp":
            return self.propagate(self.second(self.dropout(nnx.relu(x @ self.first.kernel[...]))), graph)
        activation = nnx.elu if self.kind == "gat" else nnx.relu
        return self.second(self.dropout(activation(self.first(x, graph))), graph)


def loss_of(logits: jax.Array, labels: jax.Array, mask: jax.Array) -> jax.Array:
    return optax.softmax_cross_entropy(logits, nnx.one_hot(labels, logits.shape[1])).mean(where=mask)


@nnx.jit
def run_epoch(model: Model, optimizer: nnx.Optimizer, task: tuple) -> tuple[jax.Array, ...]:
    """One update, then the validation loss, and the validation and test accuracies in percent."""
    x, graph, labels, train_mask, val_mask, test_mask = task
    optimizer.update(model, nnx.grad(lambda model: loss_of(model(x, graph), labels, train_mask))(model))
    logits = nnx.view(model, deterministic=True)(x, graph)
    right = 100.0 * (logits.argmax(1) == labels)
    return loss_of(logits, labels, val_mask), right.mean(where=val_mask), right.mean(where=test_mask)


def train(model: Model, optimizer: nnx.Optimizer, task: tuple, epochs: int) -> float:
    """The test accuracy at the last epoch whose validation loss and accuracy were both the best yet."""
    best_loss, best_accuracy, last_record, chosen = np.inf, 0.0, 0, np.nan
    for epoch in range(1, epochs + 1):
        loss, accuracy, test_accuracy = map(float, run_epoch(model, optimizer, task))
        if loss <= best_loss and accuracy >= best_accuracy:
            chosen = test_accuracy
        if loss <= best_loss or accuracy >= best_accuracy:
            best_loss, best_accuracy, last_record = min(loss, best_loss), max(accuracy, best_accuracy), epoch
        if epoch % 100 == 0:
            print(f"  epoch {epoch}: validation loss {loss:.3f}, accuracy {accuracy:.1f}", flush=True)
        if epoch - last_record >= PATIENCE:
            break
    return chosen


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", choices=SETTINGS, default="gcn")
    parser.add_argument(
        "--dataset", default="communities", help="communities, cora, citeseer or an .npz file"
    )
    parser.add_argument("--seeds", type=int, default=1, help="how many runs to average")
    parser.add_argument("--epochs", type=int, help="the most epochs in a run")
    parser.add_argument("--method", choices=("segment", "scatter"), default="segment")
    parser.add_argument("--backend", choices=("auto", *jgs.available_backends()), default="auto")
    args = parser.parse_args(argv)
    learning_rate, weight_decay, epochs = SETTINGS[args.model]
    epochs = epochs if args.epochs is None else args.epochs
    if min(args.seeds, epochs) < 1:
        parser.error("--seeds and --epochs must be at least 1")
    try:
        data = jgs.datasets.load(args.dataset)
    except (OSError, ValueError) as error:
        parser.error(str(error))
    masks = data.train_mask, data.val_mask, data.test_mask
    if any(part is None for part in (data.x, data.y, *masks)):
        parser.error(f"{args.dataset} lacks features, labels or a split")
    if any(np.asarray(mask).ndim != 1 for mask in masks):
        parser.error(f"{args.dataset} has several splits. Save the masks of one")

    x = np.asarray(data.x)
    if x.min() >= 0:  # word counts become frequencies
        x = x / np.maximum(x.sum(1, keepdims=True), 1e-12)
    stored = BCOO((jnp.asarray(x[x != 0], jnp.float32), jnp.asarray(np.argwhere(x))), shape=x.shape)
    task = jax.device_put((stored, jgs.prepare(data.edge_index, data.num_nodes), data.y, *masks))

    def decays(params: nnx.State) -> nnx.State:  # GAT's paper decays every layer, the others the first
        return nnx.map_state(lambda path, _: args.model == "gat" or path[0] == "first", params)

    # Every seed shares this one object, and with it one compilation.
    adam = optax.chain(optax.add_decayed_weights(weight_decay, decays), optax.adam(learning_rate))
    options = {"method": args.method, "backend": args.backend}
    accuracies = []
    for seed in range(args.seeds):
        model = Model(args.model, x.shape[1], int(np.asarray(data.y).max()) + 1, nnx.Rngs(seed), **options)
        accuracies.append(train(model, nnx.Optimizer(model, adam, wrt=nnx.Param), task, epochs))
        print(f"seed {seed}: test accuracy {accuracies[-1]:.1f}", flush=True)
    mean, deviation = np.mean(accuracies), np.std(accuracies)
    print(f"{args.model} on {data.name}: mean test accuracy {mean:.2f} +- {deviation:.2f}")


if __name__ == "__main__":
    main()
