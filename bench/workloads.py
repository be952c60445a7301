"""Runs the cases that are whole programs with their own data, such as a user's message with its gradients.

A contender of such a case is `function(case) -> Workload`. The results of all others are compared with
those of the first peer that runs, which is plain JAX unless that is left out or fails.
"""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from bench import contenders, messages, standalone
from bench.cases import Case
from bench.compiling import Compiler
from bench.contenders.base import Entry, Workload
from bench.programs import Program, Recipe
from bench.results import Record

# A GPU multiplies matrices in TF32 by default, which alone changes NequIP's gradient by about 2e-2. On an
# H100, jaxlib 0.11.2 can also give that model's last matrix a gradient that varies between runs, even without
# jgs. A wrong program's error is about 1.
_MODEL_TOLERANCE = 5e-2


def _tolerance(case: Case) -> float:
    """On an H100, TF32 makes two right forms of a message differ by up to 5e-4."""
    message = messages.MESSAGES.get(case.op.removesuffix(messages.SECOND_ORDER).removesuffix("_forces"))
    if message is None:
        return _MODEL_TOLERANCE
    if jax.default_backend() == "cpu":
        return 1e-4
    return 5e-3 if message.parameters else 1e-3  # Each product with a parameter adds to the difference.


def covers(case: Case) -> bool:
    return any(case.op in contender.ops for contender in contenders.ALL if contender.form == "own")


def _build(entry: Entry) -> Workload:
    return contenders.find(entry).function(entry.case, **entry.options)


def _recipe(entry: Entry) -> Recipe:
    workload = _build(entry)
    return workload.call, jax.eval_shape(workload.arguments)


def program(entry: Entry) -> Program:
    return Program(_recipe, (entry,), is_timed=True)


def warm_up(entry: Entry) -> None:
    """Makes the arguments once, which compiles many small programs."""
    _build(entry).arguments()


@jax.jit
def _error(found: Any, wanted: Any) -> Array:
    """The largest relative distance between two leaves. One that is all zeros gets an average leaf's norm."""
    pairs = list(zip(jax.tree.leaves(found), jax.tree.leaves(wanted), strict=True))
    distances = jnp.stack([jnp.sqrt(jnp.mean(jnp.square(own - other))) for own, other in pairs])
    norms = jnp.stack([jnp.sqrt(jnp.mean(jnp.square(other))) for _, other in pairs])
    return jnp.max(distances / jnp.where(norms > 1e-6 * jnp.median(norms), norms, jnp.mean(norms)))


def record(entries: Sequence[Entry], compiler: Compiler) -> Record:
    wanted, results = list[Any](), {}

    def error_of(entry: Entry, outputs: Any) -> float:
        outputs = _build(entry).comparable(outputs)
        if not wanted:
            wanted.append(outputs)
        return float(_error(outputs, wanted[0]))

    for entry in sorted(entries, key=lambda entry: contenders.find(entry).group == "jgs"):
        is_judged = bool(wanted)
        if not is_judged:
            judge = entry.name
        results[entry] = standalone.run(
            entry,
            program(entry),
            compiler,
            lambda entry=entry: _build(entry).arguments(),  # type: ignore[misc]
            functools.partial(error_of, entry),
            _tolerance(entry.case),
            judge,
        )
        if not is_judged:
            results[entry].pop("error", None)
    built = (_build(entry).graph for entry in entries if not contenders.missing(entry))
    return {
        "case": vars(entries[0].case),
        "graph": next(built, {"nodes": 0, "edges": 0, "largest_in_degree": None, "synthetic": True}),
        "floor_bytes": None,
        "gathered_bytes": None,
        "results": [results[entry] for entry in entries],
    }
