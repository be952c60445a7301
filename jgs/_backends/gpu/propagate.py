"""`Backend.propagate` on a GPU: XLA's steps and the row kernels, as `jgs._message.stages` divides them."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jgs._message.batch import Batch
from jgs._message.message import Message, Place, places_of, varies
from jgs._message.stages import Pass, divide
from jgs._message.vectors import Operations
from jgs._program import Value
from jgs._structure import Edges
from pallas_kernels import propagate, tiling
from pallas_kernels.csr import Csr
from pallas_kernels.routes.base import Route


def run_kernels(
    route: Route,
    csr_of: Callable[[Edges], Csr],
    edges: Edges,
    message: Message,
    arrays: Sequence[Array],
    batch: Batch,
) -> dict[tuple[Value, Place], Array]:
    """Returns the sums that the kernels have made. What they store for each edge is handed to `batch`."""
    stages, program = divide(message), message.opened
    depends = places_of(program, message.inputs.values())
    given = dict(zip(program.inputs, zip(message.inputs.values(), arrays, strict=True), strict=True))

    def in_memory(value: Value) -> tuple[Place, Array]:
        place, array = given.get(value) or ("edge" if varies(depends[value]) else "shared", batch[value])
        # Triton loads no booleans.
        array = jnp.asarray(array, np.int32) if value.aval.dtype == bool else jnp.asarray(array)
        return place, array.reshape(-1, 1, value.aval.size)

    # XLA computes all that the passes load first, since it must not read what one of them stores.
    loads = [_loads(stages.operations, own) for own in stages.passes]
    memory = {value: in_memory(value) for own in loads for value, _ in own.values()}
    is_void = jnp.any(edges.in_degree < 0) if edges.promised else jnp.bool_(False)
    sums = {}
    for own in stages.passes:
        csr = csr_of(edges.T if own.end == "source" else edges)
        totals, stored = _run_pass(route, csr, stages.operations, own, memory)
        sums |= {
            (value, own.end): total.reshape(-1, *value.shape)
            for value, total in zip(own.sums, totals, strict=True)
        }
        for value, array in zip(own.stores, stored, strict=True):
            array = propagate.fill_unvisited(
                array, edges.destinations, is_void.astype(np.int32)[None], route=route
            )
            batch.provide(value, array.reshape(-1, *value.shape))
    return sums


def _loads(operations: Operations, own: Pass) -> dict[int, Any]:
    """The value and the slice that each load of the pass reads, by the number of the operation."""
    return {
        number: operations[number].detail
        for number in operations.needed_by(own.results)
        if operations[number].name == "load"
    }


def _run_pass(
    route: Route, csr: Csr, operations: Operations, own: Pass, memory: dict[Value, tuple[Place, Array]]
) -> tuple[list[Array], list[Array]]:
    needed, loads = operations.needed_by(own.results), _loads(operations, own)
    inputs = list(dict.fromkeys(value for value, _ in loads.values()))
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

    kernel = propagate.Message(
        operations.width,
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
        operations.width,
        max(operations[number].dtype.itemsize for number in needed),
        sums=len(kernel.sums),
        loads={
            name: sum(where == name and part.stride != 0 for where, part in kernel.loads)
            for name in at.values()
        },
        operations=len(needed),
        whole_width=any(operations[number].name == "sum" for number in needed),
    )
    sums, stores = (
        [jax.ShapeDtypeStruct((rows, 1, value.aval.size), value.aval.dtype) for value in values]
        for rows, values in ((csr.num_rows, own.sums), (csr.num_edges, own.stores))
    )
    arrays = [memory[value][1] for value in inputs]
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
    if name == "round":
        return operands[0].astype(operation.detail).astype(dtype)
    if name == "convert_element_type":
        return operands[0].astype(dtype)
    if name in _COMPOSED:
        return _COMPOSED[name](*operands, **dict(operation.detail))
    operands = jnp.broadcast_arrays(*operands)
    if name in ("max", "min"):
        return route.extreme(*operands, name)  # type: ignore[call-arg, arg-type]
    return getattr(lax, f"bitwise_{name}" if name in ("and", "or", "not") else name)(*operands)


def _integer_pow(x: Array, y: int) -> Array:
    if y < 0:
        return 1 / _integer_pow(x, -y)
    if y < 2:
        return x if y else jnp.ones_like(x)
    half = _integer_pow(x, y // 2)
    return half * half * x if y % 2 else half * half


# These are written with other primitives, so that no route needs them.
_COMPOSED: dict[str, Callable[..., Array]] = {
    "square": functools.partial(_integer_pow, y=2),
    "integer_pow": _integer_pow,
    "logistic": lambda x: 1 / (1 + lax.exp(-x)),
    "sign": lambda x: jnp.where(x > 0, 1, jnp.where(x < 0, -1, x)),
}
