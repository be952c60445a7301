"""The examples on sampling, link prediction and recommending learn, and compile their step once."""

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


@pytest.mark.slow
def test_the_recommender_learns_from_a_file(tmp_path, capsys):
    users, items = np.random.default_rng(0).integers([[300], [20]], size=(2, 3000))
    # There are 10 genres of 20 items. Users and items are both numbered from 0, and are not the same nodes.
    rows = (f"{user},{user % 10 * 20 + item},5\n" for user, item in zip(users, items, strict=True))
    (tmp_path / "ratings.csv").write_text("userId,movieId,rating\n" + "".join(rows))
    script("recommender")["main"]([str(tmp_path / "ratings.csv"), "--epochs", "8"])
    sizes, *lines = capsys.readouterr().out.splitlines()
    learned, popular = (float(line.split()[-1]) for line in lines)
    assert sizes.startswith("300 users, 200 items") and learned > 0.6 and popular < 0.2


def test_recall_leaves_out_the_training_items():
    users, items = np.ones((3, 1)), -np.arange(30.0)[:, None]
    train, test = np.array([[0], [0]]), np.array([[0, 0, 1], [20, 21, 20]])
    assert script("recommender")["recall"](users, items, train, test) == (1 / 2 + 0) / 2
