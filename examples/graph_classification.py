"""Classifies the graphs of a TUDataset with GIN, beside the same model in PyTorch Geometric if asked.

python examples/graph_classification.py data/MUTAG --seeds 10 --pyg
"""

import argparse
import itertools
from collections.abc import Iterable
from typing import Any

import jax
import numpy as np
import optax
from flax import nnx
from tqdm import tqdm

import jgs
from jgs.datasets import Dataset, load_graphs
from jgs.loader import Batch, DataLoader

WIDTH, LAYERS, LEARNING_RATE = 32, 3, 0.003  # The rate falls linearly to 0.
ADAM = optax.inject_hyperparams(optax.adam)(LEARNING_RATE)  # All seeds share this one object.


class GIN(nnx.Module):
    def __init__(self, features: int, classes: int, rngs: nnx.Rngs) -> None:
        def linear(inputs: int, outputs: int) -> nnx.Linear:
            def uniform(key: jax.Array, shape: Any, dtype: Any = float) -> jax.Array:  # PyG's initial values
                return jax.random.uniform(key, shape, dtype, -1, 1) / inputs**0.5

            return nnx.Linear(inputs, outputs, kernel_init=uniform, bias_init=uniform, rngs=rngs)

        def mlp(inputs: int, outputs: int) -> nnx.Module:
            return nnx.Sequential(linear(inputs, WIDTH), nnx.relu, linear(WIDTH, outputs))

        self.layers = nnx.List(jgs.nn.GINConv(mlp(WIDTH if i else features, WIDTH)) for i in range(LAYERS))
        self.head = mlp(WIDTH, classes)

    def __call__(self, batch: Batch) -> jax.Array:
        x = batch.x
        for layer in self.layers:
            x = nnx.relu(layer(x, batch.graph))
        return self.head(jgs.nn.global_add_pool(x, batch.batch, batch.num_graphs, sorted=True))


@nnx.jit
def train_step(model: GIN, optimizer: nnx.Optimizer, batch: Batch, rate: float) -> None:
    def loss_of(model: GIN) -> jax.Array:
        losses = optax.softmax_cross_entropy_with_integer_labels(model(batch), batch.y)
        return losses.mean(where=batch.graph_mask)

    optimizer.opt_state.hyperparams["learning_rate"][...] = rate
    optimizer.update(model, nnx.grad(loss_of)(model))


@nnx.jit
def count_right(model: GIN, batch: Batch) -> jax.Array:
    return (model(batch).argmax(1) == batch.y).sum(where=batch.graph_mask)


def run_jgs(
    train: list, test: list, sizes: tuple[int, int], batch_size: int, seed: int, rates: Iterable
) -> int:
    """Trains a model for one epoch at each learning rate, and returns how many test graphs it gets right."""
    model = GIN(*sizes, nnx.Rngs(seed))
    optimizer = nnx.Optimizer(model, ADAM, wrt=nnx.Param)
    loader = DataLoader(train, batch_size, shuffle=True, seed=seed)
    for rate in rates:
        for batch in loader:
            train_step(model, optimizer, batch, rate)
    return sum(int(count_right(model, batch)) for batch in DataLoader(test, batch_size, max_shapes=1))


def run_pyg(
    train: list, test: list, sizes: tuple[int, int], batch_size: int, seed: int, rates: Iterable
) -> int:
    """The same in PyG, with its own loader."""
    import torch
    import torch_geometric as pyg

    def as_data(graph: Dataset) -> pyg.data.Data:
        return pyg.data.Data(
            torch.tensor(graph.x), torch.tensor(graph.edge_index).long(), y=torch.tensor(graph.y)
        )

    torch.manual_seed(seed)
    widths = [sizes[0], *[WIDTH] * LAYERS, sizes[1]]
    *mlps, head = (pyg.nn.MLP([a, WIDTH, b], norm=None) for a, b in itertools.pairwise(widths))
    layers = torch.nn.ModuleList(map(pyg.nn.GINConv, mlps))

    def model(batch: pyg.data.Batch) -> torch.Tensor:
        x = batch.x
        for layer in layers:
            x = layer(x, batch.edge_index).relu()
        return head(pyg.nn.global_add_pool(x, batch.batch, batch.num_graphs))

    optimizer = torch.optim.Adam([*layers.parameters(), *head.parameters()])
    loader = pyg.loader.DataLoader(list(map(as_data, train)), batch_size, shuffle=True)
    for rate in rates:
        optimizer.param_groups[0]["lr"] = rate
        for batch in loader:
            optimizer.zero_grad()
            torch.nn.functional.cross_entropy(model(batch), batch.y).backward()
            optimizer.step()
    loader = pyg.loader.DataLoader(list(map(as_data, test)), batch_size)
    return sum(int((model(batch).argmax(1) == batch.y).sum()) for batch in loader)


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", help="a TUDataset folder, such as MUTAG or NCI109")
    parser.add_argument("--seeds", type=int, default=1, help="how many random 80/20 splits to average")
    parser.add_argument("--epochs", type=int, default=50)
    parser.add_argument("--batch-size", type=int, default=128)
    parser.add_argument("--pyg", action="store_true", help="also train in PyG, on the same splits")
    args = parser.parse_args(argv)
    if min(args.seeds, args.epochs, args.batch_size) < 1:
        parser.error("--seeds, --epochs and --batch-size must be at least 1")
    try:
        graphs = load_graphs(args.folder)
    except (OSError, ValueError) as error:
        parser.error(str(error))
    x, labels = graphs[0].x, np.array([graph.y for graph in graphs])
    if x is None or not x.shape[1] or labels.dtype.kind != "i":
        parser.error(f"{args.folder} lacks node labels or classes")

    schedule = np.linspace(LEARNING_RATE, 0, args.epochs, endpoint=False).tolist()
    for name, run in {"jgs": run_jgs, **({"PyG": run_pyg} if args.pyg else {})}.items():
        accuracies = []
        for seed in range(args.seeds):
            shuffled = [graphs[i] for i in np.random.default_rng(seed).permutation(len(graphs))]
            test, train = shuffled[: len(graphs) // 5], shuffled[len(graphs) // 5 :]
            rates = tqdm(schedule, f"{name}, seed {seed}", unit="epoch", leave=False)
            right = run(train, test, (x.shape[1], int(labels.max()) + 1), args.batch_size, seed, rates)
            accuracies.append(100 * right / len(test))
        print(
            f"{name} on {graphs[0].name}: test accuracy {np.mean(accuracies):.1f} +- {np.std(accuracies):.1f}"
        )


if __name__ == "__main__":
    main()
