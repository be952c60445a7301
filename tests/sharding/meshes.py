"""Meshes of virtual CPU devices, and the collectives of a compiled program."""

import math
import re
from typing import NamedTuple

import jax
from jax.sharding import AxisType

_KINDS = "all-reduce|all-gather|all-to-all|collective-permute|reduce-scatter|collective-broadcast"


class Collective(NamedTuple):
    kind: str
    size: int  # of one result, in elements


def cpu_mesh(axis_type=AxisType.Explicit, **sizes):
    devices = jax.devices("cpu")[: math.prod(sizes.values())]
    return jax.make_mesh(tuple(sizes.values()), tuple(sizes), (axis_type,) * len(sizes), devices=devices)


def put(array, mesh, *spec):
    return jax.device_put(array, jax.NamedSharding(mesh, jax.P(*spec)))


def collectives(compiled):
    """One entry for each array that the optimised HLO communicates."""
    return [
        Collective(kind, math.prod(int(size) for size in shape.split(",") if size))
        for results, kind in re.findall(rf" = (\S+|\(.*?\)) ({_KINDS})(?:-start)?\(", compiled.as_text())
        for shape in re.findall(r"\w+\[([\d,]*)\]", results)
    ]


def run(function, *arguments):
    """The result and the compiled program."""
    compiled = jax.jit(function).lower(*arguments).compile()
    return compiled(*arguments), compiled
