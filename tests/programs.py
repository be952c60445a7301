"""Reads what JAX made of a function: which kernels it launches, and how often it sorts."""

import importlib.util
import re

import jax
import pytest

HAS_PALLAS = importlib.util.find_spec("jax.experimental.pallas.triton") is not None
needs_pallas = pytest.mark.skipif(not HAS_PALLAS, reason="this JAX has no Pallas Triton lowering")

# Each finds the name of a kernel in lowered text. No back end's kernel matches another's pattern.
_KERNELS = {
    "cpu": r"custom_call @jgs_cpu_(\w+)",
    "pallas": r'custom_call @"?__gpu\$xla\.gpu\.triton.* name = "jgs_(\w+)"',
    "triton": r"jgs_triton_(\w+)/(?:ffi_call|pure_callback)",
    # An interpreted kernel is a loop over the programs, under a scope with the kernel's name.
    "pallas_interpret": r"jgs_(?!triton)(\w+)/(?:pallas_call/)?while",
}
# Printed CUDA is the same on `pallas` and `triton`, and runs on the host where those are interpreted.
_PRINTED = {
    backend: rf'custom_call @jgs_{where}_launch.* names = "jgs_(\w+)'
    for backend, where in (("pallas", "cuda"), ("triton", "(?:cuda|host)"), ("pallas_interpret", "host"))
}
# These prepare the edges. The sort takes its own from the platform's preferred back end, whatever the call
# names.
_SORT_KERNELS = ("row_bounds", "schedule", "order", "bucket_count", "bucket_fill", "sort_count0")
_SORT = r' sort\(|custom_call_target="(?:jgs_cpu_order|[^"]*(?:RadixSort|cub_sort)[^"]*)"|jgs_sort_count0'


def lowered_text(function, *arguments, platform=None):
    traced = jax.jit(function).trace(*arguments)
    return traced.lower(lowering_platforms=platform and (platform,)).as_text(debug_info=True)


def kernel_names(text, backend):
    """The names of `backend`'s kernels in lowered text, without their prefix."""
    return re.findall(_KERNELS[backend], text) + re.findall(_PRINTED.get(backend, "$^"), text)


def count_kernels(text, backend):
    """Those that compute, as against sorting. For `xla`, those of every other back end."""
    patterns = (
        [_KERNELS[backend], _PRINTED.get(backend, "$^")]
        if backend != "xla"
        else [*_KERNELS.values(), _PRINTED["triton"]]
    )
    return sum(name not in _SORT_KERNELS for pattern in patterns for name in re.findall(pattern, text))


def assert_ran(text, backend):
    if backend == "xla":
        assert not count_kernels(text, backend) and "stablehlo.scatter" in text
    else:
        assert count_kernels(text, backend), f"no kernel of {backend} is in the program"


def assert_ran_only(text, backend):
    assert_ran(text, backend)
    assert count_kernels(text, backend) == count_kernels(text, "xla"), "another back end's kernel ran too"


def optimised_text(function, *arguments):
    return jax.jit(function).lower(*arguments).compile().as_text()


def count_edge_sorts(function, *arguments, num_edges):
    """In the optimised HLO. Sorts of shorter arrays, such as a Graph's rows by length, do not count."""
    sorts = [line for line in optimised_text(function, *arguments).splitlines() if re.search(_SORT, line)]
    lengths = ([*map(int, re.findall(r"[su]\d+\[(?:\d+,)*(\d+)\]", line))] for line in sorts)
    # The first result of the GPU's sort has the keys, and its last has counters.
    return sum(
        (own[0] if "jgs_sort" in line else max(own)) >= num_edges
        for own, line in zip(lengths, sorts, strict=True)
    )
