"""The suite `neighbors`: lists within 5 Å in periodic boxes of water, and the 20 nearest points in clouds.

`radius_graph` includes the finished `Graph`. Its peers are jax-md's `update` followed by `jgs.prepare`, and
vesin, which reuses its arrays. `idle_update` is one step of a `scan` in which no atom moves, by wall time,
against one that searches. The peers of `knn_graph` take `top_k` of all distances.
"""

import functools
import itertools
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

import jgs
from bench import graphs, machine
from bench.base import Contender, Problem, Workload
from bench.cases import Case
from bench.comparisons import Comparison, speed

_DENSITY, _CUTOFF, _SPARE = 0.1, 5.0, 1.05
_NEIGHBOURS = _DENSITY * 4 / 3 * np.pi * _CUTOFF**3
_POINTS, _K, _CHECKED = 1024, 20, 8
BOXES = ("1 x 16,384 atoms", "1 x 262,144 atoms", "512 x 64 atoms")


@functools.cache
def _water(boxes: int, atoms: int) -> tuple[np.ndarray, float]:
    """`[boxes, atoms, 3]` and the boxes' side. Molecules lie near the sites of a grid, in random order."""
    random, side, molecules = np.random.default_rng(0), (atoms / _DENSITY) ** (1 / 3), -(-atoms // 3)
    across = int(np.ceil(molecules ** (1 / 3)))
    sites = random.permuted(np.tile(np.arange(across**3), (boxes, 1)), axis=1)[:, :molecules]
    oxygens = (
        np.stack(np.unravel_index(sites, (across,) * 3), -1) + random.random((*sites.shape, 3))
    ) / across
    bonds = random.normal(size=(boxes, molecules, 3, 3))
    bonds *= np.array([0, 0.96, 0.96])[:, None] / np.linalg.norm(bonds, axis=-1, keepdims=True)
    return ((side * oxygens[:, :, None] + bonds).reshape(boxes, -1, 3)[:, :atoms] % side).astype("f4"), side


class Water(Problem):
    """The result is how often each atom of its box is a neighbour of a few chosen atoms."""

    def __init__(self, case: Case) -> None:
        super().__init__(case)
        self.boxes, self.atoms = (int(each.replace(",", "")) for each in case.dataset.split()[:3:2])
        self.size, self.side = self.boxes * self.atoms, _water(self.boxes, self.atoms)[1]
        self._chosen = np.random.default_rng(0).integers(self.size, size=_CHECKED)

    @property
    def positions(self) -> np.ndarray:
        return _water(self.boxes, self.atoms)[0].reshape(-1, 3)

    def describe(self) -> dict[str, Any]:
        return {"graph": graphs.describe(np.full(self.size, round(_NEIGHBOURS)), synthetic=True)}

    def expected(self) -> np.ndarray:
        images = self.side * np.array(list(itertools.product((-1, 0, 1), repeat=3)))
        boxes = np.float64(self.positions).reshape(self.boxes, self.atoms, 1, 3)
        apart = (boxes[atom // self.atoms] + images - self.positions[atom] for atom in self._chosen)
        distances = (np.linalg.norm(each, axis=-1) for each in apart)
        return np.stack([((each > 0) & (each < _CUTOFF)).sum(1) for each in distances])

    def counted(self, sources: Any, destinations: Any) -> np.ndarray:
        sources, destinations = np.asarray(sources), np.asarray(destinations)
        near = (sources[destinations == atom] - atom // self.atoms * self.atoms for atom in self._chosen)
        return np.stack([np.bincount(each, minlength=self.atoms) for each in near])


def _search(problem: Water, backend: str, positions: Array) -> jgs.Neighbors:
    cell = jnp.tile(problem.side * jnp.eye(3), (problem.boxes, 1, 1))
    batch = jnp.arange(problem.size) // problem.atoms if problem.boxes > 1 else None
    most = int(_SPARE * problem.size * _NEIGHBOURS)
    return jgs.radius_graph(positions, _CUTOFF, max_edges=most, cell=cell, batch=batch, backend=backend)


def _radius_graph(problem: Water, backend: str) -> Workload:
    def call(positions: Array) -> list[Array]:
        """XLA would copy an array that is returned twice."""
        found = _search(problem, backend, positions)
        leaves = jax.tree.leaves((found.graph.senders, found.graph.receivers, found, found.graph))
        return list({id(leaf): leaf for leaf in leaves}.values())

    return Workload(
        call, lambda: (jnp.asarray(problem.positions),), comparable=lambda found: problem.counted(*found[:2])
    )


def _updates(move: float, problem: Water, backend: str = "auto") -> Workload:
    steps = 128 if jax.default_backend() == "gpu" else 4  # So that starting the `scan` counts for little.
    path = jnp.asarray(problem.positions) + move * (jnp.arange(1, steps + 1) % 2)[:, None, None]
    state = jax.jit(functools.partial(_search, problem, backend))(problem.positions)

    @functools.partial(jax.jit, donate_argnums=0)
    def follow(neighbors: jgs.Neighbors, path: Array) -> jgs.Neighbors:
        return jax.lax.scan(lambda old, new: (old.update(new), None), neighbors, path)[0]

    def run() -> jgs.Neighbors:
        nonlocal state
        return (state := jax.block_until_ready(follow(state, path)))

    return Workload(
        run,
        tuple,
        comparable=lambda found: problem.counted(found.graph.senders, found.graph.receivers),
        steps=steps,
    )


def _jax_md(problem: Water) -> Workload:
    from jax_md import partition, space

    options = {"capacity_multiplier": _SPARE, "format": partition.Sparse}
    lists = partition.neighbor_list(space.periodic(problem.side)[0], problem.side, _CUTOFF, **options)

    def call(old: Any, positions: Array) -> Any:
        new = old.update(positions)
        return new, jgs.prepare(new.idx, problem.size, sorted=True)

    # Two lists from `allocate` are different kinds of tree. Any move makes it search, and this needs no room.
    positions = jnp.asarray(problem.positions)
    arguments = lists.allocate(positions), positions.at[0, 0].add(1e-4)
    return Workload(
        call,
        lambda: arguments,
        comparable=lambda found: problem.counted(found[1].senders, found[1].receivers),
    )


def _vesin(problem: Water) -> Workload:
    """Several boxes are quickest with a thread for each share of them."""
    import vesin

    boxes, cell = np.float64(problem.positions).reshape(problem.boxes, -1, 3), problem.side * np.eye(3)
    shares = np.array_split(boxes, min(len(boxes), machine.cores()))
    finders = [
        vesin.NeighborList(cutoff=_CUTOFF, full_list=True, n_threads=int(len(boxes) > 1)) for _ in shares
    ]
    pool = ThreadPoolExecutor(len(shares))

    def call(read: Callable[[np.ndarray], Any]) -> list[Any]:
        def search(finder: Any, share: np.ndarray) -> list[Any]:
            return [read(finder.compute(box, cell, True, "PS", copy=False)[0]) for box in share]

        return list(itertools.chain(*pool.map(search, finders, shares)))

    def comparable(found: list[np.ndarray]) -> np.ndarray:
        return problem.counted(
            *np.vstack([np.int64(pairs) + box * problem.atoms for box, pairs in enumerate(found)]).T
        )

    return Workload(call, lambda: (len,), comparable=comparable, checked_argument=lambda: np.copy)


class Clouds(Problem):
    """The result is how far the neighbours of the last cloud's first points are."""

    tolerance = 1e-5

    @property
    def points(self) -> np.ndarray:
        shape = int(self.case.dataset.split()[0]), _POINTS, self.case.feature
        return np.random.default_rng(0).standard_normal(shape, np.float32)

    def describe(self) -> dict[str, Any]:
        return {"graph": graphs.describe(np.full(len(self.points) * _POINTS, _K), synthetic=True)}

    def distances(self) -> np.ndarray:
        return np.linalg.norm(np.float64((cloud := self.points[-1])[:64, None]) - cloud, axis=-1)

    def expected(self) -> np.ndarray:
        return np.sort(self.distances())[:, 1 : _K + 1]


def _nearest(find: Callable[..., Array], problem: Clouds, **backend: str) -> Workload:
    def comparable(found: Array) -> np.ndarray:
        return np.take_along_axis(
            problem.distances(), np.reshape(found, (-1, _POINTS, _K))[-1, :64] % _POINTS, 1
        )

    call = functools.partial(find, **backend)
    exact = jax.default_matmul_precision("highest")(call)  # TF32 swaps neighbours that are about as far.
    return Workload(call, lambda: (jnp.asarray(problem.points),), comparable=comparable, checked_call=exact)


def _knn_graph(x: Array, backend: str) -> Array:
    batch = jnp.arange(len(x) * _POINTS) // _POINTS
    return jgs.knn_graph(x.reshape(len(batch), -1), _K, batch=batch, backend=backend).senders


def _top(scores: Array) -> Array:
    return jax.lax.top_k(jnp.where(jnp.eye(_POINTS, dtype=bool), -jnp.inf, scores), _K)[1]


def comparisons(platform: str) -> Iterator[Comparison]:
    cases = tuple(Case("radius_graph", name, 3) for name in BOXES)
    yield speed("neighbors", cases, "fastest peer", None)
    yield speed("neighbors", tuple(Case("idle_update", name, 3) for name in BOXES), "one that searches", None)
    yield speed("neighbors", tuple(Case("knn_graph", "32 clouds", width) for width in (3, 64)), "top_k", None)


_FORMS: dict[str, Callable[..., Array]] = {
    "jgs": _knn_graph,
    "jax-product": lambda x: _top(2 * x @ x.mT - (x * x).sum(-1)[:, None]),
    "jax-differences": lambda x: _top(-((x[:, :, None] - x[:, None]) ** 2).sum(-1)),
}
_LISTS, _UPDATES = ("radius_graph",), ("idle_update",)

PROBLEMS = {"radius_graph": Water, "idle_update": Water, "knn_graph": Clouds}
CONTENDERS = (
    Contender("jgs", "jgs", _LISTS, _radius_graph),
    Contender(
        "jax-md",
        "jax-md",
        _LISTS,
        _jax_md,
        lambda case, platform: platform == "gpu" and case.dataset.startswith("1 x"),  # It has no batches.
        ahead=False,
        needs=("jax_md",),
    ),
    Contender(
        "vesin", "vesin", _LISTS, _vesin, lambda _, platform: platform == "cpu", eager=True, needs=("vesin",)
    ),
    Contender("jgs", "jgs", _UPDATES, functools.partial(_updates, 0), eager=True),
    Contender("searching", "searching", _UPDATES, functools.partial(_updates, 1), eager=True),
    *(
        Contender(name, name[:3], ("knn_graph",), functools.partial(_nearest, find))
        for name, find in _FORMS.items()
    ),
)
