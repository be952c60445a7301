"""The suite `large`: one step of Adam on a large graph, by wall time.

`hgt` is two layers on a share of a graph with ogbn-mag's sizes, against eager PyG with the same weights.
`sage_step` samples each batch on the host, against sampling inside the step. `jgs-copied` has its loader copy
the batches ahead.
"""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np
from jax import Array

import jgs
from bench import graphs
from bench.base import Contender, Problem, Workload
from bench.cases import Case
from bench.comparisons import Comparison, speed, speedup
from bench.contenders.libraries import PYG, start_torch
from bench.suites.training import training_loop
from jgs._graph.host import prepare_on_host

_NODES = {"paper": 736_389, "author": 1_134_649, "institution": 8_740, "field": 59_965}
_EDGES = {
    ("author", "affiliated_with", "institution"): 1_043_998,
    ("author", "writes", "paper"): 7_145_660,
    ("paper", "cites", "paper"): 5_416_271,
    ("paper", "has_topic", "field"): 7_505_078,
}
_FEATURES, _HEADS, _VENUES = 128, 4, 349
_SEEDS, _FANOUTS = 1024, (15, 10, 5)
_HGT_STEPS, _SAGE_STEPS = 2, 8


def _trainer(model: Any, predict: Callable[..., tuple[Array, Array]]) -> Callable[..., Array]:
    """Gives `step(rate, *arguments)`, which returns the first logits. `predict` gives logits and labels."""
    import optax
    from flax import nnx

    (structure, parameters), adam = nnx.split(model), optax.scale_by_adam()
    state = jax.jit(lambda tree: (tree, adam.init(tree)))(parameters)

    def loss(parameters: Any, *arguments: Any) -> tuple[Array, Array]:
        logits, labels = predict(nnx.merge(structure, parameters), *arguments)
        return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean(), logits[:_SEEDS]

    @functools.partial(jax.jit, donate_argnums=0)
    def update(state: Any, rate: float, *arguments: Any) -> tuple[Any, Array]:
        gradients, logits = jax.grad(loss, has_aux=True)(state[0], *arguments)
        changes, moments = adam.update(gradients, state[1])
        return (jax.tree.map(lambda old, change: old - rate * change, state[0], changes), moments), logits

    def step(*arguments: Any) -> Array:
        nonlocal state
        state, logits = update(state, *arguments)
        return logits

    return step


def _mag_like(scale: float) -> tuple[dict[str, np.ndarray], dict[Any, np.ndarray], np.ndarray]:
    """Features, labels, and edges in both directions with skewed degrees, sorted by destination."""
    random, edges = np.random.default_rng(0), {}
    counts = {kind: max(round(scale * count), 1) for kind, count in _NODES.items()}
    for (source, name, destination), count in _EDGES.items():
        ranks = random.random((2, round(scale * count))) ** 2 * [[counts[source]], [counts[destination]]]
        ids = random.permutation(counts[source]), random.permutation(counts[destination])
        ends = np.stack([shuffled[rank] for shuffled, rank in zip(ids, ranks.astype(int), strict=True)])
        edges[source, name, destination] = np.hstack([ends, ends[::-1]]) if source == destination else ends
        if source != destination:
            edges[destination, f"reverse_{name}", source] = ends[::-1]
    x = {kind: random.standard_normal((count, _FEATURES), np.float32) for kind, count in counts.items()}
    edges = {relation: ends[:, ends[1].argsort()] for relation, ends in edges.items()}
    return x, edges, random.integers(_VENUES, size=counts["paper"])


class Typed(Problem):
    is_large = True

    def __init__(self, case: Case) -> None:
        super().__init__(case)
        self.tolerance = 1e-2 if jax.default_backend() == "gpu" else 1e-4  # TF32
        self.x, self.edges, self.y = _mag_like(float(case.dataset.split("%")[0]) / 100)
        # XLA would drop what cannot reach a paper's class, so neither side is given those relations.
        ends = (["paper", "author", "field"], ["paper"])
        self.relations = [[each for each in self.edges if each[2] in kinds] for kinds in ends]
        self.kinds = [list(self.x), ends[0]]
        self.options = [
            (width, case.feature, (self.kinds[i], self.relations[i]), _HEADS)
            for i, width in enumerate((_FEATURES, case.feature))
        ]

    def describe(self) -> dict[str, Any]:
        into = ([ends[1] for each, ends in self.edges.items() if each[2] == kind] for kind in self.x)
        return {
            "graph": graphs.describe(np.hstack([np.bincount(np.hstack(ids)) for ids in into]), synthetic=True)
        }

    def in_pyg(self) -> Any:
        import torch
        from torch_geometric.nn import HGTConv

        torch.manual_seed(0)
        layers = [HGTConv(*options) for options in self.options]
        return torch.nn.ModuleList([*layers, torch.nn.Linear(self.case.feature, _VENUES)])

    def logits(self, model: Any, h: Any, edges: Any) -> Any:
        for i in range(2):
            h = model[i](
                {kind: h[kind] for kind in self.kinds[i]}, {each: edges[each] for each in self.relations[i]}
            )
        return model[2](h["paper"])


def _jgs_hgt(task: Typed, backend: str) -> Workload:
    from flax import nnx

    *states, last = (part.state_dict() for part in task.in_pyg())
    layers = [jgs.nn.HGTConv(*options, backend=backend, rngs=nnx.Rngs(0)) for options in task.options]
    for layer, state in zip(layers, states, strict=True):
        jgs.nn.load_pyg_state(layer, state)
    head: Any = nnx.Linear(task.case.feature, _VENUES, rngs=nnx.Rngs(0))
    head.kernel[...], head.bias[...] = last["weight"].numpy().T, last["bias"].numpy()
    # This is `jgs.prepare` without a compilation for the sizes of each relation.
    prepared = {
        each: prepare_on_host(task.edges[each].astype(np.int32), (len(task.x[each[0]]), len(task.x[each[2]])))
        for each in task.relations[0]
    }
    data = jax.device_put((task.x, prepared, task.y))
    step = _trainer(nnx.List([*layers, head]), lambda model, x, edges, y: (task.logits(model, x, edges), y))
    return training_loop(
        lambda rate: jax.block_until_ready([step(rate, *data) for _ in range(_HGT_STEPS)])[0], _HGT_STEPS
    )


def _pyg_hgt(task: Typed) -> Workload:
    import torch

    device = start_torch()
    model = task.in_pyg().to(device)
    x, edges, y = jax.tree.map(lambda array: torch.tensor(array, device=device), (task.x, task.edges, task.y))
    adam = torch.optim.Adam(model.parameters(), fused=True)

    def run(rate: float) -> np.ndarray:
        adam.param_groups[0]["lr"] = rate
        for _ in range(_HGT_STEPS):
            adam.zero_grad()
            torch.nn.functional.cross_entropy(logits := task.logits(model, x, edges), y).backward()
            adam.step()
        return logits[:_SEEDS].detach().cpu().numpy()

    return training_loop(run, _HGT_STEPS)


class Sampled(Problem):
    """The contenders draw other edges for the same seeds, so only the means of their logits agree."""

    is_large, tolerance = True, 1e-2

    def __init__(self, case: Case) -> None:
        super().__init__(case)
        self.data, random = jgs.datasets.load(case.dataset), np.random.default_rng(0)
        count = self.data.num_nodes
        self.fields = (
            random.random((count, case.feature), np.float32),
            np.arange(count, dtype=np.int32) % case.feature,
        )
        self.seeds = random.choice(count, (_SAGE_STEPS, _SEEDS), replace=False)

    def describe(self) -> dict[str, Any]:
        return {"graph": graphs.describe(np.bincount(self.data.edge_index[1]), synthetic=True)}


def _sage(where: str, task: Sampled, backend: str = "auto") -> Workload:
    from flax import nnx

    def from_host(layers: Any, sample: jgs.Sample, fields: Any) -> tuple[Array, Array]:
        h, labels = fields
        for depth, (layer, block) in enumerate(zip(layers, sample.blocks, strict=True)):
            h = jax.nn.relu(h) if depth else h
            h = layer((h, h[: block.num_destinations]), block)
        return h, labels[:_SEEDS]

    def from_device(
        layers: Any, graph: jgs.Graph, fields: Any, number: int, seeds: Any
    ) -> tuple[Array, Array]:
        sample = jgs.sample_neighbors(jax.random.key(number), graph, seeds, _FANOUTS, max_nodes=max_nodes)
        return from_host(layers, sample, (jgs.gather(fields[0], sample.nodes), fields[1][seeds]))

    batches: Any
    if where == "device":
        graph, fields = jgs.prepare(task.data.edge_index, task.data.num_nodes), jax.device_put(task.fields)
        max_nodes = jgs.choose_max_nodes(jax.random.key(0), graph, task.seeds, _FANOUTS)
        batches = [(graph, fields, *each) for each in enumerate(task.seeds)]
    else:
        options: Any = {"node_fields": task.fields, "device": jax.devices()[0] if where == "copied" else None}
        batches = jgs.loader.NeighborLoader(
            task.data.edge_index, task.seeds.ravel(), _FANOUTS, _SEEDS, **options
        )
    width = task.case.feature
    layers = [jgs.nn.SAGEConv(width, width, backend=backend, rngs=nnx.Rngs(i)) for i in range(len(_FANOUTS))]
    step = _trainer(nnx.List(layers), from_device if where == "device" else from_host)
    loop = training_loop(
        lambda rate: jax.block_until_ready([step(rate, *each) for each in batches]), _SAGE_STEPS
    )
    return loop._replace(comparable=lambda logits: np.mean(logits, (0, 1)))


def comparisons(platform: str) -> Iterator[Comparison]:
    share, name = (25, "products-like") if platform == "gpu" else (2, "arxiv-like")
    yield speed("large", (Case("hgt", f"{share}% of mag-like", 64),), "PyG", ("pyg",))
    sampled = (Case("sage_step", name, _FEATURES),)
    yield speed("large", sampled, "from the device", ("device",), " from the host")
    if platform == "gpu":
        title, measure = (
            "sage_step from the host, with device= / from the device",
            speedup(("device",), "jgs-copied"),
        )
        yield Comparison("large", title, sampled, ("device",), measure)


_hgt = functools.partial(Contender, ops=("hgt",), eager=True, needs=(*PYG, "flax"))
_step = functools.partial(Contender, ops=("sage_step",), eager=True, needs=("flax",))

PROBLEMS = {"hgt": Typed, "sage_step": Sampled}
CONTENDERS = (
    _hgt("jgs", "jgs", build=_jgs_hgt),
    _hgt("pyg", "pyg", build=_pyg_hgt),
    _step("jgs", "jgs", build=functools.partial(_sage, "host")),
    _step(
        "jgs-copied",
        "jgs",
        build=functools.partial(_sage, "copied"),
        applies=lambda _, platform: platform == "gpu",
    ),
    _step("device", "device", build=functools.partial(_sage, "device")),
)
