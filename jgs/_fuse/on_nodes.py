"""Finds the tensor products that run on nodes, such as MACE's symmetric contraction.

XLA writes every term of such a product to memory, and adds them up with atomics. As a message, on the graph
in which each node has one loop, it is unrolled. A chain of them stays several kernels, since one would take
long to compile.
"""

import functools

import jax
import numpy as np

from jgs._compiler.program import Step, Value
from jgs._fuse.axes import Axes
from jgs._fuse.feature_indices import has_built_in_index
from jgs._fuse.labels import Item, Labels
from jgs._fuse.one_edge import WIDE
from jgs._fuse.regions import Nodes, Region
from jgs._structure.dtypes import is_float

_ON_TERMS = {"mul", "neg", "add", "add_any", "sub", "reshape", "gather"}


def regions_on_nodes(items: list[Item], labels: Labels, least_terms: int) -> dict[Item, Region]:
    """A region for each scatter by a built-in index, and for each gather by one that no such region takes."""

    @functools.cache
    def loops(count: int) -> Nodes:
        ids = Value(jax.core.ShapedArray((count,), np.int32), constant=np.arange(count, dtype=np.int32))
        return ids, count

    regions, inside = dict[Item, Region](), set[Item]()
    for step in reversed(items):
        if not isinstance(step, Step) or not has_built_in_index(step) or not labels.follower(step, (0,)):
            continue
        [result], users = step.outputs, labels.users[step.outputs[0]]
        terms, count = result if step.name == "gather" else step.inputs[2], result.shape[0]
        is_taken = step.name == "gather" and users and inside.issuperset(users)
        if (
            is_taken
            or not is_float(result.aval.dtype)
            or not _has_channels(step, terms)
            or terms.aval.size < least_terms
        ):
            continue
        includes = functools.partial(_makes_terms, step, terms)
        steps = dict(labels.follower.collect([(result, (0,))], includes)[1])
        regions[step] = Region((count,), loops(count), loops(count), steps, [(result, (0,))])
        inside.update(steps)
    return regions


def _has_channels(step: Step, terms: Value) -> bool:
    """Whether each entry of the index stands for a vector, and not for one number of a permutation."""
    entries = step.inputs[1].aval.size
    return entries > 1 and terms.aval.size >= WIDE // 2 * terms.shape[0] * entries


def _makes_terms(last: Step, terms: Value, step: Step, _: Axes) -> bool:
    is_as_wide = step.name in _ON_TERMS and step.outputs[0].aval.size == terms.aval.size
    return step is last or (
        last.name != "gather" and (is_as_wide or (step.name == "gather" and has_built_in_index(step)))
    )
