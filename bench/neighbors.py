"""Times neighbour lists against jax-md and vesin, and nearest neighbours against a dense `top_k`.

Run it as `python -m bench.neighbors`. A peer that is not installed is left out. Each result is checked
against NumPy on a sample of rows before it is timed.
"""

import argparse
import functools
import importlib.util
import itertools
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jgs
from bench import timing

DENSITY, CUTOFF, SPARE = 0.1, 5.0, 1.05
CLOUDS, POINTS, K = 32, 1024, 20


def water(boxes: int, atoms: int) -> tuple[np.ndarray, float]:
    """`[boxes, atoms, 3]` and the boxes' side. Molecules lie near the sites of a grid, in random order."""
    random, side, molecules = np.random.default_rng(0), (atoms / DENSITY) ** (1 / 3), -(-atoms // 3)
    across = int(np.ceil(molecules ** (1 / 3)))
    sites = random.permuted(np.tile(np.arange(across**3), (boxes, 1)), axis=1)[:, :molecules]
    oxygens = (
        np.stack(np.unravel_index(sites, (across,) * 3), -1) + random.random((*sites.shape, 3))
    ) / across
    bonds = random.normal(size=(boxes, molecules, 3, 3))
    bonds *= np.array([0, 0.96, 0.96])[:, None] / np.linalg.norm(bonds, axis=-1, keepdims=True)
    return ((side * oxygens[:, :, None] + bonds).reshape(boxes, -1, 3)[:, :atoms] % side).astype("f4"), side


def report(
    name: str, call: Callable[[], Any], memory: Any = None, steps: int = 1, kernels: bool = False
) -> None:
    found = timing.measure(call, on_gpu=jax.default_backend() == "gpu")
    line = f"  {name:34}{found['wall_s']['median'] / steps * 1e3:9.3f} ms by the wall"
    if found["device_s"]:
        busy = found["device_s"]["median"]
        if steps > 1:  # `measure` gives a long call's wall time, but each of these steps is short.
            busy = sum(own for _, own in timing._record_kernels(lambda: timing.wait(call()), 1)) / steps
        line += f"{busy * 1e3:9.3f} ms on the device"
    if memory:
        held = memory.temp_size_in_bytes + memory.output_size_in_bytes
        line += f"{held / 1e6:9.1f} MB"
    print(line, flush=True)
    if kernels:
        print(
            "   ", ", ".join(f"{name[:28]} {seconds * 1e6:.0f}" for name, seconds in found.get("kernels", []))
        )


def distinct_leaves(tree: Any) -> list[Any]:
    """XLA would copy an array that a function returns twice."""
    return list({id(leaf): leaf for leaf in jax.tree.leaves(tree)}.values())


def time_lists(boxes: int, atoms: int, kernels: bool) -> None:
    print(f"{boxes} x {atoms} atoms")
    stacked, side = water(boxes, atoms)
    positions, size = jnp.asarray(stacked.reshape(-1, 3)), boxes * atoms
    options: dict[str, Any] = {"cell": jnp.tile(side * jnp.eye(3), (boxes, 1, 1))}
    options["batch"] = jnp.arange(size) // atoms if boxes > 1 else None
    max_edges = int(SPARE * size * DENSITY * 4 / 3 * np.pi * CUTOFF**3)

    def check(sources: Any, destinations: Any) -> None:
        sources, destinations = np.asarray(sources), np.asarray(destinations)
        images = side * np.array(list(itertools.product((-1, 0, 1), repeat=3)))
        for box, atom in np.random.default_rng(0).integers((boxes, atoms), size=(8, 2)):
            apart = np.float64(stacked[box]) - stacked[box, atom]
            [near] = np.nonzero((np.abs(apart - side * np.round(apart / side)) < CUTOFF).all(1))
            distances = np.linalg.norm(apart[near, None] + images, axis=-1)
            expected = box * atoms + near[np.nonzero((distances > 0) & (distances < CUTOFF))[0]]
            np.testing.assert_array_equal(np.sort(sources[destinations == box * atoms + atom]), expected)

    def build(positions: Any, options: Any) -> Any:
        neighbors = jgs.radius_graph(positions, CUTOFF, max_edges=max_edges, **options)
        return distinct_leaves((neighbors, neighbors.graph))

    @functools.partial(jax.jit, donate_argnums=0)
    def follow(neighbors: jgs.Neighbors, path: jax.Array) -> jgs.Neighbors:
        return jax.lax.scan(lambda old, new: (old.update(new), None), neighbors, path)[0]

    built = jax.jit(build).lower(positions, options).compile()
    leaves, tree = jax.tree.flatten(
        jax.eval_shape(
            functools.partial(jgs.radius_graph, cutoff=CUTOFF, max_edges=max_edges), positions, **options
        )
    )
    state = [jax.tree.unflatten(tree, built(positions, options)[: len(leaves)])]
    check(state[0].graph.senders, state[0].graph.receivers)
    report("jgs", lambda: built(positions, options), built.memory_analysis(), kernels=kernels)

    def advance(path: jax.Array) -> jgs.Neighbors:
        state[0] = follow(state[0], path)
        return state[0]

    steps = 128 if jax.default_backend() == "gpu" else 8  # So that starting the `scan` counts for little.
    for name, move in ("builds", 1.0), ("builds nothing", 0.0):
        path = positions + move * (jnp.arange(1, steps + 1) % 2)[:, None, None]
        check(advance(path).graph.senders, state[0].graph.receivers)
        report(f"jgs, an update that {name}", functools.partial(advance, path), steps=steps)

    if importlib.util.find_spec("jax_md") and boxes == 1:  # It has no batches, and finds one image of a pair.
        from jax_md import partition, space

        lists = partition.neighbor_list(
            space.periodic(side)[0], side, CUTOFF, capacity_multiplier=SPARE, format=partition.Sparse
        )
        old = lists.allocate(positions)

        def update(old: Any, positions: Any) -> Any:
            new = old.update(positions)
            return new, jgs.prepare(new.idx, size, sorted=True)

        moved = positions.at[0, 0].add(1e-4)  # Any move makes it build, and this one needs no more room.
        updated = jax.jit(update).lower(old, moved).compile()
        new, graph = updated(old, moved)
        assert not new.did_buffer_overflow
        check(graph.senders, graph.receivers)
        report("jax-md's update, and jgs.prepare", lambda: updated(old, moved), updated.memory_analysis())

    if importlib.util.find_spec("vesin") and jax.default_backend() == "cpu":
        import vesin

        # Several boxes are quickest with a thread for each share of them.
        shares = np.array_split(stacked.astype(np.float64), min(boxes, len(os.sched_getaffinity(0))))
        finders = [
            vesin.NeighborList(cutoff=CUTOFF, full_list=True, n_threads=int(boxes > 1)) for _ in shares
        ]

        def search(read: Callable[[np.ndarray], Any], finder: Any, share: np.ndarray) -> list[Any]:
            return [read(finder.compute(box, side * np.eye(3), True, "PS", copy=False)[0]) for box in share]

        with ThreadPoolExecutor(len(shares)) as pool:

            def search_all(read: Callable[[np.ndarray], Any]) -> list[Any]:
                return list(itertools.chain(*pool.map(functools.partial(search, read), finders, shares)))

            check(*np.concatenate([pairs + box * atoms for box, pairs in enumerate(search_all(np.copy))]).T)
            report("vesin, which reuses its arrays", lambda: search_all(len))


def time_nearest(features: int, kernels: bool) -> None:
    print(f"{CLOUDS} clouds of {POINTS} points in {features} dimensions, k = {K}")
    clouds = np.random.default_rng(0).normal(size=(CLOUDS, POINTS, features)).astype(np.float32)
    distances = np.linalg.norm(np.float64(clouds[-1, :64, None]) - clouds[-1], axis=-1)

    def ours(x: jax.Array, batch: jax.Array) -> jgs.Graph:
        return jgs.knn_graph(x.reshape(-1, features), K, batch=batch)

    def top(scores: jax.Array) -> jax.Array:
        return jax.lax.top_k(jnp.where(jnp.eye(POINTS, dtype=bool), -jnp.inf, scores), K)[1]

    forms = {
        "jgs": lambda x, batch: (ours(x, batch).senders,),
        "jgs, with the edges sorted both ways": lambda x, batch: ((graph := ours(x, batch)).senders, graph),
        "top_k of a matrix product": lambda x, _: (top(2 * x @ x.mT - (x * x).sum(-1)[:, None]),),
        "top_k of differences": lambda x, _: (top(-((x[:, :, None] - x[:, None]) ** 2).sum(-1)),),
    }
    operands = jnp.asarray(clouds), jnp.arange(CLOUDS * POINTS) // POINTS
    for name, form in forms.items():
        compiled = jax.jit(form).lower(*operands).compile()
        found = np.asarray(compiled(*operands)[0]).reshape(CLOUDS, POINTS, K)[-1, :64] % POINTS
        # A product in TF32 swaps neighbours whose distances differ by little.
        slack = 2e-2 if "product" in name else 1e-5
        np.testing.assert_allclose(
            np.take_along_axis(distances, found, 1), np.sort(distances)[:, 1 : K + 1], atol=slack
        )
        report(name, functools.partial(compiled, *operands), compiled.memory_analysis(), kernels=kernels)


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument(
        "--water", nargs="*", default=["1x16384", "1x262144", "512x64"], metavar="BOXESxATOMS"
    )
    parser.add_argument("--features", nargs="*", type=int, default=[3, 64], help="of the point clouds")
    parser.add_argument(
        "--kernels", action="store_true", help="list the microseconds of each kernel on a GPU"
    )
    arguments = parser.parse_args(argv)
    print(f"{jax.devices()[0].device_kind}, JAX {jax.__version__}")
    for case in arguments.water:
        boxes, atoms = map(int, case.split("x"))
        time_lists(boxes, atoms, arguments.kernels)
    for features in arguments.features:
        time_nearest(features, arguments.kernels)


if __name__ == "__main__":
    main()
