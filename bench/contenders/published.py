"""A training step of each model of `bench.published`, with and without `jgs.fuse`."""

import functools

import jax
import numpy as np

import jgs
from bench.cases import Case
from bench.contenders.base import Contender, Workload
from bench.published import MODELS, Model


def _size(case: Case) -> int:
    return int(case.dataset.removesuffix(" nodes"))


@functools.lru_cache(2)
def _model(case: Case) -> Model:
    return MODELS[case.op][0](_size(case), case.feature)


def _workload(case: Case, backend: str | None = None) -> Workload:
    model = _model(case)
    model = model._replace(apply=jgs.fuse(model.apply, backend=backend)) if backend else model
    graph = {"nodes": _size(case), "edges": len(model.receivers), "synthetic": True}
    graph["largest_in_degree"] = int(np.bincount(model.receivers).max())
    return Workload(model.training_step, lambda: jax.device_put(model.arguments), graph)


CONTENDERS = tuple(
    Contender(name, name, (op,), _workload, "own", needs=needs)
    for op, (_, needs) in MODELS.items()
    for name in ("jgs", "jax")
)
