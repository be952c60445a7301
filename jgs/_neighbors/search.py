"""The primitive that runs a search for neighbours, as kernels where a back end has them and else in JAX."""

import dataclasses
import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, ShapeDtypeStruct

from jgs import _backends
from jgs._backends.base import Backend
from jgs._backends.launch import Target, launch
from jgs._compiler.printing import stored_type
from jgs._primitives.base import Shapes, TreePrimitive, broadcast

Run = Callable[..., Sequence[Array]]  # `_run_items`, from its argument `name` on

# An item's function reads up to this many entries past its candidates.
OVERREAD = 128
# With registers for only this many blocks, NVRTC issues all loads of a step before it uses the first.
_BLOCK_THREADS, _FEWEST_BLOCKS = 128, 4
_ITEMS_PER_TASK, _BYTES_PER_ITEM = 64, 1 << 13

_CPU = """extern "C" void jgs_entry(const Arguments& a, int64 task) {{
  for (int i = 0; i < {share}; ++i) a.{run}(task * {share} + i);
}}"""
_CUDA = """JGS_KERNEL({name}, {share}, {blocks}) {{
  a.{run}((blockIdx.x * {share}ll + threadIdx.x) / {threads});
}}
JGS_EXPORT({name})"""


@dataclasses.dataclass(frozen=True)
class Search:
    """A subclass's fields are static arguments. Its first operand holds coordinates. Results are int32."""

    def shapes(self, operands: Any) -> list[tuple[int, ...]]:
        raise NotImplementedError

    def in_jax(self, operands: Any) -> Sequence[Array]:
        raise NotImplementedError

    def in_kernels(self, operands: Any, run: Run, is_gpu: bool) -> Sequence[Array]:
        """The operands and results have a leading axis for `vmap`."""
        raise NotImplementedError

    def __call__(self, operands: Any, backend: str) -> list[Array]:
        stacked = jax.tree.map(lambda leaf: leaf[None], operands)
        return [each[0] for each in _primitive.bind(stacked, search=self, backend=backend)]


class _Primitive(TreePrimitive[Any]):
    def shapes(self, operands: Any, **params: Any) -> Shapes:
        size = jax.tree.leaves(operands)[0].shape[0]
        return [((size, *shape), np.dtype(np.int32)) for shape in params["search"].shapes(operands)]

    def choose(self, platform: str, operands: Any, **params: Any) -> Backend:
        return _backends.select_for_messages(params["backend"], platform, "jgs's neighbour search")

    def run(self, backend: Backend, operands: Any, /, **params: Any) -> Sequence[Array]:
        if backend.target is None:
            return jax.vmap(params["search"].in_jax)(operands)
        real = stored_type(jax.tree.leaves(operands)[0].dtype)
        run = functools.partial(_run_items, backend.target, real)
        return params["search"].in_kernels(operands, run, backend.target != "cpu")

    def batch(self, operands: Any, size: int, batched: Any, **params: Any) -> Sequence[Array]:
        stacked = broadcast(operands, batched, size)
        members = jax.tree.leaves(stacked)[0].shape[:2]
        found = self.bind(jax.tree.map(lambda leaf: jax.lax.collapse(leaf, 0, 2), stacked), **params)
        return [each.reshape(members + each.shape[1:]) for each in found]


_primitive = _Primitive("jgs_search")


def _run_items(
    target: Target,
    real: str,
    name: str,
    code: tuple[str, str, str],
    num_items: int,
    operands: Sequence[Array | None],
    shapes: Sequence[tuple[int, ...]],
    sizes: Sequence[int],
    aliases: Mapping[int, int] | None = None,
    threads: int = 32,
) -> Sequence[Array]:
    """Calls a function on each item, as `include/lanes.h` explains.

    `code` names the header, the C++ struct that holds the operands, results and `sizes`, and the function.
    A GPU gives each item `threads` threads.
    """
    header, struct, function = code
    members = next(len(each) for each in operands if each is not None)
    results = [ShapeDtypeStruct((members, *shape), jnp.int32) for shape in shapes]
    strides = [0 if each is None else each[0].nbytes for each in operands]
    strides += [4 * math.prod(shape) for shape in shapes]
    total, run = members * num_items, f"Run<{int(members > 1)}, {function}>"
    if target == "cpu":
        include, grid = "cpu.h", (-(-total // _ITEMS_PER_TASK), _ITEMS_PER_TASK * _BYTES_PER_ITEM)
        entry = _CPU.format(run=run, share=_ITEMS_PER_TASK)
    else:
        include, grid = "cuda.h", (-(-total * threads // _BLOCK_THREADS), _BLOCK_THREADS)
        entry = _CUDA.format(run=run, share=_BLOCK_THREADS, name=name, blocks=_FEWEST_BLOCKS, threads=threads)
    source = f'#include "{include}"\nusing Real = {real};\n#include "{header}"\n'
    source += f"using Arguments = Items<{struct}>;\n{entry}\n"
    words = [*sizes, *strides, *[0] * len(sizes), num_items, total]
    return launch(target, source, {name: grid}, operands, results, words, aliases)
