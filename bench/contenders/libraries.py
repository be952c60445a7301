"""SciPy, PyTorch and PyTorch Geometric. They read JAX's buffers without a copy."""

import functools
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
import scipy.sparse
from jax import Array

from bench.cases import Case
from bench.operations import Matrix, Sorted, eager, tensor
from bench.reference import NEGATIVE_SLOPE

Call = Callable[[Any], Sequence[Any]]
PYG = ("torch", "torch_geometric")


def _scipy(case: Case, edges: Matrix, x: Array) -> Call:
    matrix = scipy.sparse.csr_array(tuple(map(np.asarray, edges)), shape=(len(x), len(x)))
    dense = np.asarray(x)
    if not case.backward:
        return lambda _: (matrix @ dense,)
    transposed = matrix.T.tocsr()
    return lambda cotangent: (matrix @ dense, transposed @ np.asarray(cotangent))


def start_torch() -> str:
    """Gives PyTorch the matmul precision that JAX has by default, and returns its name for JAX's device."""
    import torch

    on_gpu = jax.default_backend() == "gpu"
    torch.set_float32_matmul_precision("high" if on_gpu else "highest")
    return "cuda" if on_gpu else "cpu"


def csr_tensor(values: Any, sources: Any, row_start: Any) -> Any:
    import torch

    with warnings.catch_warnings(action="ignore"):  # that sparse tensors are in beta
        size = len(row_start) - 1
        return torch.sparse_csr_tensor(row_start, sources, values, (size, size), check_invariants=False)


def _differentiated(case: Case, forward: Callable[..., Any], operands: Sequence[Array]) -> Call:
    import torch

    inputs = [tensor(operand).requires_grad_(case.backward) for operand in operands]

    def call(cotangent: Any) -> Sequence[Any]:
        out = forward(*inputs)
        return (out, *torch.autograd.grad(out, inputs, cotangent)) if case.backward else (out,)

    return call


def _torch_csr(case: Case, edges: Matrix, x: Array) -> Call:
    matrix, dense = csr_tensor(*map(tensor, edges)), tensor(x)
    if not case.backward:
        return lambda _: (matrix @ dense,)
    transposed = matrix.t().to_sparse_csr()
    return lambda cotangent: (matrix @ dense, transposed @ cotangent)


def _torch_reduce(case: Case, edges: Matrix, x: Array) -> Call:
    import torch

    values, sources, row_start = map(tensor, edges)
    matrix = csr_tensor(values, sources.long(), row_start.long())
    name = {"max": "amax", "min": "amin"}.get(case.reduce, case.reduce)
    return _differentiated(case, lambda dense: torch.sparse.mm(matrix, dense, name), [x])


@functools.cache
def _compiled_sum() -> Any:
    import torch

    def gather_and_add(x: Any, sources: Any, destinations: Any) -> Any:
        return torch.zeros_like(x).index_add_(0, destinations, x[sources])

    # One compilation for each width; past the default of 8, it would silently run uncompiled.
    torch._dynamo.config.recompile_limit = 1000
    return torch.compile(gather_and_add, fullgraph=True)


def _torch_compile(case: Case, edges: Sorted, x: Array) -> Call:
    import torch

    arguments = [tensor(array) for array in (x, edges.sources, edges.destinations)]
    for argument in arguments:
        torch._dynamo.maybe_mark_dynamic(argument, 0)
    torch._dynamo.mark_static(arguments[0], 1)
    return lambda _: (_compiled_sum()(*arguments),)


def _pyg(case: Case, edges: Sorted, *operands: Array) -> Call:
    """The steps of PyG's layers between their linear maps."""
    import torch
    from torch_geometric import utils

    sources, destinations = tensor(edges.sources).long(), tensor(edges.destinations).long()
    leaky = functools.partial(torch.nn.functional.leaky_relu, negative_slope=NEGATIVE_SLOPE)

    def at_source(x: Any) -> Any:
        return x.index_select(0, sources)

    def at_destination(x: Any) -> Any:
        return x.index_select(0, destinations)

    def softmax(scores: Any) -> Any:
        return utils.softmax(scores, destinations, num_nodes=edges.num_nodes)

    def attend(scores: Any, messages: Any) -> Any:
        return utils.scatter(softmax(scores)[..., None] * messages, destinations, 0, edges.num_nodes)

    def gat(source: Any, destination: Any, values: Any) -> Any:
        return attend(leaky(at_source(source) + at_destination(destination)), at_source(values))

    def gatv2(source: Any, destination: Any, att: Any) -> Any:
        messages = at_source(source)
        return attend((att * leaky(messages + at_destination(destination))).sum(-1), messages)

    forms: dict[str, Any] = {"segment_softmax": softmax, "gat": gat, "gatv2": gatv2}
    return _differentiated(case, forms[case.op], operands)


def _single(case: Case, platform: str) -> bool:
    """These peers would accumulate half types in half precision."""
    return case.dtype == "float32"


def _sum(case: Case, platform: str) -> bool:
    return _single(case, platform) and case.reduce == "sum"


def _on_cpu(applies: Callable[[Case, str], bool]) -> Callable[[Case, str], bool]:
    return lambda case, platform: platform == "cpu" and applies(case, platform)


_in_torch = functools.partial(eager, needs=("torch",))

CONTENDERS = (
    eager("scipy", "scipy", ("reduce",), _scipy, "matrix", applies=_on_cpu(_sum), needs=()),
    _in_torch("torch-csr", "torch", ("reduce",), _torch_csr, "matrix", applies=_sum),
    _in_torch("torch-reduce", "torch", ("reduce",), _torch_reduce, "matrix", applies=_on_cpu(_single)),
    _in_torch(
        "torch-compile",
        "torch-compile",
        ("reduce",),
        _torch_compile,
        "sorted",
        applies=lambda case, platform: _sum(case, platform) and not case.backward,
        slow_start=True,
    ),
    eager("pyg", "pyg", ("segment_softmax", "gat"), _pyg, "sorted", applies=_single, needs=PYG, copies=4),
    eager("pyg", "pyg", ("gatv2",), _pyg, "sorted", applies=_single, needs=PYG, copies=6),
)
