"""The Pallas kernels, compiled for NVIDIA GPUs or interpreted on any platform."""

import contextlib
import dataclasses
import functools
import importlib
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jgs._backends import atomic, xla
from jgs._backends.gpu import runs_of, set_up_spmm
from jgs._backends.requirements import gpus, outdated_gpu
from jgs._dtypes import accumulator
from jgs._structure import AttentionInputs, Edges, LogSumExp, Reduce, Score, Winners
from pallas_kernels import messages, plan
from pallas_kernels.quiet import ignoring

_OLDEST_GPU = "NVIDIA A100"
# A fused tile holds whole rows. Wider ones spill registers.
_WIDEST_FUSED = 256
# With fewer nodes, slabs of x stay in the L2 cache of an H100, which is worth more than fusing.
_FUSED_NODES = 1 << 19


def _kernels(module: str) -> Any:
    """Imported late, so that a JAX without Pallas' Triton lowering gets a reason and a fallback."""
    return importlib.import_module(f"pallas_kernels.{module}")


@dataclasses.dataclass(frozen=True)
class Pallas:
    interpret: bool

    def unavailable(self, platform: str) -> str | None:
        if not self.interpret and platform != "cuda":
            return "it needs an NVIDIA GPU. Use backend='auto', or 'pallas_interpret' to test the kernels."
        try:
            importlib.import_module("jax.experimental.pallas.triton")
        except ImportError as error:
            return (
                f"JAX {jax.__version__} has no Pallas Triton lowering ({error}). "
                "Use backend='triton', or install 'jax<0.12.2'."
            )
        return None if self.interpret else outdated_gpu()

    @contextlib.contextmanager
    def while_lowering(self) -> Iterator[None]:
        """Hides JAX's deprecation warning, and names a GPU to lower for on a machine that has none."""
        mesh = jax.sharding.get_abstract_mesh()
        with ignoring("The Pallas Triton backend is deprecated"), contextlib.ExitStack() as stack:
            if (
                not self.interpret
                and not gpus()
                and getattr(mesh.abstract_device, "platform", "cpu") == "cpu"
            ):
                gpu = jax.sharding.AbstractDevice(device_kind=_OLDEST_GPU, num_cores=None, platform="gpu")
                stack.enter_context(jax.sharding.use_abstract_mesh(mesh.update(abstract_device=gpu)))
            yield

    def _fit(self, split: plan.RowPlan) -> plan.RowPlan:
        """Unrolling gains nothing in the interpreter, and compiling it is most of the cost there."""
        if not self.interpret:
            return split
        walk, merge = dataclasses.replace(split.walk, unroll=1), dataclasses.replace(split.merge, unroll=1)
        return dataclasses.replace(split, walk=walk, merge=merge)

    def aggregate(
        self,
        edges: Edges,
        x: Array | None,
        weight: Array | None,
        winners: Winners | None,
        *,
        reduce: Reduce,
        empty_value: float,
        count_ties: bool,
        dtype: np.dtype,
    ) -> tuple[Array, Array | None]:
        if edges.by_destination is None:
            return atomic.aggregate(
                self._scatter,
                edges,
                x,
                weight,
                winners,
                reduce=reduce,
                empty_value=empty_value,
                count_ties=count_ties,
                dtype=dtype,
            )
        spmm = _kernels("spmm")
        call = set_up_spmm(edges, x, weight, winners, count_ties=count_ties)
        operands = spmm.Operands(call.x, call.weight, edges.in_degree, call.winners)
        spec = spmm.Spec(
            reduce, accumulator(dtype), empty_value, count_ties, bool(winners and winners.flipped)
        )
        results = spmm.spmm(
            call.runs, operands, spec, dtype, plan=self._fit(call.plan), interpret=self.interpret
        )
        out, *ties = (result.reshape(len(result), *call.row_shape) for result in results)
        return out, ties[0] if ties else None

    @property
    def _scatter(self) -> atomic.Kernel:
        return functools.partial(_kernels("atomic").scatter, interpret=self.interpret)

    def add_rows(self, operand: Array, rows: Array, updates: Array) -> Array:
        return atomic.add_rows(self._scatter, operand, rows, updates)

    def take(self, x: Array, indices: Array) -> Array:
        return _kernels("arrays").take(x, indices, interpret=self.interpret)

    def edge_dot(
        self, edges: Edges, a: Array | None, b: Array, winners: Winners | None, *, dtype: np.dtype
    ) -> Array:
        if a is None:  # XLA fuses a plain gather into its consumer, which no kernel can beat
            return xla.edge_dot(edges, a, b, winners, dtype=dtype)
        mask = messages.Winners()
        if winners is not None:
            weight = None if winners.weight is None else winners.weight[..., None]
            mask = messages.Winners(winners.x, weight, winners.best)
        return _kernels("sddmm").sddmm(
            *edges.walk(),
            a,
            b,
            mask,
            flipped=bool(winners and winners.flipped),
            accumulator=accumulator(dtype),
            dtype=dtype,
            tiling=plan.for_edges(a.shape[1], a.shape[2], a.dtype.itemsize),
            interpret=self.interpret,
        )

    def attend(self, edges: Edges, inputs: AttentionInputs, *, score: Score) -> tuple[Array, LogSumExp]:
        runs = runs_of(edges)
        out, *lse = _kernels("attention").forward(
            runs,
            inputs,
            score,
            dtype=accumulator(inputs.key.dtype),
            plan=self._whole_heads(inputs.messages),
            interpret=self.interpret,
        )
        return out, LogSumExp(*lse)

    def _whole_heads(self, rows: Array) -> plan.RowPlan:
        return self._fit(plan.for_whole_heads(rows.shape[1], rows.shape[2], rows.dtype.itemsize))

    def attend_backward(
        self,
        edges: Edges,
        inputs: AttentionInputs,
        out: Array,
        lse: LogSumExp,
        cotangent: Array,
        *,
        score: Score,
    ) -> AttentionInputs:
        sides = runs_of(edges), runs_of(edges.T)
        tiles = self._whole_heads(inputs.messages)
        gradients = _kernels("attention").backward(
            *sides, inputs, out, lse, cotangent, score, plan=tiles, interpret=self.interpret
        )
        for name in gradients.keys() & {"features", "bias", "scale"}:
            gradients[name] = _fill_unvisited(edges, gradients[name])
        return inputs._replace(**gradients)

    def weighted_gradients(
        self, edges: Edges, x: Array, weight: Array, cotangent: Array
    ) -> tuple[Array, Array]:
        of_x, of_weight = _kernels("weighted").gradients(
            runs_of(edges.T),
            x,
            weight[..., None],
            cotangent,
            accumulator=accumulator(x.dtype),
            plan=self._whole_heads(cotangent),
            interpret=self.interpret,
        )
        return of_x, _fill_unvisited(edges, of_weight)[..., 0]

    def softmax_totals(self, edges: Edges, scores: Array) -> list[Array]:
        call = set_up_spmm(edges, None, scores, None, count_ties=False)
        totals = _kernels("softmax").totals(
            call.runs, call.weight, plan=self._fit(call.plan), interpret=self.interpret
        )
        return [total[:, 0] for total in totals]

    def row_bounds(self, sorted_rows: Array, num_rows: int) -> list[Array]:
        return _kernels("bounds").row_bounds(sorted_rows, num_rows, interpret=self.interpret)

    def fusion_pays(self, edges: Edges, x: Array, kernel: Array, precision: lax.Precision) -> bool:
        on_tensor_cores = x.dtype.itemsize == 2 or precision == lax.Precision.DEFAULT
        in_range = all(32 <= size <= 128 for size in kernel.shape)
        return on_tensor_cores and in_range and min(edges.num_sources, edges.num_destinations) >= _FUSED_NODES

    def aggregate_matmul(
        self,
        edges: Edges,
        x: Array,
        weight: Array | None,
        kernel: Array,
        *,
        reduce: Reduce,
        precision: lax.Precision,
    ) -> Array:
        if not 1 < len(kernel) <= _WIDEST_FUSED or x.dtype.itemsize > 4:
            rows, _ = self.aggregate(
                edges, x, weight, None, reduce=reduce, empty_value=0, count_ties=False, dtype=x.dtype
            )
            return jnp.matmul(rows[:, 0], kernel, precision=precision)
        spmm = _kernels("spmm")
        return spmm.spmm_matmul(
            runs_of(edges),
            spmm.Operands(x, None if weight is None else weight[..., None], edges.in_degree, matrix=kernel),
            spmm.Spec(reduce, accumulator(x.dtype)),
            precision,
            plan=self._fit(plan.for_matmul(len(kernel))),
            interpret=self.interpret,
        )


def _fill_unvisited(edges: Edges, per_edge: Array) -> Array:
    """A walk skips padding, and after a false `sorted=True` it skips every edge."""
    if edges.promised:
        per_edge = jnp.where(jnp.any(edges.in_degree < 0), jnp.nan, per_edge)
    return jnp.where(edges.exists[:, None, None], per_edge, 0)


COMPILED = Pallas(interpret=False)
INTERPRETED = Pallas(interpret=True)
