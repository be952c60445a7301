"""Times one `RGCNConv` layer with all its gradients, by default that of PyG's link-prediction example.

Run it as `python -m bench.relations`. The graph is random, with FB15k-237's sizes and with skewed relations
and degrees. Each result is checked against NumPy in float64 before it is timed. Both frameworks multiply in
TF32 on a GPU. The memory includes the operands and the results.
"""

import argparse
import functools
import importlib.util
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import numpy as np
import scipy.sparse

import jgs
from bench import timing


class Problem(NamedTuple):
    x: np.ndarray
    kernel: np.ndarray  # [relations, blocks, in, out]
    root: np.ndarray
    edge_index: np.ndarray
    edge_type: np.ndarray


# A name, a call that gives the gradients of `sum(out**2) / 2` in the three floats, and its bytes if known.
Contender = tuple[str, Callable[[], Any], int | None]


def draw(nodes: int, edges: int, relations: int, width: int, blocks: int) -> Problem:
    random, side = np.random.default_rng(0), width // blocks

    def skewed(count: int, power: float, *shape: int) -> np.ndarray:
        weights = random.permutation(np.arange(1, count + 1) ** -power)
        return random.choice(count, shape, p=weights / weights.sum()).astype(np.int32)

    def normal(scale: float, *shape: int) -> np.ndarray:
        return random.standard_normal(shape, np.float32) * scale**-0.5

    floats = normal(1, nodes, width), normal(side, relations, blocks, side, side), normal(width, width, width)
    return Problem(*floats, skewed(nodes, 0.6, 2, edges), skewed(relations, 0.8, edges))


def expected(problem: Problem) -> list[np.ndarray]:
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


def ours(problem: Problem) -> Iterator[Contender]:
    """It gets raw edges and types, so its time includes every sort."""
    relations, blocks = problem.kernel.shape[:2]
    layer = jgs.linen.RGCNConv(problem.x.shape[1], relations, num_blocks=blocks, use_bias=False)

    def loss(x: Any, kernel: Any, root: Any, *graph: Any) -> Any:
        out: Any = layer.apply({"params": {"kernel": kernel, "root": {"kernel": root}}}, x, *graph)
        return (out**2).sum() / 2

    operands = jax.device_put(problem)
    compiled = jax.jit(jax.grad(loss, (0, 1, 2))).lower(*operands).compile()
    memory: Any = compiled.memory_analysis()
    held = memory.temp_size_in_bytes + memory.argument_size_in_bytes + memory.output_size_in_bytes
    yield "jgs", functools.partial(compiled, *operands), held


def peers(problem: Problem) -> Iterator[Contender]:
    """`FastRGCNConv` is left out: its matrix for each edge would take 109 GB at the default sizes."""
    import torch
    from torch_geometric.nn import RGCNConv

    torch.set_float32_matmul_precision("high")
    device, (relations, blocks) = (
        "cuda" if jax.default_backend() == "gpu" else "cpu",
        problem.kernel.shape[:2],
    )
    x, kernel, root = floats = [torch.nn.Parameter(torch.tensor(each, device=device)) for each in problem[:3]]
    edge_index, edge_type = (torch.tensor(each, device=device).long() for each in problem[3:])
    layer = RGCNConv(x.shape[1], x.shape[1], relations, num_blocks=blocks, bias=False)
    layer.weight, layer.root = kernel, root

    # Not a layer of PyG's, but what its users could write by hand. Its preparation is free.
    kinds, order = edge_type.sort()
    (sources, destinations), counts = edge_index[:, order], kinds.bincount(minlength=relations).tolist()
    _, pair, sizes = (destinations * relations + kinds).unique(return_inverse=True, return_counts=True)
    share = 1 / sizes[pair, None]

    def by_hand() -> Any:
        rows = x.index_select(0, sources).view(len(sources), blocks, -1).split(counts)
        parts = [
            (own.transpose(0, 1) @ matrix).transpose(0, 1) for own, matrix in zip(rows, kernel, strict=True)
        ]
        return (x @ root).index_add(0, destinations, torch.cat(parts).flatten(1) * share)

    def gradients(forward: Callable[[], Any]) -> Any:
        return torch.autograd.grad((forward() ** 2).sum() / 2, floats)

    forms = {"PyG": lambda: layer(x, edge_index, edge_type), "PyTorch, sorted by relation": by_hand}
    for name, forward in forms.items():
        call, held = functools.partial(gradients, forward), None
        if device == "cuda":
            torch.cuda.empty_cache()
            torch.cuda.reset_peak_memory_stats()
            call()
            held = torch.cuda.max_memory_allocated()
        yield name, call, held
    if device == "cuda":  # PyG's layer cannot be captured, since it reads sizes back from the device.
        with torch.cuda.graph(captured := torch.cuda.CUDAGraph()):
            found = gradients(by_hand)
        yield "the same in a CUDA graph", lambda: captured.replay() or found, held


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    defaults = {"nodes": 14_534, "edges": 544_230, "relations": 474, "width": 500, "blocks": 5}
    for name, default in defaults.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    problem = draw(**vars(parser.parse_args(argv)))
    reference = expected(problem)
    print(f"{jax.devices()[0].device_kind}, JAX {jax.__version__}")
    for contenders in (ours, peers)[: 1 + bool(importlib.util.find_spec("torch_geometric"))]:
        for name, call, held in contenders(problem):
            for found, wanted in zip(call(), reference, strict=True):
                error = np.linalg.norm(np.asarray(found if contenders is ours else found.cpu()) - wanted)
                assert error < 1e-3 * np.linalg.norm(wanted), f"{name} is wrong"
            times = timing.measure(
                call, on_gpu=jax.default_backend() == "gpu", with_torch=contenders is peers
            )
            seconds = (times["device_s"] or times["wall_s"])["median"]
            print(
                f"  {name:30}{seconds * 1e3:9.2f} ms" + (f"{held / 1e9:8.2f} GB" if held else ""), flush=True
            )


if __name__ == "__main__":
    main()
