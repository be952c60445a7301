"""The suites of the scatter family at a tiny size, and the kernels that only the benchmark has."""

import importlib

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

import jgs
from bench import command, results, suites, sweeps
from bench.cases import Case
from bench.contenders import atomics
from bench.operations import Sorted
from bench.runner import Runner
from bench.suites import arrays


@pytest.fixture
def rig():
    return importlib.import_module("triton_rig")


@pytest.mark.slow
def test_the_study_runs_and_is_reported_and_drawn(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(sweeps, "EDGES", 2048)
    path = tmp_path / "results.json"
    flags = f"--suite atomics --dataset degree-16-hub-1024 --peers atomic-xla --workers 0 --json {path}"
    assert command.main(flags.split()) == 0
    records = results.read(path)["cases"]
    assert len(records) == 4
    for record in records:
        assert [result["name"] for result in results.timed(record)] == ["jgs", "atomic-xla"]
        assert results.named(record)["run_to_run"] == 0
    assert command.main(["--report", str(path)]) == 0
    assert "Differences between runs" in capsys.readouterr().out
    pytest.importorskip("matplotlib")
    assert command.main(["--plot", str(path)]) == 0
    drawn = sorted(chart.name for chart in tmp_path.glob("*.png"))
    assert drawn == ["results-atomics-backward.png", "results-atomics-forward.png"]


def test_the_array_cases_are_checked(monkeypatch):
    small = {
        Case("scatter_add", "tiny", 2): ((5, 2), (30,)),
        Case("scatter", "tiny", 2): ((5, 2), (30,)),
        Case("bincount", "tiny", 1, dtype="int32"): ((5, 1), (30,)),
        Case("take_along_axis", "tiny", 4): ((3, 4, 4), (3, 4, 4)),
    }
    monkeypatch.setattr(arrays, "SHAPES", small)

    def statuses():
        runner = Runner(
            {entry: 0 for case in small for entry in suites.entries(case, "cpu", ["xla"], ())}, 0, print
        )
        return [result["status"] for record in runner.records() for result in record["results"]]

    assert statuses() == ["ok"] * 4
    monkeypatch.setattr(jgs, "take_along_axis", lambda x, indices, **options: x)
    assert statuses() == ["ok"] * 3 + ["wrong"]


def test_every_contender_is_in_a_gpu_suite():
    chosen = [each for each in suites.comparisons("gpu") if each.suite in ("scatter", "atomics", "arrays")]
    assert {entry.contender for entry in suites.plan(chosen, "gpu")} >= {
        *atomics.CONTENDERS,
        *arrays.CONTENDERS,
    }


@pytest.mark.parametrize("name", ["csr_row", "csr_rows", "edge_chunks"])
def test_a_kernel_compiles_and_sums(name, rig):
    kernel = getattr(importlib.import_module("bench.contenders.kernels"), name)
    rng = np.random.default_rng(0)
    degree = np.array([0, 3, 70, 1, 0, 2, 20, 5, 0])
    destinations = np.repeat(np.arange(len(degree), dtype=np.int32), degree)
    sources = rng.integers(len(degree), size=len(destinations), dtype=np.int32)
    x = rng.normal(size=(len(degree), 36)).astype(np.float32)
    expected = np.zeros(x.shape)
    np.add.at(expected, destinations, x[sources])
    arguments = Sorted(sources, destinations, np.append(0, degree.cumsum()).astype(np.int32)), x

    [built] = rig.compiled(kernel, *arguments)
    assert ("tt.atomic_rmw" in built.asm["ttgir"]) == (name == "edge_chunks")
    if jax.default_backend() == "gpu":
        assert_allclose(jax.jit(kernel)(*arguments), expected, atol=1e-4)
    elif rig.CAN_INTERPRET:
        with rig.interpreted():
            assert_allclose(jax.jit(kernel)(*arguments), expected, atol=1e-4)


def test_the_report_on_gathers(rig, monkeypatch):
    monkeypatch.setattr(arrays, "TILE_SIDES", (32,))
    table = importlib.import_module("bench.gather_ptx").table()
    assert table.count("warp shuffles") == 2
