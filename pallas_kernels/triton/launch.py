"""The launch of a Triton kernel, with one calling convention for jax-triton 0.3 and 0.4."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import triton

from pallas_kernels.quiet import ignoring

# Stands for None, which jax-triton 0.3 drops from the arguments. Every release makes a 1 a constant.
ABSENT = 1
# What to compile for on a machine with no GPU: an H100.
_DEFAULT_COMPUTE_CAPABILITY = 90


@triton.constexpr_function
def is_given(array: Any) -> bool:
    """Inside a kernel and at compile time: whether an array was passed, and not None."""
    return array is not None and not isinstance(array, int)


@dataclasses.dataclass(frozen=True)
class Launch:
    """Everything about a call but its arguments."""

    kernel: Any
    outputs: Sequence[jax.ShapeDtypeStruct]
    grid: tuple[int, ...]
    num_warps: int
    name: str
    aliases: Mapping[int, int]
    constexprs: Mapping[str, Any]


def launch(
    kernel: Any,
    *args: jax.Array | int | None,
    out_shape: Any,
    grid: int | tuple[int, ...],
    num_warps: int,
    name: str,
    input_output_aliases: Mapping[int, int] | None = None,
    **constexprs: Any,
) -> Any:
    """Runs `kernel(*args, *outputs, **constexprs)`, and returns the outputs in the structure of `out_shape`.

    Args:
        kernel: a `triton.jit` function. Profiles show it by its own name, and JAX by `name`.
        args: arrays, None (test for it with `is_given`), and integers. An integer that is 1 arrives as a
            constant, which has no `.to`: use `tl.cast`. Floats go in `constexprs`, as releases differ on
            their type.
        out_shape: a shape and type, or a sequence of them. Outputs start undefined.
        input_output_aliases: from a place in `args` to the output that starts as that array. The kernel
            has a parameter for both, and must use only the output's.
        constexprs: hashable, and not named like a parameter of `jax_triton.triton_call`.
    """
    shapes, tree = jax.tree.flatten(out_shape)
    call = Launch(
        kernel,
        [jax.ShapeDtypeStruct(shape.shape, shape.dtype) for shape in shapes],
        (grid,) if isinstance(grid, int) else tuple(grid),
        num_warps,
        name,
        input_output_aliases or {},
        constexprs,
    )
    with jax.named_scope(name):
        return jax.tree.unflatten(tree, _run(call, [ABSENT if arg is None else arg for arg in args]))


def _run(call: Launch, args: list[Any]) -> Sequence[jax.Array]:
    import jax_triton

    has_gpu = any(device.platform == "gpu" for device in jax.local_devices())
    options = dict(
        kernel=call.kernel,
        grid=call.grid,
        name=call.name,
        num_warps=call.num_warps,
        num_stages=1,
        compute_capability=None if has_gpu else _DEFAULT_COMPUTE_CAPABILITY,
        **call.constexprs,
    )
    if jax_triton.__version_info__ < (0, 4):
        # Aliases count arrays only.
        arrays = [place for place, arg in enumerate(args) if not isinstance(arg, int)]
        aliases = {arrays.index(place): output for place, output in call.aliases.items()}
        return jax_triton.triton_call(*args, out_shape=call.outputs, input_output_aliases=aliases, **options)

    # An aliased array has one parameter only, so it is passed as the output's. Aliases count all arguments.
    aliases = {}
    for place, output in sorted(call.aliases.items(), key=lambda alias: alias[1]):
        options[call.kernel.arg_names[len(args) + output]], args[place] = args[place], ABSENT
        aliases[len(args) + len(aliases)] = output
    with ignoring("input_output_aliases is deprecated"):
        return jax_triton.triton_call(
            *args,
            out_type=call.outputs,
            input_output_aliases=aliases,
            backend_options={"enable_fp_fusion": True},  # as in 0.3; Triton's own default changes in 3.10
            **options,
        )
