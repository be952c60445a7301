"""Runs and compiles the Triton kernels with no GPU, by standing in for `triton_call.call`.

`with interpreted():` makes `backend="triton"` work on the CPU, in Triton's interpreter. `compiled(function,
*args)` gives the machine code of each kernel that `function` launches.
"""

import contextlib
import functools
import tempfile
import threading
import types
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest

triton = pytest.importorskip("triton", reason="Triton is not installed")

import triton.language as tl  # noqa: E402
from triton.backends.compiler import GPUTarget  # noqa: E402
from triton.runtime import interpreter  # noqa: E402

from jgs._backends.gpu.triton import Triton  # noqa: E402
from pallas_kernels import runs  # noqa: E402
from pallas_kernels.routes import triton_call  # noqa: E402

CAN_INTERPRET = tuple(map(int, triton.__version__.split(".")[:2])) >= (3, 9)
needs_interpreter = pytest.mark.skipif(not CAN_INTERPRET, reason="the interpreter needs Triton 3.9")
# The interpreter takes about 50 ms for a program.
_MOST_PROGRAMS = 200

# The interpreter patches `triton.language`, and callbacks come on any thread.
_language_lock = threading.Lock()
_ran = []


@contextlib.contextmanager
def _instead_of_jax_triton(call):
    with (
        mock.patch.object(triton_call, "call", call),
        mock.patch.object(Triton, "unavailable", lambda self, platform: None),
        mock.patch.object(Triton, "target", "host"),
        jax.default_device(jax.devices("cpu")[0]),
    ):
        runs.schedule.clear_cache()
        yield
    runs.schedule.clear_cache()


@contextlib.contextmanager
def interpreted():
    """Yields a list that gets the name of each launch when it runs.

    Outputs start as garbage, and an access outside the launch's arrays is an error.
    """

    def call(kernel, launch, **constants):
        if np.prod(launch.grid) > _MOST_PROGRAMS:
            pytest.skip("too many programs for Triton's interpreter")
        name, grid, like, inputs = launch.name, launch.grid, launch.arrays, len(launch.inputs)

        # Arrays travel as bytes, since a callback's thread does not see `jax.enable_x64`.
        def on_host(*given):
            arrays = [np.array(each) for each in given]
            arrays += [
                np.full(each.size * each.dtype.itemsize, 0x7B, np.uint8) for each in like[len(given) :]
            ]
            typed = [array.view(each.dtype) for array, each in zip(arrays, like, strict=True)]
            with _language_lock, np.errstate(all="ignore"):
                _interpret(kernel, grid, typed, constants)
            _ran.append(name)
            return arrays[inputs:]

        sizes = [jax.ShapeDtypeStruct((each.size * each.dtype.itemsize,), np.uint8) for each in like[inputs:]]
        operands = [jnp.ravel(array).view(np.uint8) for array in (*launch.inputs, *launch.updated)]
        with jax.named_scope(name):
            results = jax.pure_callback(on_host, sizes, *operands)
        pairs = zip(results, like[inputs:], strict=True)
        return [result.view(each.dtype).reshape(each.shape) for result, each in pairs]

    _ran.clear()
    with _instead_of_jax_triton(call):
        yield _ran


def compiled(function, *args, capability=90):
    """A `triton.compiler.CompiledKernel` for each launch; its `.asm` has "ptx" and "cubin"."""
    kernels = []

    def call(kernel, launch, **constants):
        kernels.append(_compile(kernel, launch, constants, capability))
        return [jnp.zeros(each.shape, each.dtype) for each in launch.arrays[len(launch.inputs) :]]

    jax.clear_caches()
    with _instead_of_jax_triton(call), mock.patch.dict("jgs._backends._PREFERRED", cuda=("triton",)):
        jax.jit(function).trace(*args).lower(lowering_platforms=("cuda",))
    jax.clear_caches()
    return kernels


def _pointer_type(array):
    dtype = np.dtype(array.dtype)
    kind = "bf" if dtype == jnp.bfloat16 else {"f": "fp", "i": "i", "u": "u"}[dtype.kind]
    return f"*{kind}{8 * dtype.itemsize}"


def _compile(kernel, launch, constants, capability):
    """As jax-triton does, this takes arrays to be aligned to 16 bytes."""
    signature = dict(zip(kernel.arg_names, map(_pointer_type, launch.arrays), strict=False))
    aligned = {(place,): [["tt.divisibility", 16]] for place in range(len(signature))}
    signature |= dict.fromkeys(constants, "constexpr")
    options = {"num_warps": launch.warps, "num_stages": 1, "enable_fp_fusion": True}
    with _language_lock, tempfile.TemporaryDirectory() as cache, triton.knobs.cache.scope():
        triton.knobs.cache.dir = cache
        return triton.compile(
            triton.compiler.ASTSource(kernel, signature, constants, aligned),
            target=GPUTarget("cuda", capability, 32),
            options=options | {"ptx_version": triton_call.PTX_VERSIONS[capability]},
        )


@functools.cache
def _as_python(function):
    return interpreter.InterpretedFunction(function).rewrite()


def _as_argument(array):
    pointer = tl.str_to_ty(_pointer_type(array), None)
    return tl.tensor(interpreter.TensorHandle(np.array([array.ctypes.data], np.uint64), pointer), pointer)


def _interpret(kernel, grid, arrays, constants):
    builder = interpreter.interpreter_builder
    spans = [(array.ctypes.data, array.ctypes.data + array.nbytes) for array in arrays]

    def checked(access, mask_place):
        def check_then_access(pointers, *rest, **options):
            used = pointers.data[np.broadcast_to(rest[mask_place].data, pointers.data.shape).astype(bool)]
            if used.size and not any(start <= used.min() and used.max() < stop for start, stop in spans):
                raise IndexError(f"{kernel.__name__} reaches outside its arrays")
            return access(pointers, *rest, **options)

        return check_then_access

    def cast(source, wanted, original=builder.cast_impl):
        """The interpreter's own conversion to bfloat16 does not round as the GPU does."""
        if source.dtype.scalar == tl.bfloat16:
            source = interpreter.TensorHandle(source.data.view(jnp.bfloat16).astype(np.float32), tl.float32)
        if wanted.scalar == tl.bfloat16:
            return interpreter.TensorHandle(source.data.astype(jnp.bfloat16).view(np.uint16), tl.bfloat16)
        return original(source, wanted)

    def dot(left, right, total, precision, *rest, original=builder.create_dot):
        """The interpreter would multiply the bits of bfloat16 as integers, and keep bits that TF32 lacks."""

        def as_read(x):
            if x.dtype.scalar == tl.float32 and precision.name == "TF32":
                return interpreter.TensorHandle((x.data.view(np.int32) & -0x2000).view(np.float32), x.dtype)
            return cast(x, tl.float32) if x.dtype.scalar == tl.bfloat16 else x

        return original(as_read(left), as_read(right), total, precision, *rest)

    with (
        mock.patch.object(triton.JITFunction, "__call__", lambda self, *a, **k: _as_python(self.fn)(*a, **k)),
        mock.patch.object(builder, "create_masked_load", checked(builder.create_masked_load, 0)),
        mock.patch.object(builder, "create_masked_store", checked(builder.create_masked_store, 1)),
        mock.patch.object(builder, "cast_impl", cast),
        mock.patch.object(builder, "create_dot", dot),
    ):
        patches = interpreter._patch_lang(types.SimpleNamespace(__globals__={"tl": tl, "core": tl.core}))
        try:
            grid = (*grid, 1, 1)[:3]
            builder.set_grid_dim(*grid)
            arguments = [_as_argument(array) for array in arrays]
            for program in np.ndindex(grid):
                builder.set_grid_idx(*program)
                kernel(*arguments, **constants)
        finally:
            patches.restore()
