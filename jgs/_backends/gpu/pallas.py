"""The GPU kernels through Pallas' Triton lowering, where this JAX has it and it knows the GPU."""

import contextlib
import functools
import importlib
import threading
import warnings
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

from jgs._backends.gpu.backend import Gpu
from jgs._backends.requirements import folding_constants, gpus, outdated_gpu
from pallas_kernels.routes.base import Launch, Route

_REMEDY = "Use backend='auto' or 'triton'."
# This is what to lower for on a machine with no GPU.
_OLDEST_GPU = "NVIDIA A100"
# `warnings.catch_warnings` changes global state.
_warnings_lock = threading.RLock()


class Pallas(Gpu):
    @property
    def route(self) -> Route:
        from pallas_kernels.routes.pallas import Pallas

        return Pallas()

    def unavailable(self, platform: str) -> str | None:
        if platform != "cuda":
            return "it needs an NVIDIA GPU. Use backend='auto', or 'pallas_interpret' to test the kernels."
        try:
            importlib.import_module("jax.experimental.pallas.triton")
        except ImportError as error:
            return f"JAX {jax.__version__} has no Pallas Triton lowering ({error}). {_REMEDY}"
        device = jax.sharding.get_abstract_mesh().abstract_device
        return outdated_gpu() or folding_constants() or _try_lowering(self, device)

    @contextlib.contextmanager
    def while_lowering(self) -> Iterator[None]:
        """Hides JAX's deprecation warning, and names a GPU to lower for on a machine that has none."""
        mesh = jax.sharding.get_abstract_mesh()
        with _warnings_lock, warnings.catch_warnings(), contextlib.ExitStack() as stack:
            warnings.filterwarnings("ignore", "The Pallas Triton backend is deprecated")
            if not gpus() and getattr(mesh.abstract_device, "platform", "cpu") == "cpu":
                gpu = jax.sharding.AbstractDevice(device_kind=_OLDEST_GPU, num_cores=None, platform="gpu")
                stack.enter_context(jax.sharding.use_abstract_mesh(mesh.update(abstract_device=gpu)))
            # Pallas asks the default device for its kind, whichever device the program is for.
            default = jax.config.jax_default_device  # type: ignore[attr-defined]
            if gpus() and getattr(default, "platform", default) == "cpu":
                stack.enter_context(jax.default_device(gpus()[0]))
            yield


@functools.cache
def _try_lowering(backend: Pallas, device: Any) -> str | None:
    """Some releases of JAX lower only for the GPUs on a list, which leaves out most RTX cards."""

    def launch_nothing() -> Any:
        launch = Launch("jgs_trial", (1,), 1, [], outputs=[jax.ShapeDtypeStruct((1,), np.int32)])
        return backend.route.run(lambda program_id, refs: None, launch)

    # The caller may be inside a `shard_map`, whose mesh and checks must not reach this trial.
    alone = jax.sharding.AbstractMesh((), (), abstract_device=device)
    try:
        with jax.sharding.use_abstract_mesh(alone), backend.while_lowering():
            mesh = jax.sharding.get_abstract_mesh().update(
                axis_sizes=(1,), axis_names=("trial",), axis_types=(jax.sharding.AxisType.Auto,)
            )
            unchecked = jax.shard_map(
                launch_nothing, mesh=mesh, in_specs=(), out_specs=jax.P(), check_vma=False
            )
            with jax.sharding.use_abstract_mesh(mesh):
                jax.jit(unchecked).trace().lower(lowering_platforms=("cuda",))
    except Exception as error:  # A lowering on its way out of JAX can fail in any way.
        return f"Pallas in JAX {jax.__version__} cannot lower for this GPU ({error}). {_REMEDY}"
    return None
