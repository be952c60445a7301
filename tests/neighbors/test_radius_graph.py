"""`radius_graph` against a search that tries everything. Most cases share one compiled shape."""

import functools
import itertools
import re

import brute_force
import jax
import jax.numpy as jnp
import numpy as np
import programs
import pytest
from jax.experimental import checkify

import jgs
from jgs._compiler import build
from jgs._neighbors import bins

POINTS, SYSTEMS, CUTOFF, SKIN, MAX_EDGES = 36, 3, 1.75, 0.25, 5000
RADIUS = CUTOFF + SKIN


def random_systems(seed, dimensions=3, dtype=np.float32):
    """Cells from a third of the radius to five times it, with points inside, on faces and far outside."""
    random, square = np.random.default_rng(seed), (SYSTEMS, dimensions, dimensions)
    sides = random.permuted(np.exp(random.uniform([-0.3, 0.7, 0.7], 2.3, (SYSTEMS, 3))), axis=1)
    turn = np.linalg.qr(random.normal(size=square))[0] if seed % 2 else np.eye(dimensions)
    cell = (
        sides[:, :dimensions, None] * (np.eye(dimensions) + np.tril(random.uniform(-1, 1, square), -1))
    ) @ turn
    pbc = random.random((SYSTEMS, dimensions)) < 0.7
    batch = random.integers(-1, SYSTEMS, POINTS)
    fractions = random.random((POINTS, dimensions))
    special = random.choice([0, 1, -1e-9, -1e-7, 1 + 1e-7, 0.5], fractions.shape)
    fractions = np.where(random.random(fractions.shape) < 0.25, special, fractions)
    fractions += pbc[batch] * random.integers(-20, 21, fractions.shape) * (random.random((POINTS, 1)) < 0.3)
    positions = np.where(batch[:, None] < 0, np.nan, np.einsum("ni,nij->nj", fractions, cell[batch]))
    positions[1], batch[1] = positions[0], batch[0]
    cell[~pbc] = random.choice([0, np.nan, 0.1])
    return positions.astype(dtype), {"cell": cell.astype(dtype), "pbc": pbc, "batch": batch}


def one_cell(positions, cell, pbc=True):
    """The first system has all points, and the others are the padding of a batch."""
    cells = np.zeros((SYSTEMS, 3, 3), np.float32)
    cells[0] = cell
    systems = {"cell": cells, "pbc": np.broadcast_to(pbc, (SYSTEMS, 3)), "batch": np.zeros(POINTS, int)}
    return np.float32(positions), systems


def search(positions, systems, backend="auto", max_edges=MAX_EDGES):
    return jgs.radius_graph(positions, CUTOFF, skin=SKIN, max_edges=max_edges, backend=backend, **systems)


def rows_of(neighbors):
    graph = neighbors.graph
    return np.column_stack([graph.receivers, graph.senders, neighbors.shifts])


def assert_finds(neighbors, positions, systems, radius=RADIUS, rounding=1e-4):
    """The list has each close pair once, grouped by destination, and knows the reverse of each."""
    rows, count = rows_of(neighbors), int(neighbors.count)
    expected = brute_force.close_pairs(positions, radius + rounding, **systems)
    found = set(map(tuple, rows[:count].tolist()))
    assert len(found) == count and not neighbors.overflow
    assert (
        {pair for pair, distance in expected.items() if distance < radius - rounding}
        <= found
        <= set(expected)
    )
    assert (
        (np.diff(rows[:count, 0]) >= 0).all()
        and (rows[count:, :2] == -1).all()
        and not rows[count:, 2:].any()
    )
    reverse = np.asarray(neighbors.graph._edges.reverse_ordering.edge)
    np.testing.assert_array_equal(rows[reverse], np.column_stack([rows[:, 1], rows[:, 0], -rows[:, 2:]]))
    np.testing.assert_array_equal(np.sort(reverse), np.arange(len(rows)))
    np.testing.assert_array_equal(
        neighbors.graph.in_degree, np.bincount(rows[:count, 0], minlength=len(positions))
    )


def kernels_in(function, *arguments):
    return set(
        re.findall(r'@jgs_(\w+)_launch.* names = "jgs_(\w+)', programs.lowered_text(function, *arguments))
    )


def test_random_systems(backend):
    for seed in range(4 if backend in ("pallas_interpret", "triton") else 20):
        positions, systems = random_systems(seed)
        assert_finds(search(positions, systems, backend), positions, systems)
    where = {"xla": None, "cpu": "cpu"}.get(backend, "cuda" if jax.default_backend() == "gpu" else "host")
    where = "host" if backend == "pallas_interpret" else where
    kernels = {(where, f"radius_{name}") for name in ("count", "fill", "pair") if where}
    assert kernels_in(functools.partial(search, backend=backend), positions, systems) == kernels


def test_every_back_end_has_the_same_order(backend):
    for seed in range(3):
        np.testing.assert_array_equal(
            *(rows_of(search(*random_systems(seed), each)) for each in (backend, "auto"))
        )


@pytest.mark.slow
def test_two_dimensions_in_float64(backend):
    with jax.enable_x64():
        for seed in range(8):
            positions, systems = random_systems(seed, 2, np.float64)
            assert_finds(search(positions, systems, backend), positions, systems, rounding=1e-11)
        # The bins of an open axis repeat from here on.
        positions, systems = (
            positions / 8 + bins._MOST_BINS // 2 * RADIUS,
            systems | {"pbc": np.zeros((SYSTEMS, 2), bool)},
        )
        assert_finds(search(positions, systems, backend), positions, systems, rounding=1e-11)


def test_long_rows_and_distant_clusters(backend):
    """All points crowd into the corner of a huge box, or lie in two clusters with vacuum between them."""
    crowd = np.random.default_rng(0).uniform(-0.7, 0.7, (POINTS, 3))
    apart = crowd + np.arange(POINTS)[:, None] % 2 * 2000
    for positions, systems in one_cell(crowd, 1e7 * np.eye(3)), one_cell(apart, 0, pbc=False):
        assert_finds(search(positions, systems, backend), positions, systems)


def test_a_very_skewed_cell_is_searched_as_the_cube_that_it_stands_for():
    random = np.random.default_rng(0)
    positions = random.uniform(0, 4, (POINTS, 3))
    expected = rows_of(search(*one_cell(positions, 4 * np.eye(3))))
    for _ in range(8):
        skew = np.eye(3, dtype=int)
        while np.abs(skew).max() < 40:
            i, j = random.permutation(3)[:2]
            skew[i] += random.choice([-3, -2, -1, 1, 2, 3]) * skew[j]
        points, systems = one_cell(positions, 4 * skew)
        found = rows_of(search(points, systems))
        found[:, 2:] = found[:, 2:] @ skew
        assert sorted(found.tolist()) == sorted(expected.tolist())
        grid, *_ = bins.sort_points(search(points, systems)._built_for, np.float32(RADIUS))
        np.testing.assert_array_equal(np.sort(np.abs(grid.basis[0])), [[0, 0, 4]] * 3)


@pytest.mark.slow
def test_against_ase_at_the_exact_size():
    builder, neighborlist = pytest.importorskip("ase.build"), pytest.importorskip("ase.neighborlist")
    slab = builder.fcc111("Cu", (9, 9, 5))
    slab.rattle(0.1)
    neighbors = jgs.radius_graph(slab.positions, 6, cell=slab.cell, pbc=slab.pbc)
    *pairs, vectors = neighborlist.neighbor_list("ijSD", slab, 6)
    expected, found = np.column_stack(pairs), rows_of(neighbors)
    theirs, ours = np.lexsort(expected.T), np.lexsort(found.T)
    np.testing.assert_array_equal(found[ours], expected[theirs])
    np.testing.assert_allclose(neighbors.vectors(slab.positions)[ours], vectors[theirs], atol=1e-5)


def test_vectors_and_their_gradients():
    positions, systems = random_systems(1)
    neighbors = search(positions, systems)
    rows, count = rows_of(neighbors), int(neighbors.count)
    (destinations, sources), shifts = rows[:count, :2].T, rows[:count, 2:]
    own, cells = systems["batch"][destinations], np.where(systems["pbc"][..., None], systems["cell"], 0)
    vectors, pull_back = jax.vjp(neighbors.vectors, positions, systems["cell"])
    expected = (
        np.float64(positions[sources]) - positions[destinations] + np.einsum("ei,eij->ej", shifts, cells[own])
    )
    np.testing.assert_allclose(vectors[:count], expected, atol=1e-4)
    np.testing.assert_array_equal(vectors[count:], np.tile([RADIUS, 0, 0], (MAX_EDGES - count, 1)))

    weights = np.random.default_rng(0).integers(-3, 4, vectors.shape).astype(np.float32)
    of_positions, of_cells = np.zeros(positions.shape), np.zeros(cells.shape)
    np.add.at(of_positions, np.append(sources, destinations), np.vstack([weights[:count], -weights[:count]]))
    np.add.at(of_cells, own, shifts[:, :, None] * weights[:count, None])
    for found, expected in zip(pull_back(weights), (of_positions, of_cells), strict=True):
        np.testing.assert_array_equal(found, expected)


@pytest.mark.thorough
def test_the_graph_sums_both_ways_without_a_sort(backend):
    neighbors = search(*random_systems(2))
    weights, (destinations, sources) = np.arange(MAX_EDGES, dtype=np.float32) % 17, rows_of(neighbors).T[:2]

    def sums(neighbors):
        return [
            jgs.segment_sum(weights, each, backend=backend) for each in (neighbors.graph, neighbors.graph.T)
        ]

    for found, ends in zip(jax.jit(sums)(neighbors), (destinations, sources), strict=True):
        np.testing.assert_array_equal(found, np.bincount(ends + 1, weights, POINTS + 1)[1:])
    assert not re.search("stablehlo.sort|jgs_cpu_order|jgs_sort", programs.lowered_text(sums, neighbors))


def test_update_builds_only_when_the_skin_may_be_used_up():
    random, cell = np.random.default_rng(0), 4 * np.eye(3, dtype=np.float32)
    positions, systems = one_cell(random.uniform(0, 4, (POINTS, 3)), cell)
    neighbors, directions = search(positions, systems), np.sign(random.normal(size=(POINTS, 3))) / 3**0.5
    for move, strain, builds in (
        (0.49, 0, False),
        (0.51, 0, True),
        (0, 0.95, False),
        (0, 1.05, True),
        (0.3, 0.5, True),
    ):
        squeeze = np.diag([1 - strain * SKIN / RADIUS, 1, 1])
        moved, new = one_cell(positions @ squeeze + move * SKIN * directions, cell @ squeeze)
        updated = neighbors.update(moved, new["cell"])
        assert not np.array_equal(rows_of(search(moved, new)), rows_of(neighbors))
        np.testing.assert_array_equal(rows_of(updated), rows_of(search(moved, new) if builds else neighbors))
        np.testing.assert_array_equal(updated.vectors(moved), updated.vectors(moved, new["cell"]))


@pytest.mark.slow
def test_a_walk_under_scan_and_vmap_misses_no_pair(backend):
    random, (positions, systems) = np.random.default_rng(0), random_systems(4)
    strains = np.eye(3) + np.cumsum(random.normal(0, 0.004, (2, 12, 3, 3)), 1)
    paths = np.float32((positions + np.cumsum(random.normal(0, 0.015, (2, 12, POINTS, 3)), 1)) @ strains)
    cells = np.float32(systems["cell"] @ strains[:, :, None])

    def step(old, state):
        return (old.update(*state),) * 2

    def walk(path, cells):
        return jax.lax.scan(step, search(path[0], systems | {"cell": cells[0]}, backend), (path, cells))[1]

    lists, distinct = jax.device_get(jax.jit(jax.vmap(walk))(paths, cells)), set()
    for at in np.ndindex(2, 12):
        rows = rows_of(jax.tree.map(lambda leaf, at=at: leaf[at], lists))
        close = brute_force.close_pairs(paths[at], CUTOFF, **systems | {"cell": cells[at]})
        assert close.keys() <= set(map(tuple, rows.tolist()))
        distinct.add(rows.tobytes())
    assert 2 < len(distinct) < 16


@functools.cache
def traced_search(max_edges=MAX_EDGES, backend="auto"):
    return jax.jit(functools.partial(search, max_edges=max_edges, backend=backend))


DENSE = one_cell(np.random.default_rng(0).random((POINTS, 3)), 1.5 * np.eye(3))
ROOMY = one_cell(DENSE[0], 9 * np.eye(3))
FAULTS = {
    "point 7: its position is not finite": one_cell(
        np.where(np.arange(POINTS)[:, None] == 7, np.inf, DENSE[0]), 9 * np.eye(3)
    ),
    "singular": one_cell(DENSE[0], np.arange(9).reshape(3, 3) * 10.1),
    "singular or not finite": one_cell(DENSE[0], np.diag([9, 9, np.nan])),
    "more than 1,000,000 periodic images": one_cell(DENSE[0], RADIUS / 50 * np.eye(3)),
    "from the origin": one_cell(DENSE[0] + 1e12, 9 * np.eye(3)),
    "number of cells": (DENSE[0], ROOMY[1] | {"batch": np.full(POINTS, SYSTEMS)}),
    f"needs {len(brute_force.close_pairs(DENSE[0], RADIUS, **DENSE[1]))}": DENSE,
}


@pytest.mark.parametrize("cause", FAULTS)
def test_a_fault_is_refused_or_is_an_overflow(cause):
    with pytest.raises(ValueError, match=cause):
        search(*FAULTS[cause])
    neighbors = traced_search()(*FAULTS[cause])
    assert neighbors.overflow and np.isnan(neighbors.vectors(DENSE[0])).all()
    assert neighbors.update(ROOMY[0], ROOMY[1]["cell"]).overflow
    assert not traced_search()(*ROOMY).overflow


@pytest.mark.slow
@pytest.mark.parametrize("max_edges", [pytest.param(0, marks=pytest.mark.exhaustive), 101])
def test_every_result_on_a_list_that_overflowed_is_nan(backend, max_edges):
    neighbors, x = traced_search(max_edges, backend)(*DENSE), jnp.ones((POINTS, 2))
    assert f"needs {neighbors.count}" in FAULTS

    def extremes(source, destination, _):
        return source - destination, (source @ destination, source)

    @jax.jit
    def results(graph):
        return [
            jgs.gather(x, graph.T, backend=backend),
            jgs.edge_dot(x, x, graph, backend=backend),
            jgs.gather_segment_reduce(x, graph, "max", backend=backend),
            jgs.propagate(extremes, graph, ("max", "softmax"), source=x, destination=x, backend=backend),
            jgs.propagate(
                lambda s, d, e: (s, s * d), graph, ("sum", "none"), source=x, destination=x, backend=backend
            ),
        ]

    assert all(np.isnan(each).all() for each in jax.tree.leaves(results(neighbors.graph)))


@pytest.mark.exhaustive
def test_the_padding_of_a_batch_trips_no_check():
    def total(positions, systems):
        return search(positions, systems).update(positions + 1).vectors(positions).sum()

    with jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
        error, _ = jax.jit(checkify.checkify(total, checkify.all_checks))(*ROOMY)
    assert error.get() is None


def test_a_concrete_update_that_does_not_fit_is_refused():
    with pytest.raises(ValueError, match="max_edges is 5000, but the list needs"):
        search(*ROOMY).update(DENSE[0], DENSE[1]["cell"])


@pytest.mark.slow
@pytest.mark.parametrize("count", [0, pytest.param(1, marks=pytest.mark.exhaustive)])
def test_no_pairs(count):
    neighbors = jgs.radius_graph(np.zeros((count, 3)), 1, max_edges=2)
    assert neighbors.count == 0 and neighbors.graph.senders.tolist() == [-1, -1]
    assert neighbors.update(np.ones((count, 3))).vectors(np.ones((count, 3))).tolist() == [[1, 0, 0]] * 2


@pytest.mark.exhaustive
def test_a_list_on_each_device():
    mesh = jax.make_mesh((2,), ("data",), devices=jax.devices("cpu")[:2])
    positions = np.random.default_rng(0).uniform(0, 4, (2 * POINTS, 3)).astype(np.float32)

    def count(own):
        return search(own / 2, {"cell": 4 * np.eye(3)}).update(own).count[None]

    found = jax.jit(jax.shard_map(count, mesh=mesh, in_specs=jax.P("data"), out_specs=jax.P("data")))(
        jax.device_put(positions, jax.NamedSharding(mesh, jax.P("data")))
    )
    assert found.tolist() == [search(*one_cell(own, 4 * np.eye(3))).count for own in np.split(positions, 2)]


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"cutoff": 0}, "cutoff must be positive"),
        ({"cutoff": np.nan}, "cutoff must be positive"),
        ({"skin": -1}, "skin at least 0"),
        ({"positions": np.zeros((4, 4))}, r"\[N, 2\] or \[N, 3\]"),
        ({"positions": np.zeros((2, 4, 3))}, "concatenate their points"),
        ({"cell": np.ones(3)}, "jnp.diag"),
        ({"cell": np.ones((2, 3, 3))}, "Pass batch"),
        ({"pbc": True}, "needs a cell"),
        ({"cell": np.eye(3), "pbc": [True, False]}, "pbc must be"),
        ({"batch": [0, 1]}, r"batch must have shape \(4,\)"),
        ({"max_edges": -1}, "at least 0"),
    ],
)
def test_refusals(change, cause):
    with pytest.raises(ValueError, match=cause):
        jgs.radius_graph(**{"positions": np.zeros((4, 3)), "cutoff": 1} | change)


def test_a_list_can_be_donated_beside_its_positions():
    positions, systems = jax.device_put(ROOMY)
    state = positions, search(positions, systems)
    count = int(state[1].count)
    assert jax.jit(lambda own: own, donate_argnums=0)(state)[1].count == count
    np.testing.assert_array_equal(systems["cell"], ROOMY[1]["cell"])


def test_refusals_of_a_traced_size_and_of_other_points():
    with pytest.raises(TypeError, match="got the string 'TTF'"):
        search(ROOMY[0], ROOMY[1] | {"pbc": "TTF"})
    with pytest.raises(TypeError, match="needs max_edges"):
        traced_search(None)(*ROOMY)
    with pytest.raises(ValueError, match=r"made for \(36, 3\)"):
        search(*ROOMY).update(ROOMY[0][1:])


@pytest.mark.slow
def test_the_kernels_compile_for_three_gpus(monkeypatch):
    pytest.importorskip("cuda.bindings.nvrtc")
    sources, start = [], build.start
    monkeypatch.setattr(build, "start", lambda text, *rest: sources.append(text) or start(text, *rest))

    def both(x):
        options = {"backend": "pallas_interpret"}
        return jgs.radius_graph(x, 1, max_edges=7, **options).count, jgs.knn_graph(x, 40, **options).senders

    programs.lowered_text(jax.vmap(both), np.zeros((2, 5, 3)), platform="cpu")
    assert len(sources) == 4
    for source, capability in itertools.product(sources, (80, 90, 120)):
        assert build.cubin(source, capability).startswith(b"\x7fELF")
