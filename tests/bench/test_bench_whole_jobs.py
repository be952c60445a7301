"""The suites `neighbors`, `relations` and `large` at a tiny size: they run, and notice a wrong result."""

import dataclasses

import pytest

import jgs
from bench import suites, timing
from bench.cases import Case
from bench.runner import Runner
from bench.suites import large_graphs, relations

pytestmark = pytest.mark.exhaustive
LAYER = dataclasses.replace(relations.LAYER, feature=32)


@pytest.fixture(autouse=True)
def tiny(monkeypatch):
    pytest.importorskip("flax.nnx", exc_type=ImportError)
    monkeypatch.setattr(relations, "SIZES", {"nodes": 50, "edges": 200, "relations": 40, "blocks": 2})
    monkeypatch.setattr(large_graphs, "_SAGE_STEPS", 1)
    monkeypatch.setattr(timing, "_LOOP_RUNS", 1)


def statuses(case):
    entries = [each for each in suites.entries(case, "cpu", ["auto"], None) if each.name != "torch-captured"]
    [record] = Runner(dict.fromkeys(entries, 0), 0, print).records()
    return {each["name"]: each["status"] for each in record["results"] if each["status"] != "missing"}


@pytest.mark.parametrize(
    "case",
    [
        Case("radius_graph", "2 x 64 atoms", 3),
        Case("idle_update", "2 x 64 atoms", 3),
        Case("knn_graph", "1 clouds", 3),
        LAYER,
        Case("hgt", "0.02% of mag-like", 64),
        Case("sage_step", "arxiv-like", 128),
    ],
    ids=str,
)
def test_every_contender_is_right(case):
    if case.op == "hgt":
        pytest.importorskip("torch_geometric")
    found = statuses(case)
    assert "jgs" in found and set(found.values()) == {"ok"}, found


def test_a_list_that_lacks_edges_is_wrong(monkeypatch):
    search = jgs.radius_graph
    monkeypatch.setattr(jgs, "radius_graph", lambda positions, cutoff, **rest: search(positions, 4, **rest))
    assert statuses(Case("radius_graph", "2 x 64 atoms", 3))["jgs"] == "wrong"


def test_a_gradient_that_is_off_by_a_hundredth_is_wrong(monkeypatch):
    exact = relations._gradients
    monkeypatch.setattr(relations, "_gradients", lambda problem: [1.01 * each for each in exact(problem)])
    assert statuses(LAYER)["jgs"] == "wrong"
