"""Reads what JAX made of a function: which kernels it launches, and how often it sorts."""

import importlib.util
import re

import jax
import pytest

HAS_PALLAS = importlib.util.find_spec("jax.experimental.pallas.triton") is not None
needs_pallas = pytest.mark.skipif(not HAS_PALLAS, reason="this JAX has no Pallas Triton lowering")

_SIGNS = {
    "cpu": r"custom_call @jgs_cpu_(?:aggregate|edge_dot|attend|softmax)",
    "pallas": r'custom_call @"?(?:__gpu\$xla\.gpu\.triton|triton_kernel_call)',
    "triton": r"jgs_triton_\w+/",
    # An interpreted kernel is ordinary HLO, under a scope with the kernel's name.
    "pallas_interpret": r"jgs_(?:spmm|sddmm|attention|scatter)\w*/(?:while|pallas_call)",
}
_SORT = r' sort\(|custom_call_target="(?:jgs_cpu_order|[^"]*(?:RadixSort|cub_sort)[^"]*)"'


def lowered_text(function, *arguments, platform=None):
    traced = jax.jit(function).trace(*arguments)
    return traced.lower(lowering_platforms=platform and (platform,)).as_text(debug_info=True)


def count_kernels(text, backend):
    """The signs of `backend`'s kernels in lowered text. For `xla`, those of every other back end."""
    return len(re.findall("|".join(_SIGNS.values()) if backend == "xla" else _SIGNS[backend], text))


def assert_ran(text, backend):
    if backend == "xla":
        assert not count_kernels(text, backend) and "stablehlo.scatter" in text
    else:
        assert count_kernels(text, backend), f"no kernel of {backend} is in the program"


def optimised_text(function, *arguments):
    return jax.jit(function).lower(*arguments).compile().as_text()


def count_edge_sorts(function, *arguments, num_edges):
    """In the optimised HLO. Sorts of shorter arrays, such as a Graph's rows by length, do not count."""
    sorts = [line for line in optimised_text(function, *arguments).splitlines() if re.search(_SORT, line)]
    return sum(max(map(int, re.findall(r"[su]\d+\[(?:\d+,)*(\d+)\]", line))) >= num_edges for line in sorts)
