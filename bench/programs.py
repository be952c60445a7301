"""Every XLA program of a run, described by shapes alone, so that any process can compile it."""

import dataclasses
import functools
import importlib
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

import jgs
from bench import contenders, data, ops
from bench.contenders import models
from bench.contenders.base import Entry, Form, Matrix, Sorted
from bench.graphs import WATCHED_ROWS, Size

Shape = tuple[int, ...]
Recipe = tuple[Callable[..., Any], tuple[Any, ...]]  # a function and the shapes of its arguments

# A program on these forms depends on the values of the edges, so it cannot be compiled ahead.
BOUND_TO_EDGES = ("constant", "optimized")


@dataclasses.dataclass(frozen=True)
class Program:
    recipe: Callable[..., Recipe]
    arguments: tuple[Any, ...]
    is_timed: bool = False  # Only then is it worth XLA's autotuning.


def _spec(shape: Shape, dtype: Any = "int32") -> Any:
    return jax.ShapeDtypeStruct(shape, jnp.dtype(dtype))


def _fill(shape: Shape, dtype: str) -> Recipe:
    masks = _spec(shape[:1], bool), _spec(shape[1:2], bool)
    return functools.partial(data.fill, shape, dtype), (_spec((), "uint32"), *masks)


def _read(shape: Shape, dtype: str) -> Recipe:
    return data.read_rows, (_spec(shape, dtype), _spec((WATCHED_ROWS,)))


def _arrange(form: Form, size: Size) -> Recipe:
    """From the sorted sources and destinations to a graph, or to shuffled edges."""

    def prepare(sources: Array, destinations: Array) -> jgs.Graph:
        return jgs.prepare((sources, destinations), size.nodes, sorted=True)

    return prepare if form == "graph" else data.shuffle, (_spec((size.edges,)),) * 2


@functools.cache
def _edge_shapes(form: Form, size: Size) -> Any:
    indices, row_start = _spec((size.edges,)), _spec((size.nodes + 1,))
    if form == "sorted":
        return Sorted(indices, indices, row_start)
    if form == "pairs":
        return _spec((2, size.edges))
    if form == "matrix":
        return Matrix(_spec((size.edges,), "float32"), indices, row_start)
    function, arguments = _arrange(form, size)
    return jax.eval_shape(function, *arguments)


def _contend(entry: Entry, size: Size) -> Recipe:
    """`call(edges, operands, extra) -> (result, ...)`, where `extra` is a cotangent or a model's state."""
    case, contender = entry.case, contenders.find(entry)
    for module in contender.needs:  # Importing is no part of the compile time.
        importlib.import_module(module)

    def call(edges: Any, operands: tuple[Array, ...], extra: Any) -> tuple[Any, ...]:
        function = functools.partial(contender.function, case, edges, **entry.options)
        if case.op in ops.MODELS:
            return models.training_step(function, operands[0], extra)
        if not case.backward:
            return (function(*operands),)
        out, pullback = jax.vjp(function, *operands)
        return out, *pullback(extra)

    extra = _spec(ops.results(case)[0].shape(size), case.dtype) if case.backward else None
    operands = tuple(_spec(operand.shape(size), case.dtype) for operand in ops.operands(case))
    state = models.initial_state(case) if case.op in ops.MODELS else extra
    return call, (_edge_shapes(contender.form, size), operands, state)


def fill(shape: Shape, dtype: str) -> Program:
    return Program(_fill, (shape, dtype))


def read(shape: Shape, dtype: str) -> Program:
    return Program(_read, (shape, dtype))


def arrange(form: Form, size: Size) -> Program:
    return Program(_arrange, ("graph" if form in ("graph", "optimized") else "shuffled", size))


def contend(entry: Entry, size: Size) -> Program:
    """The entry's timed program. It leaves out the dataset's name, so that graphs of one size share it."""
    case = dataclasses.replace(entry.case, dataset="", op=contenders.find(entry).compiled_as or entry.case.op)
    return Program(_contend, (dataclasses.replace(entry, case=case), size), is_timed=True)


def needed_by(entry: Entry, size: Size) -> list[Program]:
    """What can be compiled ahead for an entry."""
    case, contender = entry.case, contenders.find(entry)
    found = [fill(operand.shape(size), case.dtype) for operand in ops.operands(case)]
    if case.backward:
        found.append(fill(ops.results(case)[0].shape(size), case.dtype))
    if not contender.eager:
        found += [read(result.shape(size), case.dtype) for result in ops.results(case)]
        if contender.form not in ("sorted", "matrix", "pairs"):
            found.append(arrange(contender.form, size))
        if contender.form not in BOUND_TO_EDGES:
            found.append(contend(entry, size))
    return found
