"""Recommends items to users with GraphSAGE on sampled links, and reports Recall@20.

python examples/recommender.py [ratings.csv]
"""

import argparse
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from scipy import sparse
from tqdm import tqdm

import jgs

LIKES, LIKED_BY = ("user", "likes", "item"), ("item", "liked_by", "user")
WIDTH, FANOUTS, BATCH_SIZE, LEARNING_RATE, TOP = 32, (10, 5), 512, 0.003, 20


class Recommender(nnx.Module):
    def __init__(self, counts: dict[str, int], rngs: nnx.Rngs) -> None:
        self.tables = nnx.Dict({kind: nnx.Embed(count, WIDTH, rngs=rngs) for kind, count in counts.items()})
        self.layers = nnx.List(
            jgs.nn.HeteroConv({each: jgs.nn.SAGEConv(WIDTH, WIDTH, rngs=rngs) for each in (LIKES, LIKED_BY)})
            for _ in FANOUTS
        )

    def __call__(self, nodes: dict, blocks: tuple) -> dict[str, jax.Array]:
        h = {kind: jgs.gather(self.tables[kind].embedding[...], ids) for kind, ids in nodes.items()}
        for layer, block in zip(self.layers, blocks, strict=True):
            h = layer(h, block)
        return h


@nnx.jit
def train_step(
    model: Recommender, optimizer: nnx.Optimizer, rngs: nnx.Rngs, graphs: dict, links: np.ndarray
) -> jax.Array:
    """Ranks each link's item above one that its user has no link to."""
    users, items = links
    others = jgs.sample_negatives(rngs(), graphs[LIKES], users, 1)[:, 0]
    seeds = {"user": users, "item": jnp.concatenate([items, others])}
    hidden = dict.fromkeys(graphs, graphs[LIKES].find_edges(links))  # Both relations number the links alike.
    sample = jgs.sample_neighbors(rngs(), graphs, seeds, FANOUTS, exclude=hidden)

    def loss_of(model: Recommender) -> jax.Array:
        h = model(sample.nodes, sample.blocks)
        liked, other = jnp.split(h["item"], 2)
        return jax.nn.softplus((h["user"] * (other - liked)).sum(1)).mean(where=others >= 0)

    loss, gradients = nnx.value_and_grad(loss_of)(model)
    optimizer.update(model, gradients)
    return loss


def recall(users: np.ndarray, items: np.ndarray, train: np.ndarray, test: np.ndarray) -> float:
    """The mean share of a user's test items among the `TOP` that score highest, training items apart."""
    seen, wanted = (
        sparse.csr_array((np.ones(links.shape[1], bool), tuple(links)), (len(users), len(items)))
        for links in (train, test)
    )
    shares, tested = [], np.unique(test[0])
    for rows in np.array_split(tested, -(-len(tested) // BATCH_SIZE)):
        scores = np.where(seen[rows].toarray(), -np.inf, users[rows] @ items.T)
        best, hits = np.argpartition(-scores, min(TOP, len(items)) - 1)[:, :TOP], wanted[rows].toarray()
        shares.append(np.take_along_axis(hits, best, 1).sum(1) / hits.sum(1))
    return np.concatenate(shares).mean()


def read_links(path: str | None) -> np.ndarray:
    """Distinct `[2, L]` links, with users and items each numbered from 0."""
    if path is None:  # Each user picks most items from one of 20 genres.
        random = np.random.default_rng(0)
        users, items = random.integers([[2000], [1000]], size=(2, 40_000))
        ends = np.stack(
            [users, np.where(random.random(len(users)) < 0.8, items // 20 * 20 + users % 20, items)]
        )
    else:
        ends = jgs.datasets.load(Path(path), columns=None if path.endswith(".npz") else (0, 1)).edge_index
    return np.unique([np.unique(end, return_inverse=True)[1] for end in ends], axis=1).astype(np.int32)


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument(
        "path", nargs="?", help="a table whose first columns are user and item, or an .npz file"
    )
    parser.add_argument("--epochs", type=int, default=5)
    args = parser.parse_args(argv)
    try:
        links = read_links(args.path)
    except (OSError, ValueError) as error:
        parser.error(str(error))
    if links.shape[1] < 10 or args.epochs < 1:
        parser.error("there must be at least 10 links and 1 epoch")

    random, rngs = np.random.default_rng(0), nnx.Rngs(0)
    counts = {"user": int(links[0].max()) + 1, "item": int(links[1].max()) + 1}
    is_test = random.permutation(links.shape[1]) < links.shape[1] // 5
    train, test = links[:, ~is_test], links[:, is_test]
    graphs = jgs.prepare({LIKES: train, LIKED_BY: train[::-1]}, counts)
    model = Recommender(counts, rngs)
    optimizer = nnx.Optimizer(model, optax.adam(LEARNING_RATE), wrt=nnx.Param)
    steps = -(-train.shape[1] // BATCH_SIZE)
    for _ in tqdm(range(args.epochs * steps), unit="step", leave=False):
        train_step(model, optimizer, rngs, graphs, train[:, random.integers(train.shape[1], size=BATCH_SIZE)])

    nodes = {kind: np.arange(count) for kind, count in counts.items()}
    h = jax.device_get(nnx.jit(Recommender.__call__)(model, nodes, (graphs,) * len(FANOUTS)))
    popularity = np.bincount(train[1], minlength=counts["item"])[:, None]
    print(f"{counts['user']} users, {counts['item']} items, {links.shape[1]} links, a fifth held out")
    print(f"Recall@{TOP}: {recall(h['user'], h['item'], train, test):.3f}")
    print(f"by popularity alone: {recall(np.ones((counts['user'], 1)), popularity, train, test):.3f}")


if __name__ == "__main__":
    main()
