"""Times HGT against PyG, and GraphSAGE from the host against the same from the device, by wall time.

python -m bench.large_graphs [hgt | host]
"""

import argparse
import functools
import importlib
import os
import statistics
import time
import tracemalloc
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import numpy as np
import optax
from flax import nnx

import jgs
from jgs._graph.host import prepare_on_host

# The sizes of ogbn-mag.
NODES = {"paper": 736_389, "author": 1_134_649, "institution": 8_740, "field": 59_965}
EDGES = {
    ("author", "affiliated_with", "institution"): 1_043_998,
    ("author", "writes", "paper"): 7_145_660,
    ("paper", "cites", "paper"): 5_416_271,
    ("paper", "has_topic", "field"): 7_505_078,
}
FEATURES, HGT_WIDTH, HEADS, VENUES = 128, 64, 4, 349
SEEDS, FANOUTS, RATE = 1024, (15, 10, 5), 1e-3
# The generated graph, and the number of training nodes in the real one.
SAMPLED = {"gpu": ("products-like", 196_615), "cpu": ("arxiv-like", 90_941)}


def compare(runs: dict[str, Callable[[], Any]], rounds: int, steps: int) -> dict[str, float]:
    """The median seconds of a step. The runs take turns, after one round that compiles."""
    seconds: dict[str, list[float]] = {name: [] for name in runs}
    for _ in range(rounds + 1):
        for name, run in runs.items():
            start = time.perf_counter()
            jax.block_until_ready(run())
            seconds[name].append((time.perf_counter() - start) / steps)
    medians = {name: statistics.median(own[1:]) for name, own in seconds.items()}
    print(*(f"  {name}: {1e3 * own:.2f} ms a step" for name, own in medians.items()), sep="\n", flush=True)
    return medians


def trainer(model: nnx.Module, loss: Callable[..., jax.Array]) -> Callable[..., jax.Array]:
    """A function that takes a step of Adam on `loss(model, *arguments)`."""
    (structure, parameters), adam = nnx.split(model), optax.adam(RATE)
    state = jax.jit(lambda own: (own, adam.init(own)))(parameters)

    @functools.partial(jax.jit, donate_argnums=0)
    def update(state: Any, *arguments: Any) -> tuple[Any, jax.Array]:
        value, gradients = jax.value_and_grad(lambda own: loss(nnx.merge(structure, own), *arguments))(
            state[0]
        )
        changes, moments = adam.update(gradients, state[1])
        return (optax.apply_updates(state[0], changes), moments), value

    def step(*arguments: Any) -> jax.Array:
        nonlocal state
        state, value = update(state, *arguments)
        return value

    return step


def mag_like(scale: float) -> tuple[dict[str, np.ndarray], dict[Any, np.ndarray], np.ndarray]:
    """Features, labels, and edges in both directions with skewed degrees, sorted by destination."""
    random, edges = np.random.default_rng(0), {}
    counts = {kind: max(round(scale * count), 1) for kind, count in NODES.items()}
    for (source, name, destination), count in EDGES.items():
        ranks = random.random((2, round(scale * count))) ** 2 * [[counts[source]], [counts[destination]]]
        ids = random.permutation(counts[source]), random.permutation(counts[destination])
        ends = np.stack([own[rank] for own, rank in zip(ids, ranks.astype(int), strict=True)])
        edges[source, name, destination] = np.hstack([ends, ends[::-1]]) if source == destination else ends
        if source != destination:
            edges[destination, f"reverse_{name}", source] = ends[::-1]
    x = {kind: random.standard_normal((count, FEATURES), np.float32) for kind, count in counts.items()}
    edges = {relation: ends[:, ends[1].argsort()] for relation, ends in edges.items()}
    return x, edges, random.integers(VENUES, size=counts["paper"])


def hgt(scale: float, rounds: int, compiles: bool) -> None:
    # Importing PyG, and each compilation, can take half a minute, so they run side by side.
    pool = ThreadPoolExecutor(2)
    importing = pool.submit(importlib.import_module, "torch_geometric.nn")
    device, steps = ("cuda", 5) if jax.default_backend() == "gpu" else ("cpu", 1)
    x, edges, y = mag_like(scale)
    print(f"HGT: {sum(map(len, x.values())):,} nodes, {sum(own.shape[1] for own in edges.values()):,} edges")
    # XLA would drop what cannot reach a paper's class, so neither side is given those relations.
    used = [
        [each for each in edges if each[2] != "institution"],
        [each for each in edges if each[2] == "paper"],
    ]
    # This is `jgs.prepare` without a compilation for the sizes of each relation.
    graphs = {
        each: prepare_on_host(edges[each].astype(np.int32), (len(x[each[0]]), len(x[each[2]])))
        for each in used[0]
    }
    kinds = [list(x), ["paper", "author", "field"]]
    options = [
        (width, HGT_WIDTH, (kinds[i], used[i]), HEADS) for i, width in enumerate((FEATURES, HGT_WIDTH))
    ]
    layers = [jgs.nn.HGTConv(*own, rngs=nnx.Rngs(0)) for own in options]
    ours: Any = nnx.List([*layers, nnx.Linear(HGT_WIDTH, VENUES, rngs=nnx.Rngs(0))])
    data = jax.device_put((x, graphs, y))

    def logits(model: Any, h: Any, graphs: Any) -> Any:
        for i in range(2):
            h = model[i]({kind: h[kind] for kind in kinds[i]}, {each: graphs[each] for each in used[i]})
        return model[2](h["paper"])

    def our_loss(model: Any, x: Any, graphs: Any, y: jax.Array) -> jax.Array:
        return optax.softmax_cross_entropy_with_integer_labels(logits(model, x, graphs), y).mean()

    step, (structure, parameters) = trainer(ours, our_loss), nnx.split(ours)
    first_step = pool.submit(step, *data)
    with jax.default_matmul_precision("highest"):
        gradient = jax.jit(jax.grad(lambda own, *rest: our_loss(nnx.merge(structure, own), *rest)))
        exact = gradient.lower(parameters, *data).compile({"xla_gpu_autotune_level": 0})  # It is not timed.
    pyg, _ = importing.result(), first_step.result()
    pool.shutdown()
    import torch

    theirs = torch.nn.ModuleList([pyg.HGTConv(*own) for own in options])
    theirs = theirs.append(torch.nn.Linear(HGT_WIDTH, VENUES)).to(device)
    their_x, their_edges, their_y = jax.tree.map(lambda own: torch.tensor(own, device=device), (x, edges, y))

    def their_loss() -> Any:
        return torch.nn.functional.cross_entropy(logits(theirs, their_x, their_edges), their_y)

    def load(read: Callable[[Any], Any]) -> None:
        states = [
            {name: read(own).detach().cpu() for name, own in part.named_parameters()} for part in theirs
        ]
        for i in range(2):
            jgs.nn.load_pyg_state(ours[i], states[i])
        ours[2].kernel[...], ours[2].bias[...] = states[2]["weight"].numpy().T, states[2]["bias"].numpy()

    load(lambda own: own)
    found = jax.tree.leaves(jax.device_get(exact(nnx.state(ours), *data)))
    their_loss().backward()
    load(lambda own: torch.zeros_like(own) if own.grad is None else own.grad)
    expected = jax.tree.leaves(jax.device_get(nnx.state(ours)))
    error = max(abs(a - b).max() / max(abs(b).max(), 1e-30) for a, b in zip(found, expected, strict=True))
    print(f"  the gradients differ from PyG's by at most {error:.1e} of a leaf's largest")
    if not error < 1e-3:
        raise SystemExit("That is too much.")

    torch.set_float32_matmul_precision("high" if device == "cuda" else "highest")  # as JAX multiplies
    adam = torch.optim.Adam(theirs.parameters(), RATE, fused=True)

    def their_steps(loss: Callable[[], Any]) -> float:
        for _ in range(steps):
            adam.zero_grad()
            (value := loss()).backward()
            adam.step()
        return value.item()

    peers = {"PyG": their_loss} | ({"PyG, compiled": torch.compile(their_loss)} if compiles else {})
    runs: dict[str, Any] = {name: functools.partial(their_steps, loss) for name, loss in peers.items()}
    seconds = compare(runs | {"jgs": lambda: [step(*data) for _ in range(steps)]}, rounds, steps)
    print(f"  PyG / jgs: {min(seconds[name] for name in peers) / seconds['jgs']:.2f}")


def host(dataset: str, count: int, rounds: int, threads: int | None) -> None:
    data, random = jgs.datasets.load(dataset), np.random.default_rng(0)
    x = random.random((data.num_nodes, FEATURES), np.float32)
    y = random.integers(FEATURES, size=data.num_nodes, dtype=np.int32)
    seeds = random.choice(
        data.num_nodes, (max(min(count, data.num_nodes) // SEEDS, 1), SEEDS), replace=data.num_nodes < SEEDS
    )
    print(f"GraphSAGE on {dataset}: an epoch of {len(seeds)} steps")
    options: Any = {"node_fields": (x, y), "shuffle": True, "threads": threads}
    load = functools.partial(
        jgs.loader.NeighborLoader, data.edge_index, seeds.ravel(), FANOUTS, SEEDS, **options
    )
    tracemalloc.start()
    loader = load()
    building, batch = tracemalloc.get_traced_memory()[1], next(loader.epoch(0, len(seeds) - 1))
    size, making = sum(leaf.nbytes for leaf in jax.tree.leaves(batch)), tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    print(f"  peak MB: {building / 1e6:.0f} to build, {making / 1e6:.0f} for a batch of {size / 1e6:.0f}")

    def from_host(layers: Any, sample: jgs.Sample, fields: Any) -> jax.Array:
        h, labels = fields
        for depth, (layer, block) in enumerate(zip(layers, sample.blocks, strict=True)):
            h = jax.nn.relu(h) if depth else h
            h = layer((h, h[: block.num_destinations]), block)
        return optax.softmax_cross_entropy_with_integer_labels(h, labels[:SEEDS]).mean()

    def from_device(layers: Any, graph: jgs.Graph, fields: Any, number: int, seeds: np.ndarray) -> jax.Array:
        sample = jgs.sample_neighbors(jax.random.key(number), graph, seeds, FANOUTS, max_nodes=max_nodes)
        return from_host(layers, sample, (jgs.gather(fields[0], sample.nodes), fields[1][seeds]))

    graph, fields = jgs.prepare(data.edge_index, data.num_nodes), jax.device_put((x, y))
    max_nodes = jgs.choose_max_nodes(jax.random.key(0), graph, seeds[:16], FANOUTS)
    layers = nnx.List([jgs.nn.SAGEConv(FEATURES, FEATURES, rngs=nnx.Rngs(i)) for i in range(len(FANOUTS))])
    host_step, device_step = trainer(layers, from_host), trainer(layers, from_device)
    runs = {
        "device": lambda: [device_step(graph, fields, *each) for each in enumerate(seeds)],
        "host": lambda: [host_step(*each) for each in loader],
    }
    if jax.default_backend() == "gpu":
        copier, copied_step = load(device=jax.devices()[0]), trainer(layers, from_host)
        runs["host, with device="] = lambda: [copied_step(*each) for each in copier]
    first = (
        float(host_step(*batch)),
        float(device_step(graph, fields, 0, batch[0].nodes[:SEEDS].astype(seeds.dtype))),
    )
    if not np.isclose(*first, rtol=0.01):  # They have the same seeds and weights, but draw other edges.
        raise SystemExit(f"The first losses differ: {first}.")
    seconds = compare(runs, rounds, len(seeds))
    for name in list(runs)[1:]:
        print(f"  {name} / device: {seconds[name] / seconds['device']:.2f}")
    steps = min(len(seeds), 32)
    parts: dict[str, Any] = {
        "loading alone": lambda: sum(1 for _ in loader.epoch(0, len(seeds) - steps)),
        "copying and the step alone": lambda: [host_step(*batch) for _ in range(steps)],
    }
    compare(parts, 1, steps)


def main(argv: list[str] | None = None) -> None:
    on_gpu = jax.default_backend() == "gpu"
    dataset, count = SAMPLED["gpu" if on_gpu else "cpu"]
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("case", nargs="?", choices=["hgt", "host"], help="by default, both")
    parser.add_argument(
        "--scale", type=float, default=0.25 if on_gpu else 0.02, help="HGT's share of ogbn-mag"
    )
    parser.add_argument("--compile", action="store_true", help="also time PyG under torch.compile")
    parser.add_argument("--dataset", default=dataset, help="GraphSAGE's graph")
    parser.add_argument("--nodes", type=int, default=count, help="the seeds of an epoch")
    parser.add_argument("--threads", type=int, help="of the loader")
    parser.add_argument(
        "--rounds", type=int, help="how often to time each; by default 5 for hgt and 1 for host"
    )
    args = parser.parse_args(argv)
    print(f"{jax.devices()[0].device_kind}, JAX {jax.__version__}")
    if args.case != "host":
        hgt(args.scale, args.rounds or 5, args.compile)
    if args.case != "hgt":
        host(args.dataset, args.nodes, args.rounds or 1, args.threads)


if __name__ == "__main__":
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # PyTorch shares the GPU.
    main()
