"""LagrangeBench's simulators, on particles in a periodic box like that of its 3-D Taylor-Green vortex."""

import importlib
import importlib.util
import sys
import types
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from bench.published.jobs import Model
from bench.published.systems import in_32_bits, made_up_vectors, pairs, shaken_grid

_RADIUS = 1.5  # in mean distances between particles
_HISTORY = 5  # earlier velocities


def _import(model: str) -> Any:
    """Passes over the packages' `__init__`, which import the trainer and all that it needs."""
    for name in ("lagrangebench", "lagrangebench.models"):
        if name not in sys.modules and (spec := importlib.util.find_spec(name)):
            sys.modules[name] = importlib.util.module_from_spec(spec)
    # Its `utils` imports PyTorch to seed the loader, and names one class of it.
    stand_in: Any = types.SimpleNamespace(Generator=object)
    sys.modules.setdefault("torch", stand_in)
    try:
        importlib.import_module("lagrangebench.utils")
    finally:
        if sys.modules["torch"] is stand_in:
            del sys.modules["torch"]
    return importlib.import_module(f"lagrangebench.models.{model}")


def _simulator(size: int, network: Callable[[], Any]) -> Model:
    """As in jax-md's lists, the senders ascend, and a quarter more edges point past the particles."""
    import haiku

    positions, radius = shaken_grid(size, 0.2), _RADIUS / size ** (1 / 3)
    edges = pairs(positions, radius, box=1, loops=True)
    senders, receivers = np.pad(edges, [(0, 0), (0, edges.shape[1] // 4)], constant_values=size)
    apart = positions.take(receivers, 0, mode="clip") - positions.take(senders, 0, mode="clip")
    apart = (apart - apart.round()) / radius
    velocities = np.random.default_rng(0).normal(size=(size, _HISTORY, 3))
    features = {
        "abs_pos": positions[:, None].repeat(_HISTORY + 1, 1),
        "vel_hist": velocities.reshape(size, -1),
        "vel_mag": np.linalg.norm(velocities, axis=-1),
        "rel_disp": apart,
        "rel_dist": np.linalg.norm(apart, axis=-1, keepdims=True),
        "senders": senders,
        "receivers": receivers,
    }
    sample = in_32_bits((features, np.zeros(size, int)))  # All particles are fluid.
    module = haiku.transform_with_state(lambda sample: network()(sample)["acc"].reshape(size, 3))

    def apply(parameters: Any, sample: Any) -> jax.Array:
        return module.apply(parameters, {}, None, sample)[0]

    return Model(apply, lambda *given: module.init(*given)[0], (sample,), made_up_vectors(size), edges[1])


def gns(size: int, width: int, layers: int) -> Model:
    kind = _import("gns").GNS
    return _simulator(size, lambda: kind(3, width, 2, layers, 16))


def egnn(size: int, width: int, layers: int) -> Model:
    from jax_sph.jax_md import space

    kind = _import("egnn").EGNN
    displacement, shift = map(jax.vmap, space.periodic(jnp.ones(3)))
    scales = {name: {"mean": 0.0, "std": 1e-3} for name in ("velocity", "acceleration")}
    return _simulator(
        size, lambda: kind(width, 1, 0.01, _HISTORY, displacement, shift, scales, num_mp_steps=layers)
    )


def painn(size: int, width: int, layers: int) -> Model:
    module = _import("painn")

    def network() -> Any:
        basis, cutoff = module.gaussian_rbf(20, _RADIUS, trainable=True), module.cosine_cutoff(_RADIUS)
        return module.PaiNN(width, 1, layers, basis, cutoff, _HISTORY)

    return _simulator(size, network)
