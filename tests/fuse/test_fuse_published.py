"""The ten published models of the benchmark, at a tiny size, have the same values and gradients under `fuse`.

These take minutes, and run only with `--exhaustive`. They need `bench/published/requirements.txt`.
"""

import importlib.util
import sys

import jax
import numpy as np
import programs
import pytest
from fuse_support import assert_close

import jgs
from bench import published
from bench.published.jobs import PLACES

pytestmark = pytest.mark.exhaustive

# The size and the options. A second layer is kept where it differs from the first, as in reading vectors.
TINY = {
    "MACE": (12, {"num_channels": 16, "l_max": 2, "correlation": 2, "radial_mlp_hidden": [16]}),
    "NequIP": (12, {"target_irreps": "16x0e + 16x0o + 8x1o + 8x1e", "l_max": 1, "radial_mlp_hidden": [16]}),
    "eSEN": (
        12,
        {"num_layers": 1, "sphere_channels": 16, "hidden_channels": 16, "edge_channels": 16, "num_rbf": 8},
    ),
    "ViSNet": (12, {"num_layers": 2, "num_channels": 16, "num_heads": 2, "num_rbf": 8, "l_max": 1}),
    "Nequix": (12, {"hidden_irreps": "16x0e + 8x1o", "lmax": 1, "n_layers": 3, "cutoff": 5.0}),
    "PET": (
        12,
        {"d_pet": 16, "d_node": 32, "d_head": 16, "d_feedforward": 16, "num_heads": 2, "cutoff": 5.0},
    ),
    "e3x": (12, {"features": 16, "max_degree": 1, "layers": 2}),
    **dict.fromkeys(("GNS", "EGNN", "PaiNN"), (27, {"width": 16, "layers": 2})),
}


def tiny(name):
    """The model, and the arguments of its jobs."""
    if not importlib.util.find_spec(published.MODELS[name].library):
        pytest.skip(f"{published.MODELS[name].library} is not installed")
    size, options = TINY[name]
    model = published.MODELS[name].build(size, **options)
    return model, (model.draw(), model.target, *model.inputs)


def fusing(place, backend):
    """Naming a back end makes `fuse` take graphs that are too small to gain."""
    return lambda at, function: jgs.fuse(function, backend=backend) if at == place else function


@pytest.mark.parametrize("name", published.MODELS)
def test_values_and_gradients(name):
    """In the model's main job, with `fuse` in its innermost and its outermost place."""
    (model, arguments), job = tiny(name), next(iter(published.MODELS[name].sizes))
    backend = "cpu" if jax.default_backend() == "cpu" else "pallas"
    value, gradients = jax.device_get(jax.jit(job(model, fusing(None, backend)))(*arguments))
    largest = np.array([abs(leaf).max() for leaf in jax.tree.leaves(gradients)])
    assert np.isfinite([value, *largest]).all() and np.median(largest) > 0
    for place in (PLACES[job][0], PLACES[job][-1]):
        lowered = jax.jit(job(model, fusing(place, backend))).lower(*arguments)
        programs.assert_ran(lowered.as_text(debug_info=True), backend)
        found = lowered.compile()(*arguments)
        assert_close(found[0], value, 1e-4, least=0)
        assert_close(found[1], gradients, 1e-3, least=1e-6 * largest.max())


@programs.needs_pallas
def test_a_training_step_lowers_for_cuda():
    model, arguments = tiny("PaiNN")
    step = published.training(model, fusing("model", "pallas"))
    programs.assert_ran(programs.lowered_text(step, *arguments, platform="cuda"), "pallas")


def test_nequix_keeps_its_precision_to_itself(monkeypatch):
    pytest.importorskip("nequix.model")
    for name in ("nequix", "nequix.model"):  # Only the first import sets the precision.
        monkeypatch.delitem(sys.modules, name)
    jax.config.update("jax_default_matmul_precision", "default")
    try:
        model = published.MODELS["Nequix"].build(3, hidden_irreps="2x0e", lmax=0, n_layers=1)
        assert (model.precision, jax.config.jax_default_matmul_precision) == ("highest", "default")
    finally:
        jax.config.update("jax_default_matmul_precision", "highest")
