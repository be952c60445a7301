"""`DataLoader`, and `collate` in other loaders."""

import gc
import logging
import multiprocessing
import os
import re
import runpy
import subprocess
import sys
import threading
from pathlib import Path
from unittest import mock

import jax
import numpy as np
import pytest
import small_graphs
from jax.sharding import PartitionSpec
from numpy.testing import assert_allclose

import jgs
from jgs._graph.host import prepare_on_host
from jgs.loader import DataLoader, _collate

GRAPHS = small_graphs.make(50)
EXAMPLE = Path(__file__).parents[2] / "examples" / "graph_classification.py"


def positions(batches):
    return [batch.y[batch.graph_mask].tolist() for batch in batches]


def shape(batch):
    return len(batch.node_mask), len(batch.edge_mask), batch.num_graphs


def pooled_messages(batch):
    products = jgs.gather_segment_reduce(batch.x, batch.graph) * batch.x
    return jgs.segment_sum(products, batch.batch, batch.num_graphs, indices_are_sorted=True)


@pytest.fixture
def tu():
    if not os.environ.get("JGS_DATA"):
        pytest.skip("JGS_DATA is unset, so there is no real data")
    return Path(os.environ["JGS_DATA"], "tu")


@pytest.mark.parametrize("max_shapes", [1, 3])
@pytest.mark.parametrize("drop_last", [False, True])
def test_passes(max_shapes, drop_last):
    loader = DataLoader(GRAPHS, 16, shuffle=True, drop_last=drop_last, max_shapes=max_shapes)
    passes = [list(loader) for _ in range(150)]  # Enough that some shuffles do not fit the shapes.
    for batches in map(positions, passes):
        assert list(map(len, batches)) == [16, 16, 16, 2][: 3 if drop_last else 4] and len(batches) == len(
            loader
        )
        assert len(set(np.concatenate(batches))) == (48 if drop_last else 50)
    assert len({str(positions(batches)) for batches in passes}) == 150
    assert len({shape(batch) for batches in passes for batch in batches}) == max_shapes


def test_short_collections():
    assert positions(DataLoader(GRAPHS[:5], 2)) == [[0, 1], [2, 3], [4]]
    assert positions(DataLoader(GRAPHS[:2], 9)) == [[0, 1]]
    for loader in (DataLoader([], 2, shuffle=True), DataLoader(GRAPHS[:2], 9, drop_last=True)):
        assert len(loader) == 0 and list(loader) == []


def test_a_step_is_right_and_is_traced_once_for_each_shape():
    traced = []
    step = jax.jit(lambda batch: traced.append(shape(batch)) or pooled_messages(batch))
    loader = DataLoader(GRAPHS, 8, shuffle=True, max_shapes=2)
    for batch in [*loader, *loader, *loader]:
        wanted = [small_graphs.pooled_messages(GRAPHS[i]) for i in batch.y[batch.graph_mask]]
        assert_allclose(np.asarray(step(batch))[batch.graph_mask], wanted, atol=1e-4)
    assert len(traced) == 2


def test_stacked_batches():
    devices = jax.devices("cpu")[:2]
    batches = list(DataLoader(GRAPHS, 25, max_shapes=1))
    stacked = jax.tree.map(lambda *leaves: np.stack(leaves), *batches)
    mesh, spec = jax.sharding.Mesh(devices, "data"), PartitionSpec("data")
    mapped = jax.shard_map(jax.vmap(pooled_messages), mesh=mesh, in_specs=spec, out_specs=spec)
    for function in (jax.vmap(pooled_messages), mapped):
        got = np.asarray(jax.jit(function)(stacked)).reshape(50, 3)
        assert_allclose(got, list(map(small_graphs.pooled_messages, GRAPHS)), atol=1e-4)


def test_the_order_is_seeded_and_resumable():
    first, same, other = (DataLoader(GRAPHS, 8, shuffle=True, seed=seed) for seed in (1, 1, 2))
    passes = [positions(first) for _ in range(3)]
    assert positions(other) not in passes
    assert positions(same.epoch(1, start=4)) == passes[1][4:]
    assert positions(same) == passes[2]
    with pytest.raises(ValueError, match="a pass has 7 batches"):
        same.epoch(0, 8)


@pytest.mark.parametrize("options", [{"batch_size": 0}, {"max_shapes": 0}, {"seed": -1}, {"seed": None}])
def test_faulty_arguments(options):
    with pytest.raises(ValueError, match=f"{next(iter(options))} must be"):
        DataLoader(GRAPHS, **{"batch_size": 2} | options)


def padding(loader, passes):
    """The shares of node rows and of edge rows that are padding."""
    masks = [(batch.node_mask, batch.edge_mask) for _ in range(passes) for batch in loader]
    return [1 - np.concatenate(each).mean() for each in zip(*masks, strict=True)]


def test_a_huge_graph_inflates_only_its_own_batch():
    huge = {
        "x": np.ones((9000, 3)),
        "edge_index": np.zeros((2, 9), int),
        "edge_attr": np.ones((9, 2)),
        "y": 0,
    }
    loader = DataLoader([*small_graphs.make(600), huge], 32, shuffle=True)
    sizes = np.sort([[len(batch.x) for batch in loader] for _ in range(3)])
    assert (sizes[:, -1] > 9000).all() and np.median(sizes) < 160 and (sizes[:, :-1] > 250).sum() <= 1


def test_padding_on_nci109(tu):
    assert max(padding(DataLoader(jgs.datasets.load_graphs(tu / "NCI109"), 128, shuffle=True), 5)) < 0.05


@pytest.fixture
def held_up(monkeypatch):
    """Holds the loader's threads in their first batch until the event is set. The list gets the threads."""
    threads, arrived, released = [], threading.Event(), threading.Event()
    prepare = _collate.prepare_on_host

    def waiting(*arguments):
        if threading.current_thread().name == "jgs-loader":
            threads.append(threading.current_thread())
            arrived.set()
            assert released.wait(60)
        return prepare(*arguments)

    def start(batches):
        next(batches)
        assert arrived.wait(60)
        return threads[0], released

    monkeypatch.setattr(_collate, "prepare_on_host", waiting)
    yield start
    released.set()


@pytest.mark.parametrize("wrap", [iter, lambda loader: (yield from loader)], ids=["plain", "in a generator"])
@pytest.mark.slow
def test_the_collector_does_not_wait_for_the_thread(held_up, wrap):
    cycle = [wrap(DataLoader(GRAPHS, 2))]
    cycle.append(cycle)
    thread, released = held_up(cycle[0])
    del cycle
    gc.collect()
    assert thread.is_alive()
    released.set()
    thread.join(60)
    assert not thread.is_alive()


def test_a_pass_that_rests_has_no_thread(held_up):
    batches = iter(DataLoader(GRAPHS, 2))
    thread, released = held_up(batches)
    released.set()
    thread.join(60)
    assert not thread.is_alive()
    assert positions(batches) == np.arange(2, 50).reshape(-1, 2).tolist()


def test_an_interrupted_pass_goes_on_where_it_was():
    batches = iter(DataLoader(GRAPHS, 2))
    next(batches)
    with mock.patch("threading.Thread.join", side_effect=KeyboardInterrupt), pytest.raises(KeyboardInterrupt):
        next(batches)
    assert positions(batches) == np.arange(2, 50).reshape(-1, 2).tolist()


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_process_finishes_the_pass(held_up):
    batches, wanted = iter(DataLoader(GRAPHS, 2)), np.arange(2, 50).reshape(-1, 2).tolist()
    _, released = held_up(batches)

    def finish():
        _collate.prepare_on_host = prepare_on_host
        assert positions(batches) == wanted

    child = multiprocessing.get_context("fork").Process(target=finish, daemon=True)
    child.start()
    child.join(60)
    released.set()
    assert child.exitcode == 0 and positions(batches) == wanted


def test_an_error_in_the_thread_reaches_the_caller(monkeypatch):
    batches = iter(DataLoader(GRAPHS, 2))
    next(batches)
    monkeypatch.setattr(_collate, "prepare_on_host", mock.Mock(side_effect=MemoryError("no room")))
    with pytest.raises(MemoryError, match="no room"):
        list(batches)


WORKERS = """
import functools, jax, numpy as np, small_graphs, jgs.loader

graphs = small_graphs.make(12)
collate = functools.partial(jgs.loader.collate, num_nodes=40, num_edges=100)
if __name__ == "__main__":
    {}
    jax.config.update("jax_platforms", "none")  # Any computation would now fail.
    for start, batch in zip((0, 4, 8), batches, strict=True):
        wanted = collate(graphs[start : start + 4])
        jax.tree.map(np.testing.assert_array_equal, (batch, batch.graph), (wanted, wanted.graph))
    unfinished = iter(jgs.loader.DataLoader(graphs, 1))  # It must not disturb the exit.
    next(unfinished)
"""
IN_WORKERS = {
    "torch": "import torch\n    "
    "batches = torch.utils.data.DataLoader(graphs, 4, collate_fn=collate, num_workers=2)",
    "grain": "import grain; batches = grain.MapDataset.source(graphs).batch(4, batch_fn=collate)"
    ".to_iter_dataset().mp_prefetch(grain.MultiprocessingOptions(num_workers=1))",
}


@pytest.mark.slow
@pytest.mark.parametrize("library", IN_WORKERS)
def test_collate_in_worker_processes(library, tmp_path):
    pytest.importorskip(library)
    script = tmp_path / "workers.py"
    script.write_text(WORKERS.format(IN_WORKERS[library]))
    path = os.pathsep.join([str(Path(__file__).parent), os.environ.get("PYTHONPATH", "")]).rstrip(os.pathsep)
    result = subprocess.run(
        [sys.executable, script],
        env=os.environ | {"PYTHONPATH": path},
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert result.returncode == 0 and "_loader.py" not in result.stderr, result.stderr


@pytest.mark.parametrize("peer", [[], ["--pyg"]], ids=["alone", "pyg"])
@pytest.mark.slow
def test_the_example_learns(peer, tmp_path, capsys, caplog):
    for module in ("flax.nnx", "tqdm", *(["torch_geometric"] if peer else [])):
        pytest.importorskip(module, exc_type=ImportError)
    # Two nodes with different labels, which are joined in the graphs of one class.
    files = {
        "A": [f"{4 * i + a}, {4 * i + b}" for i in range(20) for a, b in ((1, 2), (2, 1))],
        "graph_indicator": np.arange(1, 41).repeat(2),
        "node_labels": [0, 1] * 40,
        "graph_labels": [1, -1] * 20,
    }
    for name, rows in files.items():
        (tmp_path / f"PAIRS_{name}.txt").write_text("\n".join(map(str, rows)))
    with jax.log_compiles(), caplog.at_level(logging.WARNING):
        runpy.run_path(str(EXAMPLE))["main"]([str(tmp_path), "--epochs", "40", *peer])
    assert sum(message.startswith("Compiling jit(train_step)") for message in caplog.messages) == 1
    assert re.findall(r"test accuracy ([\d.]+)", capsys.readouterr().out) == ["100.0"] * (1 + len(peer))
