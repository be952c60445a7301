"""The suite `training`: loops that pay for their own data, by wall time.

`gin_epoch` is an epoch of mini-batches. Its peers are jraph's batching, and PyG's loader without and with
worker processes. `sampled_sage` is a step with its sampling, and `jgs-presampled` the model alone. Each call
trains at the learning rate that it gets. The check is at a rate of 0, against the float64 of `bench.tasks`.
"""

import concurrent.futures
import functools
import itertools
import math
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

import jgs
from bench import machine, results
from bench.base import Contender, Workload
from bench.cases import Case
from bench.comparisons import Comparison, figure, speed
from bench.contenders.libraries import PYG
from bench.results import Document, Record
from bench.tasks import BATCH_SIZE, Molecules, Neighbourhoods
from jgs.loader import Batch, DataLoader

EPOCH = Case("gin_epoch", "NCI109", 64)
_LEARNING_RATE = 1e-3
# jgs's loader repeats this many passes, so that every shape is compiled before it is timed.
_PASSES = 8
_MOST_LOADER_WORKERS = 4
_WORKER_TIMEOUT_S = 30


def _loop(run: Callable[[float], Any], steps: int = 1) -> Workload:
    return Workload(run, lambda: (_LEARNING_RATE,), checked_argument=lambda: 0.0, steps=steps)


def _adam(loss: Callable[..., tuple[Array, Any]], parameters: Any) -> tuple[Callable[..., Any], Any]:
    """`step(state, rate, *inputs) -> (state, extra)` for `loss(parameters, *inputs) -> (value, extra)`."""
    import optax

    adam = optax.scale_by_adam()

    def step(state: Any, rate: Array, *inputs: Any) -> tuple[Any, Any]:
        gradients, extra = jax.grad(loss, has_aux=True)(state[0], *inputs)
        updates, moments = adam.update(gradients, state[1])
        return (jax.tree.map(lambda old, update: old - rate * update, state[0], updates), moments), extra

    shapes = jax.eval_shape(adam.init, parameters)
    return step, jax.device_put(
        (parameters, jax.tree.map(lambda leaf: np.zeros(leaf.shape, leaf.dtype), shapes))
    )


def _cross_entropy(logits: Array, labels: Array) -> Array:
    return -jnp.take_along_axis(jax.nn.log_softmax(logits), labels[:, None], 1)[:, 0]


def _gin_loop(
    task: Molecules, read: Callable[[Any], tuple[Any, ...]], examples: list[Any], passes: Iterator[Any]
) -> Workload:
    """`read(batch)` gives `x`, the sums over edges and over graphs, the labels and their mask."""

    def loss(parameters: Any, batch: Any) -> tuple[Array, Array]:
        x, aggregate, pool, labels, mask = read(batch)
        losses = _cross_entropy(task.model(parameters, x, aggregate, pool), labels)
        return losses.mean(where=mask), losses.sum(where=mask)

    update, state = _adam(loss, task.parameters)

    @functools.partial(jax.jit, donate_argnums=(0, 1))
    def step(state: Any, total: Array, rate: Array, batch: Any) -> tuple[Any, Array]:
        state, summed = update(state, rate, batch)
        return state, total + summed

    def run(rate: float) -> Any:
        nonlocal state
        total, on_device = jax.device_put(np.float32(0)), jax.device_put(np.float32(rate))
        for batch in next(passes):
            state, total = step(state, total, on_device, batch)
        return jax.block_until_ready((total, state))[0]

    zero = jax.device_put(np.float32(0))
    with concurrent.futures.ThreadPoolExecutor() as threads:
        list(threads.map(lambda batch: step.lower(state, zero, zero, batch).compile(), examples))
    return _loop(run)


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

    loader = DataLoader(task.graphs, BATCH_SIZE, shuffle=True)
    shapes = {
        (len(batch.node_mask), len(batch.edge_mask)): batch
        for n in range(_PASSES)
        for batch in loader.epoch(n)
    }
    return _gin_loop(task, read, list(shapes.values()), map(loader.epoch, itertools.cycle(range(_PASSES))))


def _jraph_epoch(task: Molecules) -> Workload:
    """Batches are filled to the size of `BATCH_SIZE` average graphs, which leaves the least padding."""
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

    graphs, random = list(map(as_tuple, task.graphs)), np.random.default_rng(0)
    sizes = np.array([(graph.n_node[0], graph.n_edge[0]) for graph in graphs])
    # A batch ends before the first graph that does not fit, which leaves about one graph's room unused.
    nodes, edges = map(math.ceil, sizes.mean(0) * (BATCH_SIZE + 1))

    def one_pass() -> Iterator[Any]:
        shuffled = (graphs[i] for i in random.permutation(len(graphs)).tolist())
        return jraph.dynamically_batch(shuffled, nodes, edges, BATCH_SIZE * 5 // 4)

    return _gin_loop(task, read, [next(one_pass())], iter(one_pass, None))


def _pyg_epoch(task: Molecules, *, with_workers: bool) -> Workload:
    import torch
    import torch_geometric as pyg

    on_gpu = jax.default_backend() == "gpu"
    device = "cuda" if on_gpu else "cpu"
    torch.set_float32_matmul_precision("high" if on_gpu else "highest")  # as JAX

    modules = torch.nn.ModuleList()
    for depth, pair in enumerate(task.parameters, 1):
        first, second = (torch.nn.Linear(*own["kernel"].shape) for own in pair)
        mlp = torch.nn.Sequential(first, torch.nn.ReLU(), second)
        modules.append(mlp if depth == len(task.parameters) else pyg.nn.GINConv(mlp))
        for layer, own in zip((first, second), pair, strict=True):  # GINConv has just drawn new values.
            layer.load_state_dict(
                {"weight": torch.tensor(own["kernel"].T), "bias": torch.tensor(own["bias"])}
            )
    *layers, head = modules.to(device)
    optimizer = torch.optim.Adam(modules.parameters(), fused=True)
    graphs = [
        pyg.data.Data(torch.tensor(each.x), torch.tensor(each.edge_index).long(), y=torch.tensor(each.y))
        for each in task.graphs
    ]
    options = {}
    if with_workers:
        workers = min(max(machine.cores() - 1, 1), _MOST_LOADER_WORKERS)
        options = {"num_workers": workers, "persistent_workers": True, "timeout": _WORKER_TIMEOUT_S}
    loader = pyg.loader.DataLoader(graphs, BATCH_SIZE, shuffle=True, **options)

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

    return _loop(run)


def _sage_loop(
    task: Neighbourhoods, blocks_of: Callable[..., tuple[Any, Any]], inputs: list[Any], backend: str
) -> Workload:
    """One step for each of the `inputs`, from which `blocks_of` makes the nodes and the blocks."""
    from flax import nnx

    width = task.x.shape[1]
    definition, _ = nnx.split(
        nnx.eval_shape(lambda: jgs.nn.SAGEConv(width, width, backend=backend, rngs=nnx.Rngs(0)))
    )

    def loss(parameters: Any, x: Array, given: Any) -> tuple[Array, Array]:
        nodes, blocks = blocks_of(*given)
        h = jgs.gather(x, nodes, backend=backend)
        for depth, (own, block) in enumerate(zip(parameters, blocks, strict=True)):
            h = jax.nn.relu(h) if depth else h
            h = nnx.merge(definition, own)((h, h[: block.num_destinations]), block)
        return _cross_entropy(h, nodes[: len(h)] % width).mean(), h

    update, state = _adam(loss, task.parameters)
    step = jax.jit(update, donate_argnums=0)

    def run(rate: float) -> Any:
        nonlocal state
        on_device = jax.device_put(np.float32(rate))
        for given in inputs:
            state, logits = step(state, on_device, task.x, given)
        return jax.block_until_ready((logits, state))[0]

    step.lower(state, jax.device_put(np.float32(0)), task.x, inputs[0]).compile()
    return _loop(run, len(inputs))


def _sampling_steps(task: Neighbourhoods, backend: str) -> Workload:
    def blocks_of(key: Array, graph: jgs.Graph, seeds: Array) -> tuple[Any, Any]:
        sample = jgs.sample_neighbors(key, graph, seeds, task.fanouts, max_nodes=task.max_nodes)
        return sample.nodes, sample.blocks

    loop = _sage_loop(task, blocks_of, [(key, task.graph, seeds) for key, seeds in task.draws], backend)
    return loop._replace(figures=lambda: {"dropped_per_million": task.dropped_per_million})


def _model_steps(task: Neighbourhoods, backend: str) -> Workload:
    """Every step gets the same sample, since each exact size would be a compilation."""
    prepare = jax.jit(lambda ends: [jgs.prepare(*each) for each in zip(ends, task.block_sizes, strict=True)])
    given = jax.device_put(task.nodes), prepare(task.block_edges)
    return _sage_loop(task, lambda nodes, blocks: (nodes, blocks), [given] * len(task.draws), backend)


def _over_the_model(document: Document, record: Record) -> float | None:
    gain = results.ratio(record, ("jgs-presampled",))
    return gain and 1 / gain


def comparisons(platform: str) -> Iterator[Comparison]:
    for against, peer in (("PyG", "pyg-loader"), ("PyG with workers", "pyg-workers"), ("jraph", "jraph")):
        yield speed("training", (EPOCH,), against, (peer,), ", with loading")
    sampled = Case("sampled_sage", "products-like" if platform == "gpu" else "arxiv-like", 128)
    for title, measure in (
        ("time over that of the model alone", _over_the_model),
        ("edges dropped in a million", figure("dropped_per_million")),
    ):
        yield Comparison("training", f"sampled_sage: {title}", (sampled,), (), measure, is_cost=True)


_epoch = functools.partial(Contender, ops=("gin_epoch",), eager=True)
_sampled = functools.partial(Contender, ops=("sampled_sage",), eager=True, needs=("flax", "optax"))

PROBLEMS = {"gin_epoch": Molecules, "sampled_sage": Neighbourhoods}
CONTENDERS = (
    _epoch("jgs", "jgs", build=_jgs_epoch, needs=("optax",)),
    _epoch("jraph", "jraph", build=_jraph_epoch, needs=("jraph", "optax")),
    _epoch("pyg-loader", "pyg", build=functools.partial(_pyg_epoch, with_workers=False), needs=PYG),
    _epoch("pyg-workers", "pyg", build=functools.partial(_pyg_epoch, with_workers=True), needs=PYG),
    _sampled("jgs", "jgs", build=_sampling_steps),
    _sampled("jgs-presampled", "jgs", build=_model_steps),
)
