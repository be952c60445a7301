"""Compiles a function for a platform, or only lowers it if this machine cannot compile for that."""

import dataclasses
import functools
import importlib.util
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from jgs import _backends
from jgs._fuse.calls import FlatCall, check_callable, is_array

# The GPU that XLA compiles for where there is none, as a GpuTargetConfigProto.
_STAND_IN_GPU = "NVIDIA H100 80GB HBM3"
_STAND_IN_DEVICE = {
    "core_count": 132,
    "fpus_per_core": 128,
    "clock_rate_ghz": 1.98,
    "threads_per_warp": 32,
    "threads_per_block_limit": 1024,
    "threads_per_core_limit": 2048,
    "block_dim_limit_x": 2**31 - 1,
    "block_dim_limit_y": 2**16 - 1,
    "block_dim_limit_z": 2**16 - 1,
    "registers_per_block_limit": 2**16,
    "registers_per_core_limit": 2**16,
    "shared_memory_per_block": 48 * 2**10,
    "shared_memory_per_block_optin": 227 * 2**10,
    "shared_memory_per_core": 228 * 2**10,
    "l2_cache_size": 50 * 2**20,
    "device_memory_size": 84_978_434_048,
    "memory_bandwidth": 3_352_320_000_000,
    "cuda_compute_capability": "{ major: 9 }",
}


@dataclasses.dataclass(frozen=True)
class Program:
    platform: str
    traced: Any
    lowered: Any
    text: str  # HLO
    compiled: bool
    temp_bytes: int | None
    note: str


def build(fn: Callable[..., Any], args: Sequence[Any], platform: str | None) -> Program:
    check_callable(fn)
    if platform is None:
        return _compile(_trace(fn, args))
    platform = _backends.as_platform(platform)
    try:
        device = jax.local_devices(backend=platform)[0]
    except RuntimeError:
        return _build_without_device(fn, args, platform)

    def is_elsewhere(leaf: Any) -> bool:
        sharding = getattr(leaf, "sharding", None)
        return sharding is not None and any(each.platform != device.platform for each in sharding.device_set)

    with jax.default_device(device):
        moved = _abstract(args, jax.sharding.make_single_device_sharding(device), only=is_elsewhere)
        return _compile(_trace(fn, moved))


def _build_without_device(fn: Callable[..., Any], args: Sequence[Any], platform: str) -> Program:
    # Tracing comes first, so that an error in the user's function is not mistaken for one of the plugin.
    traced = _trace(fn, args)
    lowered = traced.lower(lowering_platforms=(platform,))
    if platform != "cuda":
        reason = f"this machine has no {platform} device."
    elif not any(importlib.util.find_spec(f"jax_cuda{version}_plugin") for version in (12, 13)):
        reason = "there is no GPU, and JAX's CUDA plugin is not installed (pip install 'jax[cuda12]')."
    else:
        try:
            return _compile_for_stand_in(fn, args)
        except (RuntimeError, ValueError) as error:
            advice = (
                "" if jax.config.values["jax_platforms"] == "cpu" else " Run Python with JAX_PLATFORMS=cpu."
            )
            reason = f"there is no GPU, and the CUDA plugin failed ({str(error).splitlines()[0]}).{advice}"
    text = lowered.as_text("hlo", debug_info=True)
    return Program(platform, traced, lowered, text, False, None, f"lowered program, not optimised: {reason}")


def _compile_for_stand_in(fn: Callable[..., Any], args: Sequence[Any]) -> Program:
    if any(
        len(getattr(getattr(leaf, "sharding", None), "device_set", ())) > 1 for leaf in jax.tree.leaves(args)
    ):
        raise ValueError("it stands in for one device, and the arguments are sharded over several")
    mesh = jax.sharding.Mesh(np.array([_stand_in_device()]), ("stand_in",))
    with jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
        program = _compile(_trace(fn, _abstract(args, jax.NamedSharding(mesh, jax.P()))), "cuda")
    return dataclasses.replace(program, note=f"optimised HLO for an {_STAND_IN_GPU}, compiled without a GPU")


@functools.cache
def _stand_in_device() -> Any:
    from jax.experimental import topologies

    fields = " ".join(f"{name}: {value}" for name, value in _STAND_IN_DEVICE.items())
    config = (
        f'gpu_device_info {{ {fields} }} platform_name: "CUDA" device_description_str: "{_STAND_IN_GPU}" '
        "dnn_version_info { major: 9 minor: 10 }"
    )
    return topologies.get_topology_desc("stand_in", "cuda", target_config=config, topology="1x1x1").devices[0]


def _trace(fn: Any, args: Sequence[Any]) -> Any:
    if callable(getattr(fn, "trace", None)) and callable(getattr(fn, "lower", None)):
        traced = fn.trace(*args)
        return getattr(traced, "traced", traced)  # Flax wraps JAX's
    call = FlatCall(fn, args, {})
    return jax.jit(call.function).trace(*call.arrays)


def _compile(traced: Any, platform: str | None = None) -> Program:
    lowered = traced.lower()
    executable = lowered.compile()
    if platform is None:
        device = executable.runtime_executable().local_devices()[0]
        platform = _backends.as_platform("gpu") if device.platform == "gpu" else device.platform
    memory = executable.memory_analysis()
    temp_bytes = None if memory is None else memory.temp_size_in_bytes
    return Program(platform, traced, lowered, executable.as_text(), True, temp_bytes, "optimised HLO")


def _abstract(args: Sequence[Any], sharding: Any, only: Callable[[Any], bool] = is_array) -> Sequence[Any]:
    def describe(leaf: Any) -> Any:
        if not only(leaf):
            return leaf
        dtype = jax.dtypes.canonicalize_dtype(leaf.dtype, allow_extended_dtype=True)
        weak_type = getattr(leaf, "weak_type", False)
        return jax.ShapeDtypeStruct(leaf.shape, dtype, sharding=sharding, weak_type=weak_type)

    return jax.tree.map(describe, args)
