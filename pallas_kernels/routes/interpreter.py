"""Runs a kernel as ordinary XLA operations, one program after another. It needs only core Pallas."""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl

from pallas_kernels.routes.base import Combine, Indices, Kernel, Launch, Ref, Route


def pallas_call(kernel: Kernel, launch: Launch, ref_type: type[Ref], **options: Any) -> Sequence[Array]:
    """Runs `kernel` through Pallas, with each of Pallas' refs wrapped in a `ref_type`."""
    inputs, updated = len(launch.inputs), len(launch.updated)

    def body(*refs: Any) -> None:
        # Pallas passes an updated array twice, as an input and as an output.
        distinct = refs[:inputs] + refs[inputs + updated :]
        kernel(pl.program_id, [ref_type(ref, ref.shape, ref.dtype) for ref in distinct])

    return pl.pallas_call(
        body,
        launch.arrays[inputs:],
        grid=launch.grid,
        input_output_aliases={inputs + index: index for index in range(updated)},
        name=launch.name,
        **options,
    )(*launch.inputs, *launch.updated)


class _InterpretedRef(Ref):
    def load(self, indices: Indices, mask: Array, other: Array) -> Array:
        return jnp.where(mask, self.memory[indices], other)

    def store(self, indices: Indices, value: Array, mask: Array, *, reread: bool) -> None:
        self.memory[...] = self._masked(indices, mask).set(value, mode="drop", wrap_negative_indices=False)

    def update(self, indices: Indices, value: Array, mask: Array, combine: Combine) -> None:
        # This is JAX's scatter, because the interpreter's atomics lose updates to a repeated row.
        scatter = getattr(self._masked(indices, mask), combine)
        self.memory[...] = scatter(value, mode="drop", wrap_negative_indices=False)

    def _masked(self, indices: Indices, mask: Array) -> Any:
        """Sends the masked elements out of range."""
        return self.memory[...].at[jnp.where(mask, indices[0], -1), *indices[1:]]


class Interpreter(Route):
    unrolls = False  # Compiling is most of the cost here.

    def run(self, kernel: Kernel, launch: Launch) -> Sequence[Array]:
        return pallas_call(kernel, launch, _InterpretedRef, interpret=True)
