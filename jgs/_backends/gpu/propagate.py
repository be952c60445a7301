"""`Backend.propagate` on a GPU: XLA's steps and the row kernels, as `jgs._compiler.stages` divides them."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jgs._compiler.batch import Batch, summed_from
from jgs._compiler.message import Message, Place
from jgs._compiler.program import Value
from jgs._compiler.stages import Pass, divide
from jgs._compiler.vectors import Abilities, Operations
from jgs._structure import Edges
from pallas_kernels import propagate, tiling
from pallas_kernels.csr import Csr
from pallas_kernels.routes.base import Route

_OPERATIONS = """add sub mul div neg max min abs floor ceil exp exp2 expm1 log log1p tanh erf sqrt sin cos
    eq ne lt le and or select_n convert_element_type round_to"""
ABILITIES = Abilities(
    operations=frozenset(_OPERATIONS.split()),
    types=frozenset(["float16", "bfloat16", "float32", "float64", "int32", "bool"]),
    most_sums=96,  # Each stays in registers, of which a thread has 255.
    most_operations=4000,  # A longer kernel takes more than about ten seconds to compile.
    narrowest=8,
)
# XLA splits a product's sum over the edges into equal parts. It first copies an operand whose rows do not
# divide evenly, so a stored value that goes into such a product gets rows of zeros up to a multiple of this.
_ROW_MULTIPLE = 4096


def run_kernels(
    route: Route, csr_of: Callable[[Edges], Csr], edges: Edges, message: Message, batch: Batch
) -> dict[tuple[Value, Place], Array]:
    """Returns the sums that the kernels have made. What they store for each edge is handed to `batch`."""
    stages, sums = divide(message, ABILITIES), {}
    outputs = list(zip(message.opened.outputs, message.outputs.values(), strict=True))
    padded = {
        each
        for value, place in outputs
        if place == "shared"
        for each in summed_from(value)
        if each is not value
    }
    padded -= {value for value, place in outputs if place == "edge"}
    padded_rows = edges.num_edges + (
        -edges.num_edges % _ROW_MULTIPLE if edges.num_edges > _ROW_MULTIPLE else 0
    )
    is_void = (jnp.any(edges.in_degree < 0) if edges.promised else jnp.bool_(False)).astype(np.int32)[None]
    for own in stages.passes:
        csr = csr_of(edges.T if own.end == "source" else edges)
        rows = [padded_rows if value in padded else edges.num_edges for value in own.stores]
        totals, stored = _run_pass(route, csr, stages.operations, own, batch, rows)
        for value, total in zip(own.sums, totals, strict=True):
            sums[value, own.end] = total.reshape(-1, *value.shape)
        for value, array in zip(own.stores, stored, strict=True):
            array = propagate.fill_unvisited(array, edges.destinations, is_void, route=route)
            batch.provide(value, array.reshape(-1, *value.shape))
    return sums


def _run_pass(
    route: Route, csr: Csr, operations: Operations, own: Pass, batch: Batch, stored_rows: list[int]
) -> tuple[list[Array], list[Array]]:
    needed, inputs = operations.needed_by(own.results), own.inputs(operations)
    loads = {number: operations[number].detail for number in needed if operations[number].name == "load"}
    memory = {value: batch.in_memory(value) for value in inputs}
    # The kernel calls the end that its rows are at the row, and the other end the source.
    at: dict[str, Any] = {
        "source": "source",
        "destination": "source",
        "edge": "edge",
        "shared": "shared",
        own.end: "row",
    }

    def parts(outputs: dict[Value, Any]) -> list[propagate.Part]:
        return [
            propagate.Part(index, *part) for index, each in enumerate(outputs.values()) for part, _ in each
        ]

    def compute(loaded: Sequence[Array], sum_features: Callable[[Array], Array], route: Route) -> list[Array]:
        tiles = {
            number: tile.astype(operations[number].dtype) for number, tile in zip(loads, loaded, strict=True)
        }
        for number in needed:
            if number not in tiles:
                operands = [tiles[each] for each in operations[number].operands]
                tiles[number] = _apply(operations, number, operands, sum_features, route)
        return [tiles[number] for number in own.results]

    slices = [part for _, part in loads.values()] + parts(own.sums) + parts(own.stores)
    kernel = propagate.Message(
        operations.width if any(part.stride for part in slices) else 1,
        [
            (at[memory[value][0]], propagate.Part(inputs.index(value), *part))
            for value, part in loads.values()
        ],
        parts(own.sums),
        parts(own.stores),
        compute,
    )
    tiles, holds_rows = tiling.for_message(
        csr,
        kernel.width,
        max(operations[number].dtype.itemsize for number in needed),
        sums=len(kernel.sums),
        loads={
            name: sum(where == name and part.stride != 0 for where, part in kernel.loads)
            for name in at.values()
        },
        operations=len(needed),
        whole_width=any(operations[number].name == "sum" for number in needed),
    )
    sums = [jax.ShapeDtypeStruct((csr.num_rows, 1, value.aval.size), value.aval.dtype) for value in own.sums]
    pairs = zip(stored_rows, own.stores, strict=True)
    stores = [jax.ShapeDtypeStruct((rows, 1, value.aval.size), value.aval.dtype) for rows, value in pairs]
    # Triton loads no booleans.
    arrays = [
        array[:, None].astype(np.int32 if array.dtype == bool else array.dtype)
        for _, array in memory.values()
    ]
    return propagate.propagate(
        csr, kernel, arrays, sums, stores, tiling=tiles, holds_rows=holds_rows, route=route
    )


def _apply(
    operations: Operations,
    number: int,
    operands: list[Array],
    sum_features: Callable[[Array], Array],
    route: Route,
) -> Array:
    operation = operations[number]
    name, dtype = operation.name, operation.dtype
    if name == "constant":
        return lax.full((1, 1, 1), operations.value_of(number), dtype)
    if name == "sum":
        return sum_features(*operands)
    if name == "round_to":
        return operands[0].astype(operation.detail).astype(dtype)
    if name == "convert_element_type":
        return operands[0].astype(dtype)
    operands = list(jnp.broadcast_arrays(*operands))
    if name in ("max", "min"):
        return route.extreme(*operands, name)  # type: ignore[call-arg, arg-type]
    return getattr(lax, f"bitwise_{name}" if name in ("and", "or") else name)(*operands)
