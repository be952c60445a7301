"""Every contender of the GPU's suites, as far as a CPU can take it, on one tiny graph."""

import jax
import pytest

import jgs
from bench import graphs, suites
from bench.operations import OnGraph, _on_device
from bench.runner import Runner

PLAN = suites.plan(suites.comparisons("gpu"), "gpu")


@pytest.fixture(autouse=True)
def tiny(monkeypatch):
    monkeypatch.setattr(jgs.datasets, "load", lambda name: jgs.datasets.power_law(300, 1500, 100))
    graph = graphs.load.__wrapped__("tiny")
    monkeypatch.setattr(graphs, "load", lambda name: graph)
    yield
    _on_device.cache_clear()


def on_a_graph(entry):
    return issubclass(suites.PROBLEMS[entry.case.op], OnGraph)


@pytest.mark.slow
def test_the_shapes_that_a_worker_compiles_for_are_those_of_the_arguments():
    pytest.importorskip("flax.nnx", exc_type=ImportError)
    compiled = (entry for entry in PLAN if on_a_graph(entry) and not entry.contender.eager)
    for entry in {each.contender: each for each in compiled if each.contender.ahead}.values():
        workload = entry.build(suites.PROBLEMS[entry.case.op](entry.case))
        shapes, found = (
            jax.tree.map(lambda leaf: (leaf.shape, leaf.dtype), own)
            for own in (workload.shapes(), workload.arguments())
        )
        assert jax.tree.flatten(shapes) == jax.tree.flatten(found), entry


def test_on_a_gpu_jax_takes_the_card_last(monkeypatch):
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    entries = [entry for entry in PLAN if str(entry.case) in ("gcn, github F=128", "gcn, star F=128")]
    runner = Runner(dict.fromkeys(entries, 0), 0, print)
    runner._problems[entries[0].case].is_large = True
    ran = []
    monkeypatch.setattr(runner, "_attempt", lambda entry: ran.append((entry.case.dataset, entry.name)) or {})
    assert [record["case"]["dataset"] for record in runner.records()] == ["star", "github"]
    assert ran[4:] == [("github", name) for name in ("pyg-edges", "pyg-csr", "xla-scatter", "jgs")]
