"""Every operation in one form, `function(arrays, edges)`, beside its reference. Tests pick them by name."""

import dataclasses

import jax
import numpy as np
import pytest
import reference

import jgs

REDUCTIONS = ("sum", "mean", "max", "min")

# Of an array's largest magnitude. A half type may be off by its one rounding only.
_TOLERANCES = {"float64": 1e-12, "float32": 3e-5, "float16": 2.0**-11 + 3e-5, "bfloat16": 2.0**-8 + 3e-5}


@dataclasses.dataclass(frozen=True, eq=False)
class Operation:
    """A public function with fixed options.

    `axes` names its arrays and spells their shapes: S for sources, N destinations, E edges, H heads, D width
    and K output width. `result` spells the result's.
    """

    function: str
    axes: dict
    result: str
    options: dict = dataclasses.field(default_factory=dict)

    @property
    def takes_ids(self):
        return self.function in ("segment_reduce", "segment_softmax", "gather")

    def bind(self, graph, backend, **options):
        """The function of `(arrays, edges)`, where `edges` is `[2, E]` or a Graph, with `graph`'s counts."""
        options = self.options | options | {"backend": backend}
        if self.function.startswith(("gather_", "segment_")):
            options["num_segments"] = graph.num_destinations
        if self.function == "segment_softmax" and "sorted" in options:
            options["indices_are_sorted"] = options.pop("sorted")
        name = {"gather": "indices"}.get(self.function, "segment_ids" if self.takes_ids else "edge_index")

        def function(arrays, edges):
            edges = edges[1] if self.takes_ids and not isinstance(edges, jgs.Graph) else edges
            return getattr(jgs, self.function)(**arrays, **{name: edges}, **options)

        return function

    def seen(self, graph, prepared=False):
        """`graph` as the function sees it: raw ids have no sources that could be padding."""
        return graph.as_segment_ids() if self.takes_ids and not prepared else graph

    def expected(self, arrays, graph, prepared=False, **options):
        """The reference's result and pullback."""
        function = self.function.replace("gather_scatter", "gather_segment_reduce")
        options = {name: value for name, value in (self.options | options).items() if name != "strategy"}
        return getattr(reference, function)(self.seen(graph, prepared), **widen(arrays), **options)

    def draw(self, graph, seed=0, *, dtype=np.float32, prepared=False, **sizes):
        """Seeded arrays and a cotangent. Whatever belongs to a padding edge is NaN."""
        rng = np.random.default_rng(seed)
        counts = {"S": graph.num_sources, "N": graph.num_destinations, "E": len(graph.senders)}
        sizes = {"H": 3, "D": 5, "K": 4} | counts | sizes

        def array(axes):
            values = rng.normal(size=[sizes[axis] for axis in axes])
            if self.options.get("reduce") in ("max", "min"):
                # On a grid, ties are common and products exact, so the same terms win in every type.
                values = np.round(values * 4) / 4
            if axes[0] == "E":
                values[~self.seen(graph, prepared).exists] = np.nan
            return values.astype(dtype)

        return {name: array(axes) for name, axes in self.axes.items()}, array(self.result)


def _all_operations():
    weights = {"": {}, **{f"-{axes}": {"edge_weight": axes} for axes in ("E", "EH", "EHD")}}
    for reduce in REDUCTIONS:
        options = {"reduce": reduce}
        for suffix, weight in weights.items():
            axes = {"x": "SHD", **weight}
            yield f"{reduce}{suffix}", Operation("gather_segment_reduce", axes, "NHD", options)
            yield f"scatter-{reduce}{suffix}", Operation("gather_scatter", axes, "NHD", options)
        yield f"segment-{reduce}", Operation("segment_reduce", {"data": "EHD"}, "NHD", options)
        for strategy in ("auto", "fused", "aggregate_first", "transform_first"):
            for suffix in ("", "-E"):
                axes, chosen = (
                    {"x": "SD", "kernel": "DK", **weights[suffix]},
                    options | {"strategy": strategy},
                )
                yield f"{strategy}-{reduce}{suffix}", Operation("gather_segment_matmul", axes, "NK", chosen)
    yield "softmax", Operation("segment_softmax", {"data": "EH"}, "EH")
    yield "gather", Operation("gather", {"x": "NHD"}, "EHD")
    yield "edge_dot", Operation("edge_dot", {"a": "SHD", "b": "NHD"}, "EH")
    for name, function, axes, features in (
        ("gat", "gat_attention", {"score_src": "SH", "score_dst": "NH", "values": "SHD"}, "EH"),
        ("gatv2", "gatv2_attention", {"x_src": "SHD", "x_dst": "NHD", "att": "HD"}, "EHD"),
        ("dot", "dot_product_attention", {"query": "NHD", "key": "SHD", "value": "SHD"}, "EHD"),
    ):
        optional = {"edge_features": features, "edge_bias": "EH", "edge_scale": "EH"}
        yield name, Operation(function, axes, "NHD")
        yield f"{name}-all", Operation(function, axes | optional, "NHD")
        for key, shape in optional.items():
            yield f"{name}-{key.removeprefix('edge_')}", Operation(function, axes | {key: shape}, "NHD")


OPERATIONS = dict(_all_operations())


# One of each function and reduction.
_FAMILY = """sum mean-E max-EH min sum-EHD segment-sum segment-mean segment-max segment-min
    softmax gather edge_dot gat-all gatv2-all dot-all dot fused-sum-E"""


def each_operation(names="", thorough="", exhaustive=False):
    """Runs a test for each named `op`. Those in `thorough` get that marker.

    `exhaustive` adds the rest of the family of operations, under the marker of that name.
    """
    marks = dict.fromkeys(names.split(), ()) | dict.fromkeys(thorough.split(), pytest.mark.thorough)
    marks |= {name: pytest.mark.exhaustive for name in _FAMILY.split() if exhaustive and name not in marks}
    cases = [pytest.param(OPERATIONS[name], id=name, marks=mark) for name, mark in marks.items()]
    return pytest.mark.parametrize("op", cases)


def widen(tree):
    """As NumPy arrays of float64, or of complex128 for a complex step."""
    return jax.tree.map(
        lambda leaf: np.asarray(leaf).astype(complex if np.iscomplexobj(leaf) else float), tree
    )


def stack(trees, axis=0):
    """Stacks in NumPy. An axis that a leaf does not have stands for its last."""
    return jax.tree.map(lambda *leaves: np.stack(leaves, min(axis, np.ndim(leaves[0]))), *trees)


def assert_close(actual, expected, dtype=np.float32, *, slack=1, note=""):
    """Compares two pytrees in structure, shape, type and value. NaN must meet NaN."""
    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    for (path, got), want in zip(jax.tree.leaves_with_path(actual), jax.tree.leaves(expected), strict=True):
        where = f"{note} at {jax.tree_util.keystr(path)}"
        assert (got.shape, got.dtype) == (np.shape(want), np.dtype(dtype)), where
        largest = np.abs(want).max(initial=1e-2, where=np.isfinite(want))
        bound = slack * _TOLERANCES[np.dtype(dtype).name] * largest
        np.testing.assert_allclose(widen(got), want, rtol=0, atol=bound, err_msg=where)


def with_gradients(function):
    """Turns `function(arrays, edges)` into one that also takes a cotangent and gives the gradients."""

    def both(arrays, edges, cotangent):
        out, pullback = jax.vjp(lambda arrays: function(arrays, edges), arrays)
        return out, pullback(cotangent)[0]

    return both


def expected_with_gradients(op, arrays, graph, cotangent, **options):
    out, pullback = op.expected(arrays, graph, **options)
    return out, pullback(widen(cotangent))


def slack_of(backend, dtype=np.float32):
    """XLA adds a hub's edges one by one, and on a GPU in a new order each run."""
    return 5 if backend == "xla" and dtype == np.float32 else 1


def check_values(op, graphs, backend, *, sizes=None):
    """Compares the results on each of `graphs`, a dict by name, which all share one compilation."""
    function = jax.jit(op.bind(next(iter(graphs.values())), backend))
    for seed, (name, graph) in enumerate(graphs.items()):
        arrays, _ = op.draw(graph, seed, **sizes or {})
        expected, _ = op.expected(arrays, graph)
        assert_close(function(arrays, graph.index), expected, slack=slack_of(backend), note=name)


def check_gradients(op, graphs, backend, *, dtype=np.float32, sizes=None, slack=1, prepared=False, **options):
    """As `check_values`, for results and all gradients."""
    first = next(iter(graphs.values()))
    both = with_gradients(op.bind(first, backend, **options))

    @jax.jit
    def function(arrays, edges, cotangent):
        return both(arrays, jgs.prepare(edges, first.counts) if prepared else edges, cotangent)

    slack = max(slack, slack_of(backend, dtype))
    for seed, (name, graph) in enumerate(graphs.items()):
        arrays, cotangent = op.draw(graph, seed, dtype=dtype, prepared=prepared, **sizes or {})
        expected = expected_with_gradients(op, arrays, graph, cotangent, prepared=prepared, **options)
        assert_close(function(arrays, graph.index, cotangent), expected, dtype, slack=slack, note=name)
