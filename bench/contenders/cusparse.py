"""cuSPARSE's SpMM, called directly with each of its CSR algorithms.

JAX and PyTorch call the default algorithm and skip the preprocessing, which is up to three times slower.
PyTorch loads the library and owns the memory.
"""

import ctypes
import functools
from collections.abc import Callable
from typing import Any

from jax import Array

from bench.cases import Case
from bench.contenders.libraries import Call, csr_tensor
from bench.operations import Matrix, eager, tensor

# These are the values of the enumerations in cusparse.h.
_ALGORITHMS = {"alg1": 4, "alg2": 6, "alg3": 12}
_INT32, _FLOAT32, _ROW_MAJOR, _ZERO_BASED, _NOT_TRANSPOSED = 2, 0, 2, 0, 0


def _call(name: str, *arguments: Any) -> None:
    if status := getattr(ctypes.CDLL("libcusparse.so.12"), f"cusparse{name}")(*arguments):
        raise RuntimeError(f"cusparse{name} returned status {status}")


def _create(kind: str, *arguments: Any) -> ctypes.c_void_p:
    created = ctypes.c_void_p()
    _call(f"Create{kind}", ctypes.byref(created), *arguments)
    return created


def _address(array: Any) -> ctypes.c_void_p:
    return ctypes.c_void_p(array.data_ptr())


def _product(algorithm: int, matrix: Any, like: Any) -> Callable[[Any], Any]:
    """Preprocesses a square CSR tensor, and returns its product with any tensor shaped `like` this one."""
    import torch

    out, (nodes, width) = torch.empty_like(like), map(ctypes.c_int64, like.shape)
    arrays = matrix.crow_indices().int(), matrix.col_indices().int(), matrix.values()
    sizes, types = (nodes, nodes, ctypes.c_int64(len(arrays[2]))), (_INT32, _INT32, _ZERO_BASED, _FLOAT32)
    sparse = _create("Csr", *sizes, *map(_address, arrays), *types)
    dense, result = (
        _create("DnMat", nodes, width, width, _address(each), _FLOAT32, _ROW_MAJOR) for each in (like, out)
    )
    one, zero = (ctypes.pointer(ctypes.c_float(value)) for value in (1, 0))
    problem = (_create(""), *[_NOT_TRANSPOSED] * 2, one, sparse, dense, zero, result, _FLOAT32, algorithm)
    _call("SpMM_bufferSize", *problem, ctypes.byref(size := ctypes.c_size_t()))
    scratch = torch.empty(size.value + 1, dtype=torch.uint8, device=like.device)
    _call("SpMM_preprocess", *problem, _address(scratch))

    def multiply(operand: Any, kept_alive: Any = arrays) -> Any:
        _call("DnMatSetValues", dense, _address(operand))
        _call("SpMM", *problem, _address(scratch))
        return out

    return multiply


def _sum(algorithm: int, case: Case, edges: Matrix, x: Array) -> Call:
    matrix, dense = csr_tensor(*map(tensor, edges)), tensor(x)
    forward = _product(algorithm, matrix, dense)
    if not case.backward:
        return lambda _: (forward(dense),)
    backward = _product(algorithm, matrix.t().to_sparse_csr(), dense)
    return lambda cotangent: (forward(dense), backward(cotangent))


CONTENDERS = tuple(
    eager(
        f"cusparse-{name}",
        "cusparse",
        ("reduce",),
        functools.partial(_sum, algorithm),
        "matrix",
        applies=lambda case, platform: (platform, case.reduce, case.dtype) == ("gpu", "sum", "float32"),
        needs=("torch",),
    )
    for name, algorithm in _ALGORITHMS.items()
)
