"""The suite `training`: an epoch of GIN on small graphs with their loading, by wall time.

The peers are jraph's batching, and PyG's loader without and with worker processes. What is compared is
the sum of all graphs' losses.
"""

import concurrent.futures
import functools
import itertools
import math
import os
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import scipy.sparse
from jax import Array

import jgs
from bench import graphs, machine
from bench.base import Contender, Problem, Workload
from bench.cases import Case
from bench.comparisons import Comparison, speed
from bench.contenders.libraries import PYG, start_torch
from jgs.loader import Batch, DataLoader

EPOCH = Case("gin_epoch", "NCI109", 64)
_BATCH_SIZE, _LAYERS, _LEARNING_RATE = 128, 5, 1e-3
# jgs's loader repeats this many passes, so that every shape is compiled before it is timed.
_PASSES = 8
_MOST_LOADER_WORKERS = 4
_WORKER_TIMEOUT_S = 30


class Molecules(Problem):
    def __init__(self, case: Case) -> None:
        super().__init__(case)
        if not os.environ.get("JGS_DATA"):
            raise FileNotFoundError(f"Put it at tu/{case.dataset} in the folder that JGS_DATA names.")
        self.tolerance = 1e-2 if jax.default_backend() == "gpu" else 1e-4  # TF32
        self.graphs = jgs.datasets.load_graphs(Path(os.environ["JGS_DATA"], "tu", case.dataset))
        self._whole, random = jgs.loader.collate(self.graphs), np.random.default_rng(0)

        def dense(inputs: int, outputs: int) -> dict[str, np.ndarray]:
            kernel = random.standard_normal((inputs, outputs), np.float32) * np.float32(inputs**-0.5)
            return {"kernel": kernel, "bias": np.zeros(outputs, np.float32)}

        widths = [self._whole.x.shape[1], *[case.feature] * _LAYERS, self._whole.y.max() + 1]
        self.parameters = [
            [dense(inputs, case.feature), dense(case.feature, outputs)]
            for inputs, outputs in itertools.pairwise(widths)
        ]

    def describe(self) -> dict[str, Any]:
        return {"graph": graphs.describe(self._whole.graph.in_degree, synthetic=False)}

    def expected(self) -> np.ndarray:
        whole, (sources, destinations) = self._whole, self._whole.edge_index
        nodes = np.arange(len(whole.x))
        aggregate = scipy.sparse.csr_array((np.ones(len(sources)), (destinations, sources)), [len(nodes)] * 2)
        pool = scipy.sparse.csr_array((np.ones(len(nodes)), (whole.batch, nodes)))
        logits = _gin(self.parameters, whole.x.astype(np.float64), aggregate.dot, pool.dot)
        return (np.logaddexp.reduce(logits, axis=1) - logits[np.arange(len(logits)), whole.y]).sum()


def _gin(parameters: Any, x: Any, aggregate: Callable[[Any], Any], pool: Callable[[Any], Any]) -> Any:
    """For NumPy and JAX alike. The last pair of dense layers is the head."""
    relu = jax.nn.relu if isinstance(x, jax.Array) else functools.partial(np.maximum, 0)

    def mlp(pair: Any, x: Any) -> Any:
        return relu(x @ pair[0]["kernel"] + pair[0]["bias"]) @ pair[1]["kernel"] + pair[1]["bias"]

    for pair in parameters[:-1]:
        x = relu(mlp(pair, x + aggregate(x)))
    return mlp(parameters[-1], pool(x))


def training_loop(run: Callable[[float], Any], steps: int = 1) -> Workload:
    """`run` trains at the learning rate that it gets. Its result is checked at a rate of 0."""
    return Workload(run, lambda: (_LEARNING_RATE,), checked_argument=lambda: 0.0, steps=steps)


def _gin_loop(
    task: Molecules, read: Callable[[Any], tuple[Any, ...]], examples: list[Any], passes: Iterator[Any]
) -> Workload:
    """`read(batch)` gives `x`, the sums over edges and over graphs, the labels and their mask."""
    import optax

    adam, zero = optax.scale_by_adam(), jax.device_put(np.float32(0))
    state = jax.device_put((task.parameters, adam.init(task.parameters)))

    def loss(parameters: Any, batch: Any) -> tuple[Array, Array]:
        x, aggregate, pool, labels, mask = read(batch)
        shares = jax.nn.log_softmax(_gin(parameters, x, aggregate, pool))
        losses = -jnp.take_along_axis(shares, labels[:, None], 1)[:, 0]
        return losses.mean(where=mask), losses.sum(where=mask)

    @functools.partial(jax.jit, donate_argnums=(0, 1))
    def step(state: Any, total: Array, rate: Array, batch: Any) -> tuple[Any, Array]:
        gradients, summed = jax.grad(loss, has_aux=True)(state[0], batch)
        updates, moments = adam.update(gradients, state[1])
        parameters = jax.tree.map(lambda old, update: old - rate * update, state[0], updates)
        return (parameters, moments), total + summed

    def run(rate: float) -> Any:
        nonlocal state
        total, on_device = jax.device_put(np.float32(0)), jax.device_put(np.float32(rate))
        for batch in next(passes):
            state, total = step(state, total, on_device, batch)
        return jax.block_until_ready((total, state))[0]

    with concurrent.futures.ThreadPoolExecutor() as threads:
        list(threads.map(lambda batch: step.lower(state, zero, zero, batch).compile(), examples))
    return training_loop(run)


def _jgs_epoch(task: Molecules, backend: str) -> Workload:
    def read(batch: Batch) -> tuple[Any, ...]:
        return (
            batch.x,
            lambda x: jgs.gather_segment_reduce(x, batch.graph, backend=backend),
            lambda x: jgs.segment_sum(
                x, batch.batch, batch.num_graphs, indices_are_sorted=True, backend=backend
            ),
            batch.y,
            batch.graph_mask,
        )

    loader = DataLoader(task.graphs, _BATCH_SIZE, shuffle=True)
    shapes = {
        (len(batch.node_mask), len(batch.edge_mask)): batch
        for n in range(_PASSES)
        for batch in loader.epoch(n)
    }
    return _gin_loop(task, read, list(shapes.values()), map(loader.epoch, itertools.cycle(range(_PASSES))))


def _jraph_epoch(task: Molecules) -> Workload:
    """Batches are filled to the size of `_BATCH_SIZE` average graphs, which leaves the least padding."""
    import jraph

    def as_tuple(graph: jgs.datasets.Dataset) -> Any:
        senders, receivers = graph.edge_index[:, graph.edge_index[1].argsort(kind="stable")]
        sizes = np.array([[graph.num_nodes], [len(senders)]], np.int32)
        return jraph.GraphsTuple(graph.x, None, receivers, senders, np.asarray(graph.y, np.int32), *sizes)

    def read(batch: Any) -> tuple[Any, ...]:
        nodes, count = len(batch.nodes), len(batch.n_node)
        ids = jnp.repeat(jnp.arange(count), batch.n_node, total_repeat_length=nodes)
        return (
            batch.nodes,
            lambda x: jax.ops.segment_sum(x[batch.senders], batch.receivers, nodes, indices_are_sorted=True),
            lambda x: jax.ops.segment_sum(x, ids, count, indices_are_sorted=True),
            batch.globals,
            jraph.get_graph_padding_mask(batch),
        )

    tuples, random = list(map(as_tuple, task.graphs)), np.random.default_rng(0)
    sizes = np.array([(graph.n_node[0], graph.n_edge[0]) for graph in tuples])
    # A batch ends before the first graph that does not fit, which leaves about one graph's room unused.
    nodes, edges = map(math.ceil, sizes.mean(0) * (_BATCH_SIZE + 1))

    def one_pass() -> Iterator[Any]:
        shuffled = (tuples[i] for i in random.permutation(len(tuples)).tolist())
        return jraph.dynamically_batch(shuffled, nodes, edges, _BATCH_SIZE * 5 // 4)

    return _gin_loop(task, read, [next(one_pass())], iter(one_pass, None))


def _pyg_epoch(task: Molecules, *, with_workers: bool) -> Workload:
    import torch
    import torch_geometric as pyg

    device, modules = start_torch(), torch.nn.ModuleList()
    for depth, pair in enumerate(task.parameters, 1):
        first, second = (torch.nn.Linear(*weights["kernel"].shape) for weights in pair)
        mlp = torch.nn.Sequential(first, torch.nn.ReLU(), second)
        modules.append(mlp if depth == len(task.parameters) else pyg.nn.GINConv(mlp))
        for layer, weights in zip((first, second), pair, strict=True):  # GINConv has just drawn new values.
            layer.load_state_dict(
                {"weight": torch.tensor(weights["kernel"].T), "bias": torch.tensor(weights["bias"])}
            )
    *layers, head = modules.to(device)
    optimizer = torch.optim.Adam(modules.parameters(), fused=True)
    examples = [
        pyg.data.Data(torch.tensor(each.x), torch.tensor(each.edge_index).long(), y=torch.tensor(each.y))
        for each in task.graphs
    ]
    options = {}
    if with_workers:
        workers = min(max(machine.cores() - 1, 1), _MOST_LOADER_WORKERS)
        options = {"num_workers": workers, "persistent_workers": True, "timeout": _WORKER_TIMEOUT_S}
    loader = pyg.loader.DataLoader(examples, _BATCH_SIZE, shuffle=True, **options)

    def run(rate: float) -> Any:
        optimizer.param_groups[0]["lr"], total = rate, torch.zeros((), device=device)
        with warnings.catch_warnings():  # JAX warns of any fork, but the workers use neither it nor the GPU.
            warnings.filterwarnings("ignore", ".*fork")
            batches = iter(loader)
        for batch in batches:
            batch = batch.to(device, non_blocking=True)
            x = batch.x
            for layer in layers:
                x = layer(x, batch.edge_index).relu()
            logits = head(pyg.nn.global_add_pool(x, batch.batch, batch.num_graphs))
            loss = torch.nn.functional.cross_entropy(logits, batch.y)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            total.add_(loss.detach(), alpha=batch.num_graphs)
        return total.item()

    return training_loop(run)


def comparisons(platform: str) -> Iterator[Comparison]:
    for against, peer in (("PyG", "pyg-loader"), ("PyG with workers", "pyg-workers"), ("jraph", "jraph")):
        yield speed("training", (EPOCH,), against, (peer,), ", with loading")


_epoch = functools.partial(Contender, ops=("gin_epoch",), eager=True)

PROBLEMS = {"gin_epoch": Molecules}
CONTENDERS = (
    _epoch("jgs", "jgs", build=_jgs_epoch, needs=("optax",)),
    _epoch("jraph", "jraph", build=_jraph_epoch, needs=("jraph", "optax")),
    _epoch("pyg-loader", "pyg", build=functools.partial(_pyg_epoch, with_workers=False), needs=PYG),
    _epoch("pyg-workers", "pyg", build=functools.partial(_pyg_epoch, with_workers=True), needs=PYG),
)
