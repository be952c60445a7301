"""What the contenders of a training loop share: the data, the first parameters, and the result in float64."""

import functools
import itertools
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import numpy as np
import scipy.sparse

import jgs
from bench import checking, graphs
from bench.base import Problem
from bench.cases import Case

BATCH_SIZE, GIN_LAYERS = 128, 5
SEEDS, FANOUTS = 1024, (15, 10, 5)
# This many batches of seeds choose `max_nodes`, and the dropped edges are counted on as many others.
_TRIALS = 16
# The steps of one timed run. A GPU's are queued while earlier ones still run, as in training.
_STEPS = {"gpu": _TRIALS, "cpu": 2}


def _kernel(random: np.random.Generator, inputs: int, outputs: int) -> np.ndarray:
    return random.standard_normal((inputs, outputs), np.float32) * np.float32(inputs**-0.5)


def _sums(sources: np.ndarray, destinations: np.ndarray, shape: tuple[int, int]) -> Any:
    """The matrix that sums over the edges into each destination."""
    return scipy.sparse.csr_array((np.ones(len(sources)), (destinations, sources)), shape)


class _Task(Problem):
    description: dict[str, Any]

    def __init__(self, case: Case) -> None:
        super().__init__(case)
        self.tolerance = 1e-2 if jax.default_backend() == "gpu" else 1e-4  # TF32

    def describe(self) -> dict[str, Any]:
        return {"graph": self.description}


class Molecules(_Task):
    """GIN on a TUDataset."""

    def __init__(self, case: Case) -> None:
        super().__init__(case)
        if not os.environ.get("JGS_DATA"):
            raise FileNotFoundError(f"Put it at tu/{case.dataset} in the folder that JGS_DATA names.")
        self.graphs = jgs.datasets.load_graphs(Path(os.environ["JGS_DATA"], "tu", case.dataset))
        whole, random = jgs.loader.collate(self.graphs), np.random.default_rng(0)
        widths = [whole.x.shape[1], *[case.feature] * GIN_LAYERS, whole.y.max() + 1]
        self.parameters = [
            [
                {"kernel": _kernel(random, *shape), "bias": np.zeros(shape[1], np.float32)}
                for shape in ((inputs, case.feature), (case.feature, outputs))
            ]
            for inputs, outputs in itertools.pairwise(widths)
        ]
        self.description = graphs.describe(whole.graph.in_degree, synthetic=False)

    def expected(self) -> np.ndarray:
        """The sum of all graphs' losses."""
        whole = jgs.loader.collate(self.graphs)
        nodes, (sources, destinations) = len(whole.x), whole.edge_index
        aggregate = _sums(sources, destinations, (nodes, nodes))
        pool = _sums(np.arange(nodes), whole.batch, (len(self.graphs), nodes))
        logits = self.model(self.parameters, whole.x.astype(np.float64), aggregate.dot, pool.dot)
        return (np.logaddexp.reduce(logits, axis=1) - logits[np.arange(len(logits)), whole.y]).sum()

    @staticmethod
    def model(parameters: Any, x: Any, aggregate: Callable[[Any], Any], pool: Callable[[Any], Any]) -> Any:
        """For NumPy and JAX alike. The last pair of dense layers is the head."""
        relu = jax.nn.relu if isinstance(x, jax.Array) else functools.partial(np.maximum, 0)

        def mlp(pair: Any, x: Any) -> Any:
            return relu(x @ pair[0]["kernel"] + pair[0]["bias"]) @ pair[1]["kernel"] + pair[1]["bias"]

        for pair in parameters[:-1]:
            x = relu(mlp(pair, x + aggregate(x)))
        return mlp(parameters[-1], pool(x))


class Neighbourhoods(_Task):
    """GraphSAGE on samples of a graph. `expected` is the logits of the last of the `draws`.

    `nodes`, `block_edges` and `block_sizes` are that sample without any padding.
    """

    def __init__(self, case: Case) -> None:
        super().__init__(case)
        dataset, random, width = jgs.datasets.load(case.dataset), np.random.default_rng(0), case.feature
        self.graph = jgs.prepare(jax.device_put(dataset.edge_index), dataset.num_nodes)
        self.x = jax.device_put(checking.values((dataset.num_nodes, width), case.dtype, 0))
        self.parameters: list[dict[str, Any]] = [
            {name: {"kernel": _kernel(random, width, width)} for name in ("neighbors", "root")}
            | {"bias": np.zeros(width, np.float32)}
            for _ in FANOUTS
        ]

        batches = random.choice(dataset.num_nodes, (2, _TRIALS, SEEDS), replace=False).astype(np.int32)
        self.fanouts = FANOUTS
        self.max_nodes = jgs.choose_max_nodes(jax.random.key(_TRIALS), self.graph, batches[0], FANOUTS)
        draws = [(jax.random.key(i), jax.device_put(seeds)) for i, seeds in enumerate(batches[1])]
        self.draws = draws[-_STEPS[jax.default_backend()] :]

        @jax.jit
        def draw(key: jax.Array, graph: jgs.Graph, seeds: jax.Array) -> tuple[Any, ...]:
            sample = jgs.sample_neighbors(key, graph, seeds, FANOUTS, max_nodes=self.max_nodes)
            return sample.nodes, [(block.senders, block.receivers) for block in sample.blocks], sample.dropped

        dropped = kept = 0
        for key, seeds in draws:
            nodes, blocks, count = jax.device_get(draw(key, self.graph, seeds))
            dropped, kept = dropped + int(count), kept + sum(int((ends[0] >= 0).sum()) for ends in blocks)
        self.description = graphs.describe(self.graph.in_degree, dataset.synthetic)
        self.dropped_per_million = 1e6 * dropped / (dropped + kept)

        real_before = np.cumsum(np.r_[0, nodes >= 0], dtype=np.int32)
        rows = [
            len(nodes),
            *(len(ends[0]) // fanout for ends, fanout in zip(blocks, FANOUTS[::-1], strict=True)),
        ]
        self.nodes, self.block_sizes = nodes[nodes >= 0], list(itertools.pairwise(real_before[rows].tolist()))
        self.block_edges = [real_before[np.stack(ends)[:, ends[0] >= 0]] for ends in blocks]

    def expected(self) -> np.ndarray:
        h = np.asarray(self.x)[self.nodes].astype(np.float64)
        for own, ends, sizes in zip(self.parameters, self.block_edges, self.block_sizes, strict=True):
            matrix: Any = _sums(ends[0], ends[1], sizes[::-1])
            mean = matrix @ h / np.maximum(matrix.sum(1), 1)[:, None]
            logits = mean @ own["neighbors"]["kernel"] + h[: sizes[1]] @ own["root"]["kernel"] + own["bias"]
            h = np.maximum(logits, 0)
        return logits
