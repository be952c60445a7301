"""The suite `relations`: the `RGCNConv` layer of PyG's link-prediction example, with all its gradients.

The graph is random, with FB15k-237's sizes and with skewed relations and degrees. jgs gets raw edges and
types, so its time includes every sort. `torch-sorted` is what PyG's users could write by hand, with free
preparation, and `torch-captured` is that in a CUDA graph. `FastRGCNConv` would take 109 GB.
"""

import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import numpy as np
import scipy.sparse
from jax import Array

import jgs
from bench import graphs
from bench.base import Contender, Problem, Workload
from bench.cases import Case
from bench.comparisons import Comparison, figure, speed
from bench.contenders.libraries import PYG, start_torch

LAYER = Case("rgcn", "FB15k-237-like", 500, backward=True)
SIZES = {"nodes": 14_534, "edges": 544_230, "relations": 474, "blocks": 5}


class Operands(NamedTuple):
    x: np.ndarray
    kernel: np.ndarray  # [relations, blocks, in, out]
    root: np.ndarray
    edge_index: np.ndarray
    edge_type: np.ndarray


@functools.cache
def _draw(nodes: int, edges: int, relations: int, width: int, blocks: int) -> Operands:
    random, side = np.random.default_rng(0), width // blocks

    def skewed(count: int, power: float, *shape: int) -> np.ndarray:
        weights = random.permutation(np.arange(1, count + 1) ** -power)
        return random.choice(count, shape, p=weights / weights.sum()).astype(np.int32)

    def normal(scale: float, *shape: int) -> np.ndarray:
        return random.standard_normal(shape, np.float32) * scale**-0.5

    floats = normal(1, nodes, width), normal(side, relations, blocks, side, side), normal(width, width, width)
    return Operands(*floats, skewed(nodes, 0.6, 2, edges), skewed(relations, 0.8, edges))


def _gradients(problem: Operands) -> list[np.ndarray]:
    """Those of `sum(out**2) / 2`, in float64."""
    x, kernel, root = (each.astype(np.float64) for each in problem[:3])
    out, parts = x @ root, []

    def by_block(rows: np.ndarray) -> np.ndarray:
        return rows.reshape(len(rows), *kernel.shape[1:3]).swapaxes(0, 1)

    for relation in np.unique(problem.edge_type):
        ends = problem.edge_index[:, problem.edge_type == relation]
        (sources, column), (destinations, row) = (np.unique(each, return_inverse=True) for each in ends)
        mean = scipy.sparse.csr_array((1 / np.bincount(row)[row], (row, column)))
        out[destinations] += np.hstack(by_block(mean @ x[sources]) @ kernel[relation])
        parts.append((relation, sources, destinations, mean))
    of_x, of_kernel = out @ root.T, np.zeros_like(kernel)
    for relation, sources, destinations, mean in parts:
        upstream = by_block(mean.T @ out[destinations])
        of_x[sources] += np.hstack(upstream @ kernel[relation].mT)
        of_kernel[relation] = by_block(x[sources]).mT @ upstream
    return [of_x, of_kernel, x.T @ out]


class Relations(Problem):
    is_large = True

    @property
    def operands(self) -> Operands:
        return _draw(width=self.case.feature, **SIZES)

    def describe(self) -> dict[str, Any]:
        degrees = np.bincount(self.operands.edge_index[1], minlength=SIZES["nodes"])
        return {"graph": graphs.describe(degrees, synthetic=True)}

    def expected(self) -> list[np.ndarray]:
        return _gradients(self.operands)

    def error(self, found: Any, wanted: Any) -> float:
        pairs = zip(map(np.asarray, found), wanted, strict=True)
        return float(np.max([np.linalg.norm(one - other) / np.linalg.norm(other) for one, other in pairs]))


def _with_jgs(problem: Relations, backend: str) -> Workload:
    options: Any = {"num_blocks": SIZES["blocks"], "use_bias": False, "backend": backend}
    layer = jgs.linen.RGCNConv(problem.case.feature, SIZES["relations"], **options)

    def loss(x: Array, kernel: Array, root: Array, *graph: Array) -> Array:
        out: Any = layer.apply({"params": {"kernel": kernel, "root": {"kernel": root}}}, x, *graph)
        return (out**2).sum() / 2

    return Workload(jax.grad(loss, (0, 1, 2)), lambda: jax.device_put(problem.operands))


def _with_torch(name: str, problem: Relations) -> Workload:
    import torch
    from torch_geometric.nn import RGCNConv

    device, relations, blocks = start_torch(), SIZES["relations"], SIZES["blocks"]
    given = [torch.tensor(each, device=device) for each in problem.operands]
    x, kernel, root = floats = list(map(torch.nn.Parameter, given[:3]))
    edge_index, edge_type = (each.long() for each in given[3:])
    layer = RGCNConv(x.shape[1], x.shape[1], relations, num_blocks=blocks, bias=False)
    layer.weight, layer.root = kernel, root

    kinds, order = edge_type.sort()
    (sources, destinations), counts = edge_index[:, order], kinds.bincount(minlength=relations).tolist()
    _, pair, sizes = (destinations * relations + kinds).unique(return_inverse=True, return_counts=True)
    share = 1 / sizes[pair, None]

    def by_hand() -> Any:
        rows = x.index_select(0, sources).view(len(sources), blocks, -1).split(counts)
        parts = [
            (group.transpose(0, 1) @ matrix).transpose(0, 1)
            for group, matrix in zip(rows, kernel, strict=True)
        ]
        return (x @ root).index_add(0, destinations, torch.cat(parts).flatten(1) * share)

    def gradients() -> Any:
        out = layer(x, edge_index, edge_type) if name == "pyg" else by_hand()
        return torch.autograd.grad((out**2).sum() / 2, floats)

    call: Callable[[], Any] = gradients
    if name == "torch-captured":  # PyG's layer cannot be captured, since it reads sizes back from the device.
        gradients()
        captured: Any = torch.cuda.CUDAGraph()
        with torch.cuda.graph(captured):
            found = gradients()
        call = lambda: captured.replay() or found  # noqa: E731
    return Workload(call, tuple, comparable=lambda gradients: [each.cpu() for each in gradients])


def comparisons(platform: str) -> Iterator[Comparison]:
    if platform == "gpu":
        yield speed("relations", (LAYER,), "PyG", ("pyg",))
        yield speed("relations", (LAYER,), "PyTorch by hand", ("torch",))
        peak = figure("peak_bytes", 1e9)
        yield Comparison("relations", f"{LAYER.subject}: peak GB", (LAYER,), (), peak, is_cost=True)


_peer = functools.partial(Contender, ops=("rgcn",), eager=True, needs=PYG)

PROBLEMS = {"rgcn": Relations}
CONTENDERS = (
    Contender("jgs", "jgs", ("rgcn",), _with_jgs, needs=("flax",)),
    *(
        _peer(name, name.split("-")[0], build=functools.partial(_with_torch, name))
        for name in ("pyg", "torch-sorted", "torch-captured")
    ),
)
