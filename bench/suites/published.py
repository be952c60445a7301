"""The suite `published`: the models of `bench.published`, with and without `jgs.fuse`.

`jgs` has `fuse` around the model, which for a potential is its energy. `jgs-forces` has it around the energy
and the forces, and `jgs-step` around the loss and its gradient. A CPU gets a tenth of the atoms or particles,
and only each model's main job.
"""

import functools
import importlib.util
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np

import jgs
from bench import graphs, results
from bench.base import Contender, Problem, Workload
from bench.cases import Case
from bench.comparisons import Comparison, saving, speedup
from bench.published import MODELS
from bench.published.jobs import PLACES, Function, Model, new_key
from bench.results import Document, Record

_PLACES = {"jax": None, "jgs": "model", "jgs-forces": "forces", "jgs-step": "step"}


def _cases(platform: str) -> dict[Case, tuple[str, Function, int]]:
    """Each case has a model's name, a job and a size."""
    found = {}
    for name, model in MODELS.items():
        for job, size in [*model.sizes.items()][: 1 if platform == "cpu" else None]:
            size //= 10 if platform == "cpu" else 1
            label = f"{name}, {job.__name__.replace('_', ' ')}, {size:,} nodes"
            found[Case("published", label, model.width)] = name, job, size
    return found


@functools.cache
def _model(build: Callable[[int], Model], size: int) -> Model:
    return build(size)


@functools.cache
def _parameters(build: Callable[[int], Model], size: int) -> Any:
    return _model(build, size).draw()


class Job(Problem):
    is_large = is_cold = True

    def __init__(self, case: Case) -> None:
        super().__init__(case)
        name, self.job, self.size = _cases(jax.default_backend())[case]
        self.build, library = MODELS[name].build, MODELS[name].library
        if not importlib.util.find_spec(library):
            raise ImportError(f"{library} is not installed. See bench/published/requirements.txt.")

    def describe(self) -> dict[str, Any]:
        try:
            model = _model(self.build, self.size)
        except Exception:  # Each contender has the reason.
            return {"graph": graphs.describe(np.zeros(1, int), synthetic=True)}
        return {"graph": graphs.describe(np.bincount(model.receivers), synthetic=True)}


def _workload(place: str | None, problem: Job, backend: str = "auto") -> Workload:
    """The call takes leaves, since the libraries' own trees cannot be sent between processes."""
    model = _model(problem.build, problem.size)
    job = problem.job(model, lambda at, f: jgs.fuse(f, backend=backend) if at == place else f)
    data = model.target, *model.inputs
    shapes, tree = jax.tree.flatten((jax.eval_shape(model.init, new_key(), *model.inputs), *data))

    def call(precision: str | None, *leaves: jax.Array) -> Any:
        with jax.default_matmul_precision(precision):
            return jax.tree.leaves(job(*jax.tree.unflatten(tree, leaves)))

    is_exact = model.precision == "highest" or jax.default_backend() == "cpu"
    return Workload(
        functools.partial(call, model.precision),
        lambda: tuple(jax.device_put(jax.tree.leaves((_parameters(problem.build, problem.size), *data)))),
        lambda: tuple(jax.ShapeDtypeStruct(leaf.shape, leaf.dtype) for leaf in shapes),
        jax.device_get,
        checked_call=None if is_exact else functools.partial(call, "highest"),
    )


def _applies(place: str | None, case: Case, platform: str) -> bool:
    name, job, _ = _cases(platform)[case]
    return place in (None, "model") or (_is_main(name, job) and place in PLACES[job])


def _is_main(name: str, job: Function) -> bool:
    return job is next(iter(MODELS[name].sizes))


def _first_call(document: Document, record: Record) -> float | None:
    ours, plain = (results.named(record, name) or {} for name in ("jgs", "jax"))
    return ours["first_call_s"] / plain["first_call_s"] if "cold" in ours and "cold" in plain else None


def comparisons(platform: str) -> Iterator[Comparison]:
    cases = _cases(platform)
    main = tuple(case for case, (name, job, _) in cases.items() if _is_main(name, job))
    others = tuple(case for case in cases if case not in main)
    for title, chosen in (("published models", main), ("more training on forces", others))[
        : 1 + bool(others)
    ]:
        row = functools.partial(Comparison, "published", cases=chosen, peers=("jax",))
        for name, place in _PLACES.items():
            if place and (applying := tuple(case for case in chosen if _applies(place, case, platform))):
                measure = speedup(("jax",), name)
                yield row(f"{title}: fuse around the {place} / without", cases=applying, measure=measure)
        yield row(f"{title}: peak memory without fuse over with", measure=saving("peak_bytes"))
        yield row(f"{title}: first call with fuse over without", measure=_first_call, is_cost=True)


PROBLEMS = {"published": Job}
CONTENDERS = tuple(
    Contender(
        name,
        "jgs" if place else "jax",
        ("published",),
        functools.partial(_workload, place),
        functools.partial(_applies, place),
        slow_start=not place,
    )
    for name, place in _PLACES.items()
)
