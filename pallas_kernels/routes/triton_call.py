"""Compiles a Triton kernel with jax-triton, keeps the result across processes, and launches it.

jax-triton lowers a kernel to a custom call whose one attribute, the *payload*, holds the PTX and the grid.
It compiles anew in every process. So jgs lowers each kernel once on its own, saves the payload, and makes the
same custom call itself. The call passes the kernel a pointer to each operand and then to each result.
"""

import contextlib
import hashlib
import sys
import threading
import zlib
from collections.abc import Sequence
from typing import Any
from unittest import mock

import jax
import jaxlib
import triton
from jax import Array

from pallas_kernels import cache
from pallas_kernels.routes.base import Launch

# This is what to compile for on a machine with no GPU: an H100.
_DEFAULT_CAPABILITY = 90
# JAX assembles the PTX with its own `ptxas`, which can be older than the one that Triton brings and writes
# for. So jgs asks for the oldest PTX that knows the GPU, from that of CUDA 12.6 on, which JAX needs anyway.
PTX_VERSIONS = {80: 85, 86: 85, 87: 85, 89: 85, 90: 85, 100: 87, 103: 88, 110: 90, 120: 87, 121: 88}


def call(kernel: Any, launch: Launch, **constants: Any) -> Sequence[Array]:
    """Runs a `triton.jit` function, and returns the updated arrays or the outputs.

    Its parameters are a pointer for each of `launch.arrays`, and then the `constants`.
    """
    import jax_triton

    capability = compute_capability()
    versions = jax.__version__, jaxlib.__version__, triton.__version__, jax_triton.__version__
    options = launch.arrays, launch.grid, launch.warps, constants, capability, PTX_VERSIONS.get(capability)
    file_name = (
        f"{launch.name}-{hashlib.sha256(repr((kernel.cache_key, versions, options)).encode()).hexdigest()}"
    )
    try:
        zlib.decompress(payload := cache.read(file_name))
    except zlib.error:  # The file is missing or damaged.
        cache.write(file_name, payload := _compile(kernel, launch, constants, capability))

    # The kernel takes an updated array once, as an operand. Its result's pointer lies past the parameters.
    results = launch.arrays[len(launch.inputs) :]
    aliases = {len(launch.inputs) + index: index for index in range(len(launch.updated))}
    if jax_triton.__version_info__ < (0, 4):
        legacy: dict[str, Any] = {"custom_call_api_version": 2, "legacy_backend_config": payload}
        target, attributes = "triton_kernel_call", {}
    else:
        legacy, target, attributes = {}, jax_triton.CUSTOM_CALL_TARGET_NAME, {"opaque": payload}
    with jax.named_scope(launch.name):
        custom_call = jax.ffi.ffi_call(target, results, input_output_aliases=aliases, **legacy)
        return custom_call(*launch.inputs, *launch.updated, **attributes)


def compute_capability() -> int:
    gpus = [device for device in jax.local_devices() if device.platform == "gpu"]
    return round(10 * float(gpus[0].compute_capability)) if gpus else _DEFAULT_CAPABILITY


class _WithoutTorch:
    """An import hook that hides PyTorch from the thread that made it, unless it is imported already.

    Triton imports PyTorch wherever it is installed, which takes seconds, and does just as well without it.
    """

    def __init__(self) -> None:
        self._thread = threading.get_ident()

    def find_spec(self, name: str, *_: Any) -> None:
        if name == "torch" and threading.get_ident() == self._thread:
            raise ModuleNotFoundError(name)


def _compile(kernel: Any, launch: Launch, constants: dict[str, Any], capability: int) -> bytes:
    """The payload. It does not say which pointers are results, so the last one stands for them all."""
    import jax_triton

    *operands, result = launch.arrays
    ptx_version = PTX_VERSIONS.get(capability)
    options = constants | {"grid": launch.grid, "name": launch.name, "compute_capability": capability}
    options |= {"kernel": kernel, "num_warps": launch.warps, "num_stages": 1}
    with contextlib.ExitStack() as stack:
        stack.enter_context(jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), ())))
        sys.meta_path.insert(0, finder := _WithoutTorch())
        stack.callback(sys.meta_path.remove, finder)
        if jax_triton.__version_info__ >= (0, 4):
            # Multiplications and additions fuse as in 0.3. Triton's own default changes in 3.10.
            options |= {
                "out_type": result,
                "backend_options": {"ptx_version": ptx_version, "enable_fp_fusion": True},
            }
        else:
            options |= {"out_shape": result}
            if ptx_version:  # This release has no way to pass the option on.
                chooser = "triton.backends.nvidia.compiler.ptx_get_version"
                stack.enter_context(mock.patch(chooser, return_value=ptx_version))
        # `keep_unused` skips the removal of dead code, where jax-triton 0.4.1's rule fails on JAX 0.12.
        function = jax.jit(lambda *arrays: jax_triton.triton_call(*arrays, **options), keep_unused=True)
        traced = function.trace(*operands)
        module: Any = traced.lower(lowering_platforms=("cuda",)).compiler_ir()
    [main] = module.body.operations
    [attributes] = [op.attributes for op in main.entry_block if op.operation.name == "stablehlo.custom_call"]
    if "mhlo.backend_config" in attributes:
        return attributes["mhlo.backend_config"]["opaque"].value_bytes
    return attributes["backend_config"].value_bytes
