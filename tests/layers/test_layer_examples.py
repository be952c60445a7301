"""The examples run, learn and compile their step once."""

import logging
import re
import runpy
from pathlib import Path

import jax
import pytest

EXAMPLES = Path(__file__).parents[2] / "examples"


def main_of(name):
    return runpy.run_path(str(EXAMPLES / f"{name}.py"))["main"]


@pytest.fixture
def run(capsys, caplog):
    def run(name, step, arguments, pattern):
        """The numbers that follow `pattern` in the output."""
        with jax.log_compiles(), caplog.at_level(logging.WARNING):
            main_of(name)(arguments.split())
        assert sum(message.startswith(f"Compiling jit({step})") for message in caplog.messages) == 1
        return [float(number) for number in re.findall(pattern + r" ([\d.]+)", capsys.readouterr().out)]

    return run


@pytest.mark.parametrize("model", ["gcn", "sage", "gat", "appnp"])
def test_node_classification(run, model):
    arguments = f"--model {model} --seeds 2 --epochs 30"
    first, second, mean = run("node_classification", "run_epoch", arguments, "test accuracy")
    assert mean == pytest.approx((first + second) / 2, abs=0.06)
    assert mean > 60  # of five classes


def test_node_classification_needs_labels(capsys):
    with pytest.raises(SystemExit):
        main_of("node_classification")(["--dataset", "star"])
    assert "lacks features, labels or a split" in capsys.readouterr().err


def test_molecule_forces(run):
    first, *_, last = run("molecule_forces", "train_step", "--steps 100", "force error")
    assert last < first / 2


def test_mesh_simulator(run):
    first, *_, last = run("mesh_simulator", "train_step", "--steps 300", "rollout error")
    assert last < min(first / 4, 0.5)


def test_jraph_aggregation(run):
    pytest.importorskip("jraph")
    assert run("jraph_aggregation", "train_step", "--steps 30", "test accuracy")[-1] > 70
