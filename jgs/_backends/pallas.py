"""The Pallas kernels, compiled for NVIDIA GPUs or interpreted on any platform."""

import contextlib
import dataclasses
import importlib
import threading
import warnings
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jgs import _schedule
from jgs._backends import xla
from jgs._dtypes import accumulator
from jgs._structure import AttentionInputs, Edges, Reduce, Score, Winners
from pallas_kernels import plan
from pallas_kernels.runs import Runs

_OLDEST_COMPUTE_CAPABILITY = 8.0
_OLDEST_GPU = "NVIDIA A100"
# A fused tile holds whole rows. Wider ones spill registers.
_WIDEST_FUSED = 256

# `warnings.catch_warnings` changes global state.
_warnings_lock = threading.RLock()


def _kernels(module: str) -> Any:
    """Imported late, so that a JAX without Pallas' Triton lowering gets a reason and a fallback."""
    return importlib.import_module(f"pallas_kernels.{module}")


def _gpus() -> list[Any]:
    return [device for device in jax.local_devices() if device.platform == "gpu"]


@dataclasses.dataclass(frozen=True)
class Pallas:
    interpret: bool

    def unavailable(self, platform: str) -> str | None:
        if not self.interpret and platform != "cuda":
            return "it needs an NVIDIA GPU. Use backend='auto', or 'pallas_interpret' to test the kernels."
        try:
            importlib.import_module("jax.experimental.pallas.triton")
        except ImportError as error:
            return f"JAX {jax.__version__} has no Pallas Triton lowering ({error}). Use backend='triton'."
        for gpu in [] if self.interpret else _gpus():
            if float(gpu.compute_capability) < _OLDEST_COMPUTE_CAPABILITY:
                return f"it needs an Ampere GPU or a newer one, not a {gpu.device_kind}. Use backend='xla'."
        return None

    @contextlib.contextmanager
    def while_lowering(self) -> Iterator[None]:
        """Hides JAX's deprecation warning, and names a GPU to lower for on a machine that has none."""
        mesh = jax.sharding.get_abstract_mesh()
        with _warnings_lock, warnings.catch_warnings(), contextlib.ExitStack() as stack:
            warnings.filterwarnings("ignore", "The Pallas Triton backend is deprecated")
            if (
                not self.interpret
                and not _gpus()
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
        spmm = _kernels("spmm")
        view = _View(x, weight, winners)
        operands = spmm.Operands(view.nodes(x), view.edges(weight), edges.in_degree, view.winners(winners))
        spec = spmm.Spec(
            reduce, accumulator(dtype), empty_value, count_ties, bool(winners and winners.flipped)
        )
        split = plan.for_rows(edges.num_sources, edges.num_edges, *view.shape, view.itemsize)
        results = spmm.spmm(
            runs_of(edges),
            operands,
            spec,
            dtype,
            plan=self._fit(split),
            interpret=self.interpret,
        )
        out, *ties = (result.reshape(len(result), *view.given_shape) for result in results)
        return out, ties[0] if ties else None

    def edge_dot(
        self, edges: Edges, a: Array | None, b: Array, winners: Winners | None, *, dtype: np.dtype
    ) -> Array:
        if a is None:  # XLA fuses a plain gather into its consumer, which no kernel can beat
            return xla.edge_dot(edges, a, b, winners, dtype=dtype)
        mask = _kernels("messages").Winners()
        if winners is not None:
            mask = mask._make(
                (winners.x, None if winners.weight is None else winners.weight[..., None], winners.best)
            )
        return _kernels("sddmm").sddmm(
            *edges.walk(),
            a,
            b,
            mask,
            flipped=bool(winners and winners.flipped),
            accumulator=accumulator(dtype),
            dtype=dtype,
            tiling=plan.for_edges(*a.shape[1:], a.dtype.itemsize),
            interpret=self.interpret,
        )

    def attend(self, edges: Edges, inputs: AttentionInputs, *, score: Score) -> tuple[Array, Array]:
        return _kernels("attention").forward(
            runs_of(edges),
            inputs,
            score,
            dtype=accumulator(inputs.key.dtype),
            plan=self._fit(_attention_plan(edges, inputs)),
            interpret=self.interpret,
        )

    def attend_backward(
        self, edges: Edges, inputs: AttentionInputs, out: Array, lse: Array, cotangent: Array, *, score: Score
    ) -> AttentionInputs:
        gradients = _kernels("attention").backward(
            runs_of(edges),
            runs_of(edges.T),
            inputs,
            out,
            lse,
            cotangent,
            score,
            plans=[self._fit(_attention_plan(side, inputs)) for side in (edges, edges.T)],
            interpret=self.interpret,
        )
        for name in gradients.keys() & {"features", "bias", "scale"}:
            gradients[name] = jnp.where(edges.exists[:, None, None], gradients[name], 0)
        return inputs._replace(**gradients)

    def row_bounds(self, sorted_rows: Array, num_rows: int) -> list[Array]:
        return _kernels("bounds").row_bounds(sorted_rows, num_rows, interpret=self.interpret)

    def fusion_pays(self, edges: Edges, x: Array, kernel: Array) -> bool:
        return False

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
            plan=self._fit(
                plan.for_matmul(edges.num_destinations, edges.num_edges, len(kernel), x.dtype.itemsize)
            ),
            interpret=self.interpret,
        )


class _View:
    """Regroups SpMM's operands so that the last axis is as long as the weights allow, for wide loads."""

    def __init__(self, x: Array | None, weight: Array | None, winners: Winners | None) -> None:
        main = x if x is not None else weight[..., None]  # type: ignore[index]
        heads, width = self.given_shape = main.shape[1:]
        self.itemsize = main.dtype.itemsize
        weighted = weight is not None or (winners is not None and winners.weight is not None)
        self._per_head = weighted and width > 1
        self.shape = (heads, width) if self._per_head else (1, heads * width)

    def nodes(self, array: Array | None) -> Array | None:
        return None if array is None else array.reshape(len(array), *self.shape)

    def edges(self, array: Array | None) -> Array | None:
        return array[..., None] if array is not None and self._per_head else self.nodes(array)

    def winners(self, winners: Winners | None) -> Any:
        mask = _kernels("messages").Winners
        return (
            mask()
            if winners is None
            else mask(self.nodes(winners.x), self.edges(winners.weight), self.nodes(winners.best))
        )


def runs_of(edges: Edges) -> Runs:
    ordering = edges.by_destination
    assert ordering is not None
    return Runs(
        *(ordering.schedule or _schedule.make(ordering, by_length=False)),
        column=ordering.column,
        edge=ordering.edge,
        num_rows=edges.num_destinations,
        num_columns=edges.num_sources,
        num_edges=edges.num_edges,
        may_be_void=edges.promised,
    )


def _attention_plan(edges: Edges, inputs: AttentionInputs) -> plan.RowPlan:
    messages = inputs.key if inputs.value is None else inputs.value
    shape = messages.shape[1:]
    return plan.for_rows(
        edges.num_sources, edges.num_edges, *shape, messages.dtype.itemsize, whole_heads=True
    )


COMPILED = Pallas(interpret=False)
INTERPRETED = Pallas(interpret=True)
