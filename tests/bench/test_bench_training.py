"""The suite `training` at a tiny size. No test looks at a time."""

import dataclasses
import importlib.util

import numpy as np
import pytest

import jgs
from bench import command, results, suites, timing
from bench.base import Workload
from bench.suites import training


@pytest.fixture
def run(monkeypatch, tmp_path):
    pytest.importorskip("flax.nnx", exc_type=ImportError)
    random = np.random.default_rng(0)
    molecules = [
        jgs.datasets.Dataset(
            edge_index=random.integers(4, size=(2, 6), dtype=np.int32),
            num_nodes=4,
            x=random.random((4, 3), np.float32),
            y=np.array([i % 2]),
        )
        for i in range(9)
    ]
    monkeypatch.setenv("JGS_DATA", str(tmp_path))
    monkeypatch.setattr(jgs.datasets, "load_graphs", lambda path: molecules)
    monkeypatch.setattr(training, "_LAYERS", 1)
    monkeypatch.setattr(timing, "_LOOP_RUNS", 1)

    def run(flags):
        code = command.main(f"--suite training --workers 0 --json {tmp_path}/out.json {flags}".split())
        document = results.read(tmp_path / "out.json")
        return code, document, {r["name"]: r["status"] for case in document["cases"] for r in case["results"]}

    return run


def test_an_epoch_is_checked_and_a_bad_peer_does_not_stop_it(run, monkeypatch):
    ours = training.CONTENDERS[0]
    added = [
        dataclasses.replace(ours, name="fails", group="jraph", build=lambda task: 1 / 0),
        dataclasses.replace(
            ours,
            name="off",
            group="jraph",
            build=lambda task: Workload(lambda: task.expected() * 1.02, tuple),
        ),
    ]
    monkeypatch.setattr(suites, "CONTENDERS", (*suites.CONTENDERS, *added))
    code, _, statuses = run("--dataset NCI109 --peers jraph")
    jraph = "ok" if importlib.util.find_spec("jraph") else "missing"
    assert code == 0 and statuses == {"jgs": "ok", "jraph": jraph, "fails": "failed", "off": "wrong"}


def test_an_epoch_in_pyg(run):
    pytest.importorskip("torch_geometric")
    assert run("--dataset NCI109 --peers pyg")[2] == dict.fromkeys(["jgs", "pyg-loader", "pyg-workers"], "ok")


def test_missing_molecules_are_listed(monkeypatch, capsys):
    monkeypatch.delenv("JGS_DATA", raising=False)
    assert command.main(["--suite", "training"]) == 1
    assert "- NCI109: Put it at tu/NCI109" in capsys.readouterr().out
