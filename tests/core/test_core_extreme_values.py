"""Two properties of every function that takes `backend=`, in values and gradients, on extreme input.

All back ends agree, and a half type gives float32's result, rounded once.
"""

import dataclasses
import inspect
import math

import jax
import jax.numpy as jnp
import numpy as np
import programs
import pytest
import sample_graphs
from numpy.testing import assert_allclose, assert_array_equal
from operations import OPERATIONS, REDUCTIONS, Operation, widen, with_gradients
from reference import EdgeList

import jgs


@dataclasses.dataclass(frozen=True, eq=False)
class Positional(Operation):
    """A function that `Operation` cannot spell. `call` takes it, the arrays, the edges and their counts."""

    call: object = None

    def bind(self, graph, backend):
        def function(*arguments, **options):
            return getattr(jgs, self.function)(*arguments, **options, backend=backend)

        def bound(arrays, edges):
            ends = (edges.senders, edges.receivers) if isinstance(edges, jgs.Graph) else edges
            return self.call(function, *(arrays[name] for name in self.axes), *ends, graph.num_destinations)

        return bound


def _segments(function, data, sources, destinations, count):
    return function(data, destinations, count)


def _update(function, operand, updates, sources, destinations, count):
    return function(operand, destinations, updates)


def _take(function, x, sources, destinations, count):
    return function(x, destinations[:, None, None], 0)


def _fused(fuse, x, weight, sources, destinations, count):
    def plain(x, weight):
        return jax.ops.segment_sum(x[sources] * weight[:, None, None], destinations, count)

    # An infinite weight on a dropped edge spoils only the unfused gradient, as the manual says.
    return fuse(plain)(x, jnp.where((destinations >= 0) & (destinations < count), weight, 0))


def _message(propagate, x, y, weight, sources, destinations, count):
    return propagate(
        lambda x, y, weight: x * weight - y, (sources, destinations), source=x, destination=y, edge=weight
    )


CASES = {
    **{name: op for name, op in OPERATIONS.items() if not name.startswith(("transform_first-m", "auto-m"))},
    "transform_first-mean-E": OPERATIONS["transform_first-mean-E"],
    **{
        f"segment_{how}": Positional(f"segment_{how}", {"data": "EH"}, "NH", call=_segments)
        for how in REDUCTIONS
    },
    **{
        name: Positional(name, {"operand": "NHD", "updates": "EHD"}, "NHD", call=_update)
        for name in ("scatter", "scatter_add")
    },
    "take_along_axis": Positional("take_along_axis", {"x": "NHD"}, "EHD", call=_take),
    "propagate": Positional("propagate", {"x": "SHD", "y": "NHD", "weight": "E"}, "NHD", call=_message),
    "fuse": Positional("fuse", {"x": "SHD", "weight": "E"}, "NHD", call=_fused),
}
_DEFAULT = """mean-E max-EH scatter-min-E segment-mean softmax gather edge_dot fused-sum-E gat-all gatv2-all
    dot-all segment_sum segment_mean segment_max segment_min scatter scatter_add take_along_axis fuse
    propagate"""
_WITHOUT_CPU_KERNEL = ("gather_scatter", "scatter", "scatter_add", "take_along_axis")
_ATTENTION = ("gat_attention", "gatv2_attention", "dot_product_attention")

each_case = pytest.mark.parametrize(
    "op",
    [
        pytest.param(
            op, id=name, marks=pytest.mark.thorough if name in _DEFAULT.split() else pytest.mark.exhaustive
        )
        for name, op in CASES.items()
    ],
)

GRAPHS = {
    "short rows": [sample_graphs.small(seed) for seed in range(8)],
    # The second graph has a hub among its sources.
    "cut rows": [
        sample_graphs.with_rows([3, 9000, 0, 1, 600, 2, 40], size=(7, 7, 9700)),
        sample_graphs.with_rows([3, 9000, 0, 1, 600, 2, 40], size=(7, 7, 9700)).T,
    ],
}
each_size = pytest.mark.parametrize(
    "size", ["short rows", pytest.param("cut rows", marks=pytest.mark.exhaustive)]
)
TRIALS = 100


def test_every_function_with_a_backend_is_a_case():
    functions = {name: getattr(jgs, name) for name in jgs.__all__ if inspect.isfunction(getattr(jgs, name))}
    expected = {
        name for name, function in functions.items() if "backend" in inspect.signature(function).parameters
    }
    # These return graphs, and no values.
    assert {CASES[name].function for name in _DEFAULT.split()} == expected - {
        "optimize",
        "knn_graph",
        "radius_graph",
    }


def compile_case(op, graph, backend, dtype=np.float32, prepared=False):
    """A function from the operands, with the cotangent among them, to the result and the gradients."""
    if backend == "cpu" and op.function in _WITHOUT_CPU_KERNEL:
        pytest.skip("backend='cpu' has no scatter kernels")
    both = with_gradients(op.bind(graph, backend))

    def function(operands, edges):
        arrays = {name: operands[name] for name in op.axes}
        out, gradients = both(
            arrays, jgs.prepare(edges, graph.counts) if prepared else edges, operands["cotangent"]
        )
        return gradients | {"result": out}

    lowered = jax.jit(function).lower(draw(op, graph, np.random.default_rng(0), dtype), graph.index)
    if backend != "xla":
        programs.assert_ran(lowered.as_text(debug_info=True), backend)
    compiled = lowered.compile()
    return lambda operands, graph: jax.device_get(compiled(operands, graph.index))


def seeds(backend, size):
    is_slow = size == "cut rows" or (backend == "triton" and jax.default_backend() == "cpu")
    return range(TRIALS // 20 if is_slow else TRIALS)


def draw(op, graph, rng, dtype=np.float32):
    """Finite operands on a grid, so that scores are exact and ties common."""
    arrays, cotangent = op.draw(graph, rng.integers(1 << 30), H=2, D=4, K=3)
    grid = {
        name: np.round(np.nan_to_num(array) * 4) / 4
        for name, array in (arrays | {"cotangent": cotangent}).items()
    }
    return {name: array.astype(dtype) for name, array in grid.items()}


def sprinkle(rng, array, values):
    """Sets a few elements, or in one call of three most of them, which masks whole rows."""
    share = 0.8 if rng.random() < 1 / 3 else 2 / array.size
    chosen = rng.random(array.shape) < share
    array[chosen] = rng.choice(rng.choice(values, 2), chosen.sum())
    return chosen


@pytest.mark.thorough_on_xla
@each_size
@each_case
@pytest.mark.slow
def test_backends_agree(op, backend, size):
    """Each is compared with `xla` on raw edges, and `xla` itself runs on a Graph."""
    graphs = GRAPHS[size]
    if backend == "xla" and (op.takes_ids or isinstance(op, Positional)):
        graphs = [EdgeList(*np.where(graph.exists, graph.index, -1), *graph.counts) for graph in graphs]
    tested = compile_case(op, graphs[0], backend, prepared=backend == "xla")
    plain = compile_case(op, graphs[0], "xla")
    tolerance = 1e-4 if size == "short rows" else 2e-3  # XLA adds a hub's edges one by one.
    large = 1e15 if op.function in _ATTENTION else 1e30  # Attention's gradients hold an operand's square.
    for seed in seeds(backend, size):
        rng, graph = np.random.default_rng(seed), graphs[seed % len(graphs)]
        operands = draw(op, graph, rng)
        for name in rng.choice(list(operands), 2):
            sprinkle(rng, operands[name], [np.nan, np.inf, -np.inf, -0.0, 1e-30])
        if "edge_bias" in operands and seed % 2:
            sprinkle(rng, operands["edge_bias"], [-np.inf])
        # Only one operand is huge, so that no order of the sums overflows. What depends on a huge value has
        # a huge rounding error, and other values in its place show what that is.
        name = rng.choice(list(operands))
        huge = sprinkle(rng, operands[name], [large, -large]) if seed % 3 == 0 else False
        expected, *changed = (
            plain(operands | {name: np.float32(operands[name] * np.where(huge, factor, 1))}, graph)
            for factor in (1, np.nan, rng.uniform(0.5, 1, operands[name].shape))
        )
        # A score that is summed from huge terms may keep or lose the small ones, which changes its weight.
        loose = op.function in _ATTENTION and op.axes.get(name, "").endswith("D")
        for part, got in tested(operands, graph).items():
            want, note = expected[part], f"{part} with seed {seed}"
            finite = np.isfinite(want)
            assert_array_equal(np.isfinite(got), finite, note)
            if op.function not in (*_ATTENTION, "gather_segment_matmul"):
                assert_array_equal(got[~finite], want[~finite], note)
            ordinary = finite & (np.abs(want) < large**0.5)
            for other in changed:
                ordinary &= np.isclose(other[part], want, rtol=1e-3, atol=1e-3)
            for where, floor in [(ordinary, 1)] + [(finite, large)] * (not loose):
                bound = tolerance * np.abs(want[where]).max(initial=floor)
                assert_allclose(got[where], want[where], rtol=0, atol=bound, err_msg=note)


@pytest.mark.slow
@pytest.mark.thorough_on_xla
@each_size
@pytest.mark.parametrize("dtype", [np.float16, jnp.bfloat16])
@each_case
def test_a_half_type_rounds_float32s_result_once(op, backend, dtype, size):
    graphs, limits = GRAPHS[size], jnp.finfo(dtype)
    half, full = (compile_case(op, graphs[0], backend, each) for each in (dtype, np.float32))
    # Products of float16 values leave its range at both ends. Those of bfloat16 must stay in float32's.
    scales = (2.0**-14, 1, 1, 2.0**13) if dtype == np.float16 else (2.0**-20, 1, 1, 2.0**20)
    for seed in seeds(backend, size):
        rng, graph = np.random.default_rng(seed), graphs[seed % len(graphs)]
        operands = {
            name: ((array + rng.uniform(-0.1, 0.1, array.shape)) * rng.choice(scales)).astype(dtype)
            for name, array in draw(op, graph, rng).items()
        }
        expected = widen(full(jax.tree.map(np.float32, operands), graph))
        for part, got in half(operands, graph).items():
            want, note = expected[part], f"{part} with seed {seed}"
            assert got.dtype == dtype and not np.isnan(want).any(), note
            fits = np.abs(want) <= float(limits.max)
            # The two programs may also round their float32 terms differently. In the gradient of a softmax,
            # those can be far larger than what is left of them.
            terms = np.abs(want).max(initial=0, where=np.isfinite(want))
            if op.function in _ATTENTION and part != "result":
                sizes = {name: float(np.abs(array).max()) for name, array in operands.items()}
                terms = sizes.pop("cotangent") * math.prod(sorted(sizes.values())[-3:])
            bound = float(limits.smallest_subnormal) / 2 + 1e-6 * terms
            assert_allclose(
                widen(got)[fits], want[fits], rtol=float(limits.eps) / 2, atol=bound, err_msg=note
            )
