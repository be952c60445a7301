"""Trains GraphSAGE on sampled neighbourhoods, beside the same model in PyTorch Geometric if asked.

python examples/neighbor_sampling.py --dataset cora --seeds 10 --pyg
"""

import argparse
from collections.abc import Iterable, Iterator, Sequence

import jax
import numpy as np
import optax
from flax import nnx
from tqdm import tqdm

import jgs
from jgs.datasets import Dataset

WIDTH, FANOUTS, DROPOUT, LEARNING_RATE, WEIGHT_DECAY = 64, (10, 5), 0.5, 0.01, 0.005
ADAM = optax.chain(optax.add_decayed_weights(WEIGHT_DECAY), optax.adam(LEARNING_RATE))


class GraphSAGE(nnx.Module):
    def __init__(self, features: int, classes: int, rngs: nnx.Rngs) -> None:
        self.first = jgs.nn.SAGEConv(features, WIDTH, rngs=rngs)
        self.dropout = nnx.Dropout(DROPOUT, rngs=rngs)
        self.second = jgs.nn.SAGEConv(WIDTH, classes, rngs=rngs)

    def __call__(self, h: jax.Array, blocks: Sequence[jgs.Graph]) -> jax.Array:
        outer, inner = blocks
        h = self.dropout(nnx.relu(self.first((h, h[: outer.num_destinations]), outer)))
        return self.second((h, h[: inner.num_destinations]), inner)


@nnx.jit(static_argnames="max_nodes")
def train_step(
    model: GraphSAGE,
    optimizer: nnx.Optimizer,
    rngs: nnx.Rngs,
    data: tuple,
    seeds: np.ndarray,
    max_nodes: tuple,
) -> None:
    graph, x, y = data
    sample = jgs.sample_neighbors(rngs(), graph, seeds, FANOUTS, max_nodes=max_nodes)

    def loss_of(model: GraphSAGE) -> jax.Array:
        logits = model(jgs.gather(x, sample.nodes), sample.blocks)
        return optax.softmax_cross_entropy_with_integer_labels(logits, y[seeds]).mean(where=seeds >= 0)

    optimizer.update(model, nnx.grad(loss_of)(model))


def batches_of(nodes: np.ndarray, size: int, random: np.random.Generator) -> np.ndarray:
    """One epoch's seeds. The last batch is padded with -1, so that all have one shape."""
    return np.pad(random.permutation(nodes), (0, -len(nodes) % size), constant_values=-1).reshape(-1, size)


def run_jgs(
    dataset: Dataset, classes: int, seed: int, epochs: Iterable[np.ndarray], typical: list
) -> np.ndarray:
    """Trains a model on each epoch's batches of seeds, and returns its class for every node."""
    graph, x = jgs.prepare(dataset.edge_index, dataset.num_nodes), jax.device_put(dataset.x)
    max_nodes = jgs.choose_max_nodes(jax.random.key(0), graph, typical, FANOUTS)
    data, rngs = (graph, x, jax.device_put(dataset.y)), nnx.Rngs(seed)
    model = GraphSAGE(x.shape[1], classes, rngs)
    optimizer = nnx.Optimizer(model, ADAM, wrt=nnx.Param)
    for batches in epochs:
        for seeds in batches:
            train_step(model, optimizer, rngs, data, seeds, max_nodes)
    model.eval()
    return np.asarray(nnx.jit(GraphSAGE.__call__)(model, x, (graph, graph)).argmax(1))


def run_pyg(dataset: Dataset, classes: int, seed: int, epochs: Iterable[np.ndarray], _: list) -> np.ndarray:
    """The same in PyG. Its `NeighborLoader` needs a compiled extension, so every node draws edges here."""
    import torch
    import torch_geometric as pyg

    torch.manual_seed(seed)
    x = torch.tensor(dataset.x)
    y = torch.tensor(dataset.y).long()
    edges = torch.tensor(dataset.edge_index).long()
    first, second = layers = pyg.nn.SAGEConv(x.shape[1], WIDTH), pyg.nn.SAGEConv(WIDTH, classes)

    def draw() -> Iterator[torch.Tensor]:
        for fanout in reversed(FANOUTS):
            shuffled = edges[:, torch.randperm(edges.shape[1])]
            rows, order = shuffled[1].sort(stable=True)
            yield shuffled[:, order[torch.arange(len(rows)) - torch.searchsorted(rows, rows) < fanout]]

    def model(outer: torch.Tensor, inner: torch.Tensor, training: bool) -> torch.Tensor:
        return second(torch.dropout(first(x, outer).relu(), DROPOUT, training), inner)

    parameters = torch.nn.ModuleList(layers).parameters()
    optimizer = torch.optim.Adam(parameters, LEARNING_RATE, weight_decay=WEIGHT_DECAY)
    for batches in epochs:
        for padded in batches:
            seeds, (outer, inner) = torch.tensor(padded[padded >= 0]), draw()
            optimizer.zero_grad()
            torch.nn.functional.cross_entropy(model(outer, inner, True)[seeds], y[seeds]).backward()
            optimizer.step()
    return model(edges, edges, False).argmax(1).numpy()


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--dataset", default="communities", help="a name of jgs.datasets, or an .npz file")
    parser.add_argument("--seeds", type=int, default=1, help="how many runs to average")
    parser.add_argument("--epochs", type=int, default=20)
    parser.add_argument("--batch-size", type=int, default=48)
    parser.add_argument("--pyg", action="store_true", help="also train in PyG, on the same batches")
    args = parser.parse_args(argv)
    if min(args.seeds, args.epochs, args.batch_size) < 1:
        parser.error("--seeds, --epochs and --batch-size must be at least 1")
    try:
        dataset = jgs.datasets.load(args.dataset)
    except (OSError, ValueError) as error:
        parser.error(str(error))
    x, y, train, test = dataset.x, dataset.y, dataset.train_mask, dataset.test_mask
    if x is None or y is None or train is None or test is None or train.ndim != 1:
        parser.error(f"{args.dataset} lacks features, labels or one split")

    def shuffles(count: int, seed: int) -> list[np.ndarray]:
        random = np.random.default_rng(seed)
        return [batches_of(np.flatnonzero(train), args.batch_size, random) for _ in range(count)]

    typical = [batches[0] for batches in shuffles(16, 0)]
    for name, run in {"jgs": run_jgs, **({"PyG": run_pyg} if args.pyg else {})}.items():
        accuracies = []
        for seed in range(args.seeds):
            epochs = tqdm(shuffles(args.epochs, seed), f"{name}, seed {seed}", unit="epoch", leave=False)
            predicted = run(dataset, int(y.max()) + 1, seed, epochs, typical)
            accuracies.append(100 * np.mean((predicted == y)[test]))
        print(
            f"{name} on {dataset.name}: test accuracy {np.mean(accuracies):.1f} +- {np.std(accuracies):.1f}"
        )


if __name__ == "__main__":
    main()
