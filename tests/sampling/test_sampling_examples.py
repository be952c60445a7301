"""The examples on sampling and on link prediction learn, and compile their step once."""

import logging
import re
import runpy
from pathlib import Path

import jax
import numpy as np
import pytest

EXAMPLES = Path(__file__).parents[2] / "examples"


def script(name):
    for module in ("flax.nnx", "tqdm"):
        pytest.importorskip(module, exc_type=ImportError)
    return runpy.run_path(str(EXAMPLES / f"{name}.py"))


# Chance is 20% of five classes, and an area of 50%.
@pytest.mark.parametrize(
    "peer", [pytest.param([], marks=pytest.mark.exhaustive), ["--pyg"]], ids=["alone", "pyg"]
)
@pytest.mark.parametrize(
    ("name", "epochs", "floor"), [("neighbor_sampling", 5, 60), ("link_prediction", 30, 60)]
)
@pytest.mark.slow
def test_an_example_learns(name, epochs, floor, peer, capsys, caplog):
    if peer:
        pytest.importorskip("torch_geometric")
    with jax.log_compiles(), caplog.at_level(logging.WARNING):
        script(name)["main"](["--dataset", "communities", "--epochs", str(epochs), *peer])
    assert sum(message.startswith("Compiling jit(train_step)") for message in caplog.messages) == 1
    scores = [float(score) for score in re.findall(r"([\d.]+) \+-", capsys.readouterr().out)]
    assert len(scores) == 1 + len(peer) and min(scores) > floor


@pytest.mark.parametrize("name", ["neighbor_sampling", "link_prediction"])
def test_an_example_needs_features(name, tmp_path, capsys):
    np.savez(tmp_path / "bare.npz", edge_index=[[0], [1]])
    with pytest.raises(SystemExit):
        script(name)["main"](["--dataset", str(tmp_path / "bare.npz")])
    assert "lacks features" in capsys.readouterr().err


def test_the_area_under_the_curve_counts_a_tie_as_half():
    z, pairs = np.array([[1.0], [2.0], [3.0]]), np.array([[0, 0, 0], [0, 1, 2]])
    assert script("link_prediction")["area_under_curve"](z, pairs[:, 1:], pairs[:, :2]) == 3.5 / 4
