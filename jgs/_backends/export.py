"""What `jax.export` needs to be told about jgs's kernels."""

import jax

from jgs._backends.library import PRINTED_TARGETS, TARGETS

# The custom calls through which Pallas and jax-triton launch GPU kernels.
_GPU_TARGETS = ("__gpu$xla.gpu.triton", "triton_kernel_call", "triton_kernel_call_ffi")


def export_safety_checks() -> list[jax.export.DisabledSafetyCheck]:
    """The custom calls that jgs makes, as `disabled_checks` for `jax.export.export`.

    JAX makes no promise that a custom call stays compatible. Load an exported program with the same
    versions of jgs and JAX, after `import jgs`. With a jaxlib above 0.12.2, also call
    `jgs.available_backends("cpu")` first. A program holds its messages as C++ source, which is compiled and
    run where it is loaded, so load only programs that you trust.

    `serialize()` needs the `flatbuffers` package. A `Graph` can be an argument of a saved program. So can a
    `Batch` or a `PartitionedGraph`, if you import `jgs.loader` or `jgs.distributed` before loading it.

    Symbolic shapes for N, E or a batch run on `xla`, which "auto" takes for them. The other back ends refuse
    them, since a kernel is built for known sizes. The sizes of a `Graph` argument are fixed, so to leave N or
    E open, pass `edge_index`.

    >>> function = jax.jit(lambda x: jgs.segment_sum(x, jnp.array([0, 0]), 1))
    >>> exported = jax.export.export(function, disabled_checks=jgs.export_safety_checks())(jnp.ones(2))
    >>> exported.call(jnp.ones(2)).tolist()
    [2.0]
    """
    return [
        jax.export.DisabledSafetyCheck.custom_call(target)
        for target in (*TARGETS, *PRINTED_TARGETS, *_GPU_TARGETS)
    ]
