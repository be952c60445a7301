"""Outputs and gradients against float64 NumPy."""

import functools
import re

import jax
import jax.numpy as jnp
import layer_cases
import numpy as np
import pytest
from flax import nnx, traverse_util
from jax.experimental.sparse import BCOO
from layer_cases import CASES, EDGES, FURTHER, GAT, GATV2, GCN, GIN, MAIN, SAGE, SOURCES, VARIANTS, Case

import jgs

STEP = 1e-6


def exhaustive(cases):
    return [pytest.param(case, marks=pytest.mark.exhaustive) for case in cases]


def check(case, out, *gradients):
    """Compares each gradient with a central difference of the reference along a random direction."""
    np.testing.assert_allclose(out, case.reference(), rtol=1e-4, atol=1e-5)
    values, cotangent = (case.parameters(), case.inputs()), case.cotangent()
    random = np.random.default_rng(5)
    for side, by_name in enumerate(gradients):
        assert by_name.keys() == values[side].keys()
        for name, gradient in by_name.items():
            direction = random.normal(size=gradient.shape)
            ends = []
            for step in (STEP, -STEP):
                moved = list(values)
                moved[side] = values[side] | {name: np.float64(values[side][name]) + step * direction}
                ends.append(np.vdot(case.reference(*moved), cotangent))
            slope = (ends[0] - ends[1]) / (2 * STEP)
            np.testing.assert_allclose(
                np.vdot(gradient, direction), slope, rtol=1e-4, atol=1e-4, err_msg=name
            )


@pytest.mark.parametrize("case", CASES + FURTHER + exhaustive(VARIANTS), ids=str)
def test_segment(case):
    check(case, *case.run())


@pytest.mark.parametrize("case", MAIN + exhaustive(FURTHER + VARIANTS), ids=str)
@pytest.mark.slow
def test_scatter_on_a_prepared_graph(case):
    check(case, *case.run("scatter", prepared=True))


def test_each_backend(backend):
    layer = GCN.nnx_layer(backend=backend)
    out = jax.jit(layer.__call__)(GCN.inputs()["x"], EDGES)
    np.testing.assert_allclose(out, GCN.reference(), rtol=1e-4, atol=1e-5)


def lowered_for_cpu(case, edges, **options):
    layer = case.nnx_layer(**options)
    function = jax.jit(lambda inputs, edges: layer(*case.arguments(inputs, edges)))
    return function.trace(case.inputs(), edges).lower(lowering_platforms=("cpu",)).as_text()


def abstract_graph(case):
    return jax.eval_shape(lambda edges: jgs.prepare(edges, (SOURCES, case.count)), EDGES)


@pytest.mark.parametrize("case", MAIN + FURTHER, ids=str)
def test_method_and_backend_choose_the_kernels(case):
    graph = abstract_graph(case)
    assert "custom_call @jgs" in lowered_for_cpu(case, graph)
    for options in ({"method": "scatter"}, {"backend": "xla"}):
        text = lowered_for_cpu(case, graph, **options)
        assert "stablehlo.scatter" in text and "custom_call @jgs" not in text


@pytest.mark.parametrize("case", [GCN, GATV2, layer_cases.APPNP], ids=str)
def test_self_loops_cost_no_sort(case):
    layer = case.nnx_layer()

    def sorts(edges):
        program = jax.make_jaxpr(lambda edges: layer(*case.arguments(case.inputs(), edges)))(edges)
        return re.search(r"\b(jgs_order|sort)\b", str(program))

    assert sorts(EDGES) and not sorts(abstract_graph(case))


@pytest.mark.parametrize("case", MAIN + FURTHER, ids=str)
@pytest.mark.slow
def test_linen_takes_the_same_parameters(case):
    variables = {"params": traverse_util.unflatten_dict(case.parameters(), sep="/")}
    apply = jax.jit(lambda variables, *args: case.linen_layer().apply(variables, *case.arguments(*args)))
    out = apply(variables, case.inputs(), EDGES)
    np.testing.assert_allclose(out, case.reference(), rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize(
    "case", [Case("GCNConv", out_features=5), Case("SAGEConv", {"aggr": "max"}), SAGE, GAT, GIN], ids=str
)
def test_sparse_features(case):
    inputs = case.inputs()
    sparse = {}
    for name in inputs.keys() - {"edge_data"}:
        x = inputs[name] = np.maximum(inputs[name], 0)
        # With one unused entry, marked as BCOO marks it.
        sparse[name] = BCOO(
            (np.append(x[x > 0], x.max()), np.vstack([np.argwhere(x), x.shape])), shape=x.shape
        )
    out = jax.jit(case.nnx_layer().__call__)(*case.arguments(inputs | sparse, EDGES))
    np.testing.assert_allclose(out, case.reference(inputs=inputs), rtol=1e-4, atol=1e-5)


def test_vmap_over_graphs():
    x, edges = GCN.inputs()["x"], np.stack([EDGES, np.full_like(EDGES, -1)])
    out = jax.jit(jax.vmap(GCN.nnx_layer().__call__))(np.stack([x, x]), edges)
    parameters = GCN.parameters()
    expected = [GCN.reference(), x @ parameters["kernel"] + parameters["bias"]]
    np.testing.assert_allclose(out, expected, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("case", MAIN + FURTHER, ids=str)
@pytest.mark.slow
def test_types_and_empty_graphs(case):
    def result(inputs, edges, **options):
        layer = case.nnx_layer(**options)
        if case.wrapped_width:
            layer.nn.dtype = options.get("dtype")
        return jax.eval_shape(lambda inputs, edges: layer(*case.arguments(inputs, edges)), inputs, edges)

    with jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
        assert result(case.inputs(), EDGES, dtype=jnp.bfloat16).dtype == jnp.bfloat16
    empty = result({name: array[:0].astype(np.int32) for name, array in case.inputs().items()}, EDGES[:, :0])
    assert (empty.shape, empty.dtype) == ((0, case.reference().shape[1]), np.float32)


def test_half_precision_counts_degrees_exactly():
    """A degree of 70,000 is past float16's range."""
    layer = jgs.nn.APPNP(1, 0.0)
    edges = np.stack([np.ones(70_000, np.int32), np.zeros(70_000, np.int32)])
    out = jax.jit(layer.__call__)(np.float16([[0], [0.25]]), edges)
    np.testing.assert_allclose(np.float64(out[:, 0]), [0.25 * 70_000 / 70_001**0.5, 0.25], rtol=2e-3)


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.float16])
def test_a_normalised_row_of_zeros_has_gradient_zero(dtype):
    layer = jgs.nn.SAGEConv(2, 2, normalize=True, root_weight=False, param_dtype=dtype, rngs=nnx.Rngs(0))
    gradient = nnx.grad(lambda layer: layer(np.ones((2, 2), dtype), np.int32([[0], [1]]))[0].sum())
    assert not any(leaf.any() for leaf in jax.tree.leaves(nnx.jit(gradient)(layer)))


def test_long_and_short_rows_are_normalised():
    """Below 1e-12 a row is divided by that number, as in PyTorch. The first row's gradient underflows."""
    layer = jgs.nn.SAGEConv(2, 2, normalize=True, kernel_init=lambda *_: jnp.eye(2), rngs=nnx.Rngs(0))
    x = np.float32([[3e37, 4e37], [3e20, -4e20], [7, 0], [3e-12, 4e-12], [9e-13, 9e-13], [3e-20, 4e-20]])
    out, pullback = jax.vjp(jax.jit(lambda x: layer(x, EDGES[:, :0])), x)
    norm = np.maximum(np.linalg.norm(np.float64(x), axis=1, keepdims=True), 1e-12)
    np.testing.assert_allclose(out, x / norm, rtol=1e-6)
    radial = np.where(norm > 1e-12, x / norm * (x / norm).sum(1, keepdims=True), 0)
    np.testing.assert_allclose((pullback(np.ones_like(x))[0] * norm)[1:], (1 - radial)[1:], atol=1e-5)


def test_tiny_degrees_have_finite_gradients():
    """Each of two nodes has one edge, so the result is `x[0] * (weight[0] / weight[1]) ** 0.5` at node 1."""
    layer, x = jgs.nn.APPNP(1, 0.0, add_self_loops=False), np.ones((2, 1), np.float32)
    gradient = jax.jit(jax.grad(lambda weight: layer(x, np.int32([[0, 1], [1, 0]]), weight)[1, 0]))
    np.testing.assert_allclose(gradient(np.float32([1e-30, 1e-30])), [5e29, -5e29], rtol=1e-5)


@pytest.mark.parametrize(
    ("sources", "destinations", "widths", "most"),
    [(20480, 2048, (602, 256), 2.6e9), (2048, 20480, (256, 602), 1.41e10), (2048, 2048, (602, 16), 1.7e8)],
)
def test_sage_multiplies_on_the_cheaper_side(sources, destinations, widths, most):
    """`most` allows for two products with each kernel, and for the aggregation."""
    structure, parameters = nnx.split(
        nnx.eval_shape(lambda: jgs.nn.SAGEConv(*widths, backend="xla", rngs=nnx.Rngs(0)))
    )
    x = tuple(jax.ShapeDtypeStruct((rows, widths[0]), np.float32) for rows in (sources, destinations))
    step = jax.value_and_grad(lambda own, x, edges: (nnx.merge(structure, own)(x, edges) ** 2).sum())
    with jax.default_device(jax.devices("cpu")[0]):  # A GPU gives no costs before compiling.
        lowered = jax.jit(step).lower(parameters, x, jax.ShapeDtypeStruct((2, 20480), np.int32))
    assert lowered.cost_analysis()["flops"] < most


@pytest.mark.parametrize("method", ["segment", "scatter"])
def test_pooling(method):
    x, batch = np.float32([[-1], [np.nan], [4], [-3], [2]]), np.int32([2, -1, 0, 2, 0])
    expected = {"sum": [6, 0, -4], "add": [6, 0, -4], "mean": [3, 0, -2], "max": [4, 0, -1]}
    for name, values in expected.items():
        pool = getattr(jgs.nn, f"global_{name}_pool")
        assert pool is getattr(jgs.linen, f"global_{name}_pool")
        assert pool(x, batch, method=method)[:, 0].tolist() == values
    assert jgs.nn.global_sum_pool(x, batch, 4, method=method)[:, 0].tolist() == [6, 0, -4, 0]
    assert jgs.nn.global_mean_pool(x[2:], None, method=method).tolist() == [[1]]
    text = jax.jit(lambda x: jgs.nn.global_sum_pool(x, batch, method=method)).trace(x)
    assert ("stablehlo.scatter" in text.lower(lowering_platforms=("cpu",)).as_text()) == (method == "scatter")


def test_dropout_follows_the_mode():
    """Each node has one neighbour, so each weight is 1 and a head is either dropped or scaled by 4 / 3."""
    nodes = np.arange(500, dtype=np.int32)
    x, edges = np.ones((500, 1), np.float32), np.stack([nodes, np.roll(nodes, 1)])
    options = {"heads": 2, "dropout": 0.25, "add_self_loops": False, "kernel_init": nnx.initializers.ones}

    def check_dropped(first, second):
        assert not np.array_equal(first, second) and not np.array_equal(first[:, 0], first[:, 1])
        np.testing.assert_allclose(np.unique(first), [0, 4 / 3], rtol=1e-6)
        assert 0.2 < np.mean(np.asarray(first) == 0) < 0.3

    layer = jgs.nn.GATConv(1, 1, **options, rngs=nnx.Rngs(0))
    call = nnx.jit(lambda layer: layer(x, edges))
    check_dropped(call(layer), call(layer))
    np.testing.assert_allclose(layer(x, edges, deterministic=True), 1, rtol=1e-6)
    np.testing.assert_allclose(nnx.view(layer, deterministic=True)(x, edges), 1, rtol=1e-6)
    layer.eval()
    np.testing.assert_allclose(layer(x, edges), 1, rtol=1e-6)

    module = jgs.linen.GATConv(1, **options)
    variables = {"params": nnx.to_pure_dict(nnx.state(layer, nnx.Param))}
    apply = jax.jit(lambda key: module.apply(variables, x, edges, deterministic=False, rngs={"dropout": key}))
    check_dropped(apply(jax.random.key(0)), apply(jax.random.key(1)))
    np.testing.assert_allclose(module.apply(variables, x, edges, deterministic=True), 1, rtol=1e-6)


@pytest.mark.parametrize("case", [GATV2, layer_cases.TRANSFORMER], ids=str)
def test_full_dropout_leaves_no_messages(case):
    layer, inputs = case.nnx_layer(dropout=1.0), case.inputs()
    out = jax.jit(lambda inputs: layer(*case.arguments(inputs, EDGES), rngs=nnx.Rngs(0)))(inputs)
    silent = {
        path: 0 * value for path, value in case.parameters().items() if re.match("source|value|edge", path)
    }
    np.testing.assert_allclose(out, case.reference(case.parameters() | silent), rtol=1e-4, atol=1e-5)


def test_appnp_drops_edges_and_loops_anew_at_each_step():
    """In pairs of nodes each weight is 1/2, so two steps count the surviving paths, of four."""
    nodes = np.arange(2000, dtype=np.int32)
    layer = jgs.nn.APPNP(2, 0.0, dropout=0.5, rngs=nnx.Rngs(0))
    out = nnx.jit(lambda layer: layer(np.ones((2000, 1), np.float32), np.stack([nodes, nodes ^ 1])))(layer)
    assert set(np.round(np.asarray(out)[:, 0], 4)) == {0, 1, 2, 3, 4}
    assert 0.9 < np.mean(out) < 1.1  # one mask for both steps would give 1.25


def test_sorted_saves_the_sort():
    x, batch = np.float32([[1], [3], [4], [np.nan]]), np.int32([0, 0, 2, -1])
    for function in (jgs.nn.global_mean_pool, jgs.nn.GraphNorm(1)):
        results = []
        for promise in (False, True):
            call = jax.jit(functools.partial(function, size=3, sorted=promise))
            assert bool(re.search(r"\b(jgs_order|sort)\b", str(call.trace(x, batch).jaxpr))) != promise
            results.append(call(x, batch))
        np.testing.assert_allclose(*results, equal_nan=False)


def test_variances_come_from_centred_values():
    """In float32, the squares of these values cannot be told apart from the square of their mean."""
    x = np.float32([[1e4 - 1], [1e4 + 1]])
    np.testing.assert_allclose(jgs.nn.GraphNorm(1)(x), [[-1], [1]], rtol=1e-4)
    layer = jgs.nn.PNAConv(
        1, 1, ["std"], ["identity"], [0, 1], kernel_init=nnx.initializers.ones, rngs=nnx.Rngs(0)
    )
    assert layer((x, np.zeros((1, 1), np.float32)), np.int32([[0, 1], [0, 0]])).tolist() == [[1]]


def test_edge_conv_gives_all_rows_to_a_module_that_mixes_them():
    norm, x = nnx.LayerNorm(8, reduction_axes=(0, 1), rngs=nnx.Rngs(0)), GIN.inputs()["x"]
    out = jax.jit(jgs.nn.EdgeConv(norm).__call__)(x, np.int32([[2, 3], [0, 1]]))
    rows = np.hstack([x[:2], x[2:4] - x[:2]])
    np.testing.assert_allclose(out[:2], (rows - rows.mean()) / rows.std(), atol=1e-5)


@pytest.mark.parametrize("case", [layer_cases.GINE, layer_cases.GATED], ids=str)
def test_messages_are_fused(case):
    layer = case.nnx_layer()
    report = str(jgs.fusion_report(lambda inputs: layer(*case.arguments(inputs, EDGES)), case.inputs()))
    assert "\n1 fused, 0 left\n" in report and __file__ in report


@pytest.mark.parametrize("form", ["raw", "prepared", "optimized"])
def test_repeated_self_loops_cost_gcn_no_precision(form):
    x, layer = np.float32([[0.1], [0.7], [1.3]]), jgs.nn.GCNConv(1, 1, rngs=nnx.Rngs(0))
    edges = np.int32([[1, 2, 0], [0, 0, 1]])
    padded = np.pad(edges, ((0, 0), (0, 100_000)))
    graph = padded if form == "raw" else jgs.prepare(padded, 3)
    graph = jgs.optimize(graph) if form == "optimized" else graph

    def both(graph):
        return jax.jit(jax.value_and_grad(lambda x, graph: (layer(x, graph) ** 2).sum()))(x, graph)

    for got, want in zip(both(graph), both(edges), strict=True):
        np.testing.assert_allclose(got, want, 1e-6)


def test_one_random_key_drops_other_edges_at_each_step():
    """A node with only a loop keeps its value if the loop survives both steps, which a quarter do."""
    nodes = np.arange(1000, dtype=np.int32)
    layer = jgs.nn.APPNP(2, 0.0, dropout=0.5, normalize=False)
    out = layer(np.ones((1000, 1), np.float32), (nodes, nodes), rngs=jax.random.key(0))
    assert np.mean(out > 0) == pytest.approx(0.25, abs=0.06)
