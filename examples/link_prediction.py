"""Predicts held-out links with a GCN and a dot product, beside the same model in PyTorch Geometric if asked.

python examples/link_prediction.py --dataset cora --seeds 10 --pyg
"""

import argparse
from collections.abc import Iterable

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from tqdm import tqdm

import jgs

WIDTH, EMBEDDING, LEARNING_RATE = 128, 64, 0.01
ADAM = optax.adam(LEARNING_RATE)  # All seeds share this one object.


class Encoder(nnx.Module):
    def __init__(self, features: int, rngs: nnx.Rngs) -> None:
        self.first = jgs.nn.GCNConv(features, WIDTH, rngs=rngs)
        self.second = jgs.nn.GCNConv(WIDTH, EMBEDDING, rngs=rngs)

    def __call__(self, x: jax.Array, graph: jgs.Graph) -> jax.Array:
        return self.second(nnx.relu(self.first(x, graph)), graph)


@nnx.jit
def train_step(
    model: Encoder, optimizer: nnx.Optimizer, x: jax.Array, graph: jgs.Graph, pairs: np.ndarray
) -> None:
    """The first half of the `[2, 2 L]` pairs are links, and the others are not."""

    def loss_of(model: Encoder) -> jax.Array:
        z, is_link = model(x, graph), jnp.arange(pairs.shape[1]) < pairs.shape[1] // 2
        return optax.sigmoid_binary_cross_entropy(jgs.edge_dot(z, z, pairs), is_link).mean()

    optimizer.update(model, nnx.grad(loss_of)(model))


def run_jgs(
    features: np.ndarray, edge_index: np.ndarray, seed: int, epochs: Iterable[np.ndarray]
) -> np.ndarray:
    """Takes a step on each epoch's pairs, and returns the nodes' embeddings."""
    x, graph = jax.device_put(features), jgs.prepare(edge_index, len(features))
    model = Encoder(x.shape[1], nnx.Rngs(seed))
    optimizer = nnx.Optimizer(model, ADAM, wrt=nnx.Param)
    for pairs in epochs:
        train_step(model, optimizer, x, graph, pairs)
    return np.asarray(nnx.jit(Encoder.__call__)(model, x, graph))


def run_pyg(
    features: np.ndarray, edge_index: np.ndarray, seed: int, epochs: Iterable[np.ndarray]
) -> np.ndarray:
    """The same in PyG."""
    import torch
    import torch_geometric as pyg

    torch.manual_seed(seed)
    x, edges = torch.tensor(features), torch.tensor(edge_index).long()
    model = pyg.nn.GCN(x.shape[1], WIDTH, 2, EMBEDDING, cached=True)
    optimizer = torch.optim.Adam(model.parameters(), LEARNING_RATE)
    for pairs in epochs:
        sources, destinations = model(x, edges)[torch.tensor(pairs).long()]
        is_link = (torch.arange(len(sources)) < len(sources) // 2).float()
        optimizer.zero_grad()
        torch.nn.functional.binary_cross_entropy_with_logits(
            (sources * destinations).sum(1), is_link
        ).backward()
        optimizer.step()
    return model(x, edges).detach().numpy()


def other_pairs(key: jax.Array, graph: jgs.Graph, count: int) -> np.ndarray:
    """`[2, count]` pairs of a random node and one that it has no link to."""
    first, second = jax.random.split(key)
    sources = jax.random.randint(first, (count,), 0, graph.num_sources)
    return np.stack([sources, jgs.sample_negatives(second, graph, sources, 1)[:, 0]])


def area_under_curve(z: np.ndarray, links: np.ndarray, others: np.ndarray) -> float:
    """The share of all choices of a link and another pair in which the link scores higher. A tie is half."""
    positive, negative = (np.sort(z[pairs].prod(0).sum(1)) for pairs in (links, others))
    return np.mean([negative.searchsorted(positive, side) for side in ("left", "right")]) / len(negative)


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--dataset", default="cora", help="a name of jgs.datasets, or an .npz file")
    parser.add_argument("--seeds", type=int, default=1, help="how many random 90/10 splits to average")
    parser.add_argument("--epochs", type=int, default=100)
    parser.add_argument("--pyg", action="store_true", help="also train in PyG, on the same splits")
    args = parser.parse_args(argv)
    if min(args.seeds, args.epochs) < 1:
        parser.error("--seeds and --epochs must be at least 1")
    try:
        dataset = jgs.datasets.load(args.dataset)
    except (OSError, ValueError) as error:
        parser.error(str(error))
    nodes, edges = dataset.num_nodes, jgs.to_undirected(dataset.edge_index)
    links = edges[:, edges[0] <= edges[1]]  # Each stands once, so that both directions are held out together.
    if dataset.x is None or links.shape[1] < 10:
        parser.error(f"{args.dataset} lacks features, or has fewer than 10 links")
    x = (dataset.x / np.maximum(abs(dataset.x).sum(1, keepdims=True), 1)).astype(np.float32)

    for name, run in {"jgs": run_jgs, **({"PyG": run_pyg} if args.pyg else {})}.items():
        areas = []
        for seed in range(args.seeds):
            random = np.random.default_rng(seed)
            test, train = np.split(random.permutation(links, axis=1), [links.shape[1] // 10], axis=1)
            known, keys = jgs.to_undirected(train), jax.random.split(jax.random.key(seed), args.epochs + 1)
            graph = jgs.prepare(known, nodes)
            others = other_pairs(keys[0], jgs.prepare(edges, nodes), test.shape[1])
            bar = tqdm(keys[1:], f"{name}, seed {seed}", unit="epoch", leave=False)
            epochs = (np.hstack([train, other_pairs(key, graph, train.shape[1])]) for key in bar)
            z = run(x, known, seed, epochs)
            areas.append(100 * area_under_curve(z, test, others))
        print(f"{name} on {dataset.name}: test ROC AUC {np.mean(areas):.1f} +- {np.std(areas):.1f}")


if __name__ == "__main__":
    main()
