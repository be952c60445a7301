"""The problems on a named graph, and the workload of an operation's function."""

import functools
import time
from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

import jgs
from bench import checking, graphs, ops
from bench.base import Contender, Problem, Workload
from bench.cases import Case

# This is how a contender receives the edges. All but the last are sorted by destination, at no cost to it.
#   sorted     a `Sorted`
#   matrix     a `Matrix`
#   pairs      a `[2, E]` array
#   graph      a `jgs.Graph`
#   optimized  a `jgs.Graph` after `jgs.optimize`
#   shuffled   a `[2, E]` array in random order
Form = Literal["sorted", "matrix", "pairs", "graph", "optimized", "shuffled"]

_LARGE_EDGES = 10_000_000


class Sorted(NamedTuple):
    sources: Array
    destinations: Array
    row_start: Array

    @property
    def num_nodes(self) -> int:
        return len(self.row_start) - 1


class Matrix(NamedTuple):
    values: Array
    sources: Array
    row_start: Array


@functools.partial(jax.jit, static_argnums=0)
def _arrange(form: Form, edges: Sorted) -> Any:
    if form == "graph":
        return jgs.prepare(edges[:2], edges.num_nodes, sorted=True)
    if form == "matrix":
        return Matrix(jnp.ones(len(edges.sources)), edges.sources, edges.row_start)
    return edges if form == "sorted" else jnp.stack(edges[:2])


@functools.lru_cache(1)
def _on_device(dataset: str) -> dict[str, Any]:
    """The forms of the present graph that have been made, and `optimize_s`."""
    graph = graphs.load(dataset)
    return {"sorted": Sorted(*jax.device_put((graph.sources, graph.destinations, graph.row_start)))}


class OnGraph(Problem):
    def __init__(self, case: Case) -> None:
        super().__init__(case)
        self.size = graphs.load(case.dataset).size
        self.is_large = self.size.edges > _LARGE_EDGES
        self.message_bytes = self.size.edges * case.feature * jnp.dtype(case.dtype).itemsize

    def describe(self) -> dict[str, Any]:
        return {"graph": graphs.load(self.case.dataset).describe()}

    def edges(self, form: Form) -> Any:
        made, graph = _on_device(self.case.dataset), graphs.load(self.case.dataset)
        if form in made:
            return made[form]
        if form == "optimized":
            prepared, start = jax.block_until_ready(self.edges("graph")), time.perf_counter()
            made[form] = jax.block_until_ready(jgs.optimize(prepared))
            made["optimize_s"] = time.perf_counter() - start
        elif form == "shuffled":
            order = np.random.default_rng(0).permutation(self.size.edges)
            made[form] = jax.device_put(np.stack([graph.sources[order], graph.destinations[order]]))
        else:
            made[form] = _arrange(form, made["sorted"])
        return made[form]

    def edge_shapes(self, form: Form) -> Any:
        lengths = self.size.edges, self.size.edges, self.size.nodes + 1
        return _arrange.eval_shape(form, Sorted._make(jax.ShapeDtypeStruct((n,), np.int32) for n in lengths))


class Operation(OnGraph):
    def __init__(self, case: Case) -> None:
        super().__init__(case)
        self.tolerance = checking.tolerance(case)

    def describe(self) -> dict[str, Any]:
        return super().describe() | ops.traffic(self.case, self.size)

    def expected(self) -> list[np.ndarray]:
        return checking.expected(self.case, graphs.load(self.case.dataset).sample)

    def error(self, found: Any, wanted: Any) -> float:
        return checking.error(found, wanted)

    def operands(self) -> tuple[Array, ...]:
        return tuple(
            jax.device_put(checking.values(operand.shape(self.size), self.case.dtype, seed))
            for seed, operand in enumerate(ops.operands(self.case))
        )

    def cotangent(self, for_check: bool = False) -> Array | None:
        sample = graphs.load(self.case.dataset).sample if for_check else None
        return (
            jax.device_put(checking.cotangent(self.case, self.size, sample)) if self.case.backward else None
        )

    def watch(self, outputs: Sequence[Any], is_jgs: bool = False) -> list[np.ndarray]:
        sample = graphs.load(self.case.dataset).sample
        found = checking.watch(self.case, self.size, sample, outputs)
        if not is_jgs and self.case.reduce in ("max", "min"):
            found[0][sample.degree == 0] = 0  # Peers differ on empty rows.
        return found


def in_jax(
    name: str, group: str, names: tuple[str, ...], function: Callable[..., Array], form: Form, **fields: Any
) -> Contender:
    """`function(case, edges, *operands)` returns the result, and is differentiated here."""

    def build(problem: Operation, **backend: str) -> Workload:
        case = problem.case

        def call(edges: Any, operands: tuple[Array, ...], cotangent: Array | None) -> tuple[Array, ...]:
            bound = functools.partial(function, case, edges, **backend)
            if cotangent is None:
                return (bound(*operands),)
            out, pullback = jax.vjp(bound, *operands)
            return out, *pullback(cotangent)

        def shapes() -> tuple[Any, ...]:
            signature = ops.OPS[case.op].signature(case)
            *operands, result = (
                jax.ShapeDtypeStruct(each.shape(problem.size), case.dtype) for each in signature
            )
            return problem.edge_shapes(form), tuple(operands), result if case.backward else None

        def figures() -> dict[str, Any]:
            return {"optimize_s": _on_device(case.dataset)["optimize_s"]} if form == "optimized" else {}

        return Workload(
            call,
            lambda: (problem.edges(form), problem.operands(), problem.cotangent()),
            shapes,
            functools.partial(problem.watch, is_jgs=group == "jgs"),
            checked_argument=functools.partial(problem.cotangent, for_check=True),
            figures=figures,
        )

    return Contender(name, group, names, build, ahead=form != "optimized", **fields)


def eager(
    name: str, group: str, names: tuple[str, ...], function: Callable[..., Any], form: Form, **fields: Any
) -> Contender:
    """`function(case, edges, *operands)` returns the timed `call(cotangent) -> (result, *gradients)`."""

    def build(problem: Operation) -> Workload:
        def cotangent(for_check: bool = False) -> Any:
            array = problem.cotangent(for_check)
            return (
                None if array is None else tensor(array) if "torch" in fields["needs"] else np.asarray(array)
            )

        call = function(problem.case, problem.edges(form), *problem.operands())
        return Workload(call, lambda: (cotangent(),), None, problem.watch, None, lambda: cotangent(True))

    return Contender(name, group, names, build, eager=True, **fields)


def tensor(array: Array) -> Any:
    """PyTorch reads JAX's buffer without a copy."""
    import torch

    return torch.from_dlpack(array.block_until_ready())
