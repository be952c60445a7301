"""The examples run, learn and compile their step once."""

import logging
import re
import runpy
from pathlib import Path

import jax
import numpy as np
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
@pytest.mark.slow
def test_node_classification(run, model):
    arguments = f"--model {model} --seeds 2 --epochs 30"
    first, second, mean = run("node_classification", "run_epoch", arguments, "test accuracy")
    assert mean == pytest.approx((first + second) / 2, abs=0.06)
    assert mean > 60  # of five classes


def test_node_classification_needs_labels(capsys):
    with pytest.raises(SystemExit):
        main_of("node_classification")(["--dataset", "star"])
    assert "lacks features, labels or a split" in capsys.readouterr().err


def test_node_classification_needs_one_split(capsys, tmp_path):
    masks = dict.fromkeys(("train_masks", "val_masks", "test_masks"), np.ones((3, 2), bool))
    np.savez(tmp_path / "g.npz", edges=[[0, 1]], features=np.eye(2), labels=[0, 1], **masks)
    with pytest.raises(SystemExit):
        main_of("node_classification")(["--dataset", str(tmp_path / "g.npz")])
    assert "has several splits" in capsys.readouterr().err


@pytest.mark.slow
def test_mesh_simulator(run):
    first, *_, last = run("mesh_simulator", "train_step", "--steps 300", "rollout error")
    assert last < min(first / 4, 0.5)


def test_jraph_aggregation(run):
    pytest.importorskip("jraph")
    assert run("jraph_aggregation", "train_step", "--steps 30", "test accuracy")[-1] > 70


@pytest.mark.slow
def test_equinox_model(run):
    pytest.importorskip("equinox")
    first, *_, last = run("equinox_model", "train_step", "--steps 40", "test accuracy")
    assert first < 50 and last > 70  # of five classes


@pytest.mark.slow
def test_orbax_checkpoints(tmp_path, capsys):
    """A run that is resumed ends exactly where one without a break does, with the same dropout."""
    main, outputs = main_of("orbax_checkpoints"), []
    for folder, steps in (("whole", 4), ("parts", 2), ("parts", 4)):
        main([str(tmp_path / folder), "--steps", str(steps), "--save-every", "2"])
        outputs.append(capsys.readouterr().out.splitlines())
    whole, first, second = outputs
    assert len(whole) == 2 and [*first, *second] == [whole[0], "restored step 2", whole[1]]


def test_from_pyg(capsys):
    pytest.importorskip("torch_geometric")
    runpy.run_path(str(EXAMPLES / "from_pyg.py"), run_name="__main__")  # PyG looks up a layer's module.
    output, difference = map(float, re.findall(r"[\d.]+", capsys.readouterr().out))
    assert difference < 1e-5 * output
