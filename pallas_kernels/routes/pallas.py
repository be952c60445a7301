"""Runs a kernel through Pallas' Triton lowering. This is the only module that imports it."""

from collections.abc import Sequence

import jax
import jax.experimental.pallas.triton as plt
import jax.numpy as jnp
from jax import Array, lax

from pallas_kernels.routes.base import Combine, Extreme, Indices, Kernel, Launch, Ref, Route, select_extreme
from pallas_kernels.routes.interpreter import pallas_call


class _PallasRef(Ref):
    def load(self, indices: Indices, mask: Array, other: Array) -> Array:
        return plt.load(self.memory.at[indices], mask=mask, other=other)

    def store(self, indices: Indices, value: Array, mask: Array, *, reread: bool) -> None:
        policy = None if reread else "evict_first"
        plt.store(self.memory.at[indices], value, mask=mask, eviction_policy=policy)

    def update(self, indices: Indices, value: Array, mask: Array, combine: Combine) -> None:
        """Pallas has only acquire-release atomics, each of which is also a memory fence."""
        if self.dtype.kind == "f":
            getattr(plt, f"atomic_{combine}")(self.memory, indices, value, mask=mask)
            return
        # Before JAX 0.12, `atomic_add` adds tiles of integers as floats. `addupdate` is atomic too, but has
        # no mask, so the masked elements add 0. They do that to various rows, to avoid contention.
        assert combine == "add"
        (rows, *others), (num_rows, *sizes) = indices, self.shape
        spare_rows = lax.rem(lax.broadcasted_iota(jnp.int32, rows.shape, 0), jnp.int32(num_rows))
        rows = jnp.where((rows >= 0) & (rows < num_rows), rows, spare_rows)
        others = [jnp.minimum(at, size - 1) for at, size in zip(others, sizes, strict=True)]
        jax.ref.addupdate(self.memory, (rows, *others), jnp.where(mask, value, 0))


class Pallas(Route):
    orders_integers = False  # Before JAX 0.12, a tile's atomic max and min treat integers as floats.

    def run(self, kernel: Kernel, launch: Launch) -> Sequence[Array]:
        options = plt.CompilerParams(num_warps=launch.warps, num_stages=1)
        return pallas_call(kernel, launch, _PallasRef, compiler_params=options)

    def extreme(self, held: Array, new: Array, which: Extreme) -> Array:
        """Pallas lowers `lax.max` and `lax.min` to instructions that drop NaN."""
        if new.dtype.kind != "f":
            return super().extreme(held, new, which)
        if new.dtype != jnp.float32:
            return select_extreme(held, new, which)
        [best] = plt.elementwise_inline_asm(
            f"{which}.NaN.f32 $0, $1, $2;",
            args=[held, new],
            constraints="=f,f,f",
            pack=1,
            result_shape_dtypes=[jax.ShapeDtypeStruct(new.shape, new.dtype)],
        )
        return best
