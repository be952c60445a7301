"""Runs and compiles the Triton kernels with no GPU, by standing in for jax-triton.

`with interpreted():` makes `backend="triton"` work on the CPU. `compiled(function, *args)` gives the sm_90
build of each kernel that `function` launches. Both also work on code that calls `launch` directly.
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

from pallas_kernels.triton import launch  # noqa: E402

CAN_INTERPRET = tuple(map(int, triton.__version__.split(".")[:2])) >= (3, 9)
needs_interpreter = pytest.mark.skipif(not CAN_INTERPRET, reason="the interpreter needs Triton 3.9")

# The interpreter patches `triton.language`, and callbacks come on any thread.
_language_lock = threading.Lock()


@contextlib.contextmanager
def _instead_of_jax_triton(run):
    with contextlib.ExitStack() as stack:
        stack.enter_context(mock.patch.object(launch, "_run", run))
        stack.enter_context(mock.patch("jgs._backends.triton.unavailable", lambda platform: None))
        stack.enter_context(jax.default_device(jax.devices("cpu")[0]))
        jax.clear_caches()
        stack.callback(jax.clear_caches)
        yield


@contextlib.contextmanager
def interpreted():
    """Yields a list that gets the name of each launch when it runs.

    Outputs start as garbage, and an access outside the launch's arrays is an error.
    """
    ran = []

    def run(call, args):
        places = [place for place, arg in enumerate(args) if not isinstance(arg, int)]

        def on_host(*arrays):
            given = dict(enumerate(args)) | {
                place: np.array(as_bytes).view(args_types[place])
                for place, as_bytes in zip(places, arrays, strict=True)
            }
            outputs = [np.full(out.size * out.dtype.itemsize, 0x7B, np.uint8) for out in call.outputs]
            outputs = [array.view(out.dtype) for array, out in zip(outputs, call.outputs, strict=True)]
            for place, output in call.aliases.items():
                outputs[output], given[place] = given[place], launch.ABSENT
            with _language_lock, np.errstate(all="ignore"):
                _interpret(call, [*given.values(), *outputs])
            ran.append(call.name)
            return [array.view(np.uint8) for array in outputs]

        # As bytes, since a callback's thread does not see `jax.enable_x64` and would narrow 64-bit types.
        args_types = {place: args[place].dtype for place in places}
        sizes = [jax.ShapeDtypeStruct((out.size * out.dtype.itemsize,), np.uint8) for out in call.outputs]
        results = jax.pure_callback(on_host, sizes, *(jnp.ravel(args[at]).view(np.uint8) for at in places))
        return [
            result.view(out.dtype).reshape(out.shape)
            for result, out in zip(results, call.outputs, strict=True)
        ]

    with _instead_of_jax_triton(run):
        yield ran


def compiled(function, *args):
    """A `triton.compiler.CompiledKernel` for each launch; its `.asm` has "ptx" and "cubin"."""
    kernels = []

    def run(call, args):
        kernels.append(_compile(call, args))
        return [jnp.zeros(out.shape, out.dtype) for out in call.outputs]

    with _instead_of_jax_triton(run):
        jax.jit(function).lower(*args)
    return kernels


def _type_name(arg):
    if isinstance(arg, int):
        return "constexpr" if arg == 1 else triton.runtime.jit.mangle_type(arg)
    dtype = np.dtype(arg.dtype)
    kind = "bf" if dtype == jnp.bfloat16 else {"f": "fp", "i": "i", "u": "u"}[dtype.kind]
    return f"*{kind}{8 * dtype.itemsize}"


def _compile(call, args):
    """Specialises as jax-triton does: arrays are aligned to 16 bytes, and of integers only 1 is known."""
    signature = dict(zip(call.kernel.arg_names, map(_type_name, [*args, *call.outputs]), strict=False))
    aligned = {
        (place,): [["tt.divisibility", 16]] for place, kind in enumerate(signature.values()) if "*" in kind
    }
    constants = {name: 1 for name, kind in signature.items() if kind == "constexpr"} | dict(call.constexprs)
    signature |= dict.fromkeys(constants, "constexpr")
    with _language_lock, tempfile.TemporaryDirectory() as cache, triton.knobs.cache.scope():
        triton.knobs.cache.dir = cache
        return triton.compile(
            triton.compiler.ASTSource(call.kernel, signature, constants, aligned),
            target=GPUTarget("cuda", 90, 32),
            options={"num_warps": call.num_warps, "num_stages": 1, "enable_fp_fusion": True},
        )


@functools.cache
def _as_python(function):
    return interpreter.InterpretedFunction(function).rewrite()


def _as_argument(arg):
    if isinstance(arg, int):
        return tl.constexpr(1) if arg == 1 else interpreter._implicit_cvt(arg)
    pointer = tl.str_to_ty(_type_name(arg), None)
    return tl.tensor(interpreter.TensorHandle(np.array([arg.ctypes.data], np.uint64), pointer), pointer)


def _interpret(call, args):
    builder = interpreter.interpreter_builder
    spans = [(arg.ctypes.data, arg.ctypes.data + arg.nbytes) for arg in args if not isinstance(arg, int)]

    def checked(access, mask_place):
        def check_then_access(pointers, *rest, **options):
            used = pointers.data[np.broadcast_to(rest[mask_place].data, pointers.data.shape).astype(bool)]
            if used.size and not any(start <= used.min() and used.max() < stop for start, stop in spans):
                raise IndexError(f"{call.name} reaches outside its arrays")
            return access(pointers, *rest, **options)

        return check_then_access

    def cast(source, wanted, original=builder.cast_impl):
        """The interpreter's own conversion to bfloat16 does not round as the GPU does."""
        if source.dtype.scalar == tl.bfloat16:
            source = interpreter.TensorHandle(source.data.view(jnp.bfloat16).astype(np.float32), tl.float32)
        if wanted.scalar == tl.bfloat16:
            return interpreter.TensorHandle(source.data.astype(jnp.bfloat16).view(np.uint16), tl.bfloat16)
        return original(source, wanted)

    with (
        mock.patch.object(triton.JITFunction, "__call__", lambda self, *a, **k: _as_python(self.fn)(*a, **k)),
        mock.patch.object(builder, "create_masked_load", checked(builder.create_masked_load, 0)),
        mock.patch.object(builder, "create_masked_store", checked(builder.create_masked_store, 1)),
        mock.patch.object(builder, "cast_impl", cast),
    ):
        patches = interpreter._patch_lang(types.SimpleNamespace(__globals__={"tl": tl, "core": tl.core}))
        try:
            grid = (*call.grid, 1, 1)[:3]
            builder.set_grid_dim(*grid)
            arguments = [_as_argument(arg) for arg in args]
            for program in np.ndindex(grid):
                builder.set_grid_idx(*program)
                call.kernel(*arguments, **call.constexprs)
        finally:
            patches.restore()
