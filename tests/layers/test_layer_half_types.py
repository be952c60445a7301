"""A half type gives the exact result, rounded once, whenever that result fits."""

import functools

import jax
import jax.numpy as jnp
import layer_reference
import numpy as np
import pytest
from flax import linen, nnx, traverse_util
from layer_cases import FURTHER, MAIN, Case

import jgs

HALVES = [jnp.float16, jnp.bfloat16]
NODES = 48
LAYERS = [
    *(Case(case.kind, case.options, weighted=case.weighted) for case in MAIN),
    Case("GCNConv", {"improved": True}, out_features=5, weighted=True),
    Case("SAGEConv", {"aggr": "sum", "normalize": True}),
    *(Case(case.kind, case.options, out_features=case.out_features) for case in FURTHER),
]
POOLS = {f"global_{name}_pool": name for name in ("add", "sum", "mean", "max")}
# Of the features, the parameters and the cotangent. In float16, the first overflows in sums over a hub, the
# second in dense products, and the third underflows there.
MAGNITUDES = [(2e4, 2e-3, 1e-2), (1e4, 4, 1e-3), (1e-4, 1e-3, 1e4), (1, 1, 1)]


def test_every_public_layer_is_covered():
    with_types = {"HeteroConv", "HGTConv"}  # They have their own tests.
    assert {case.kind for case in LAYERS} | set(POOLS) | with_types == set(jgs.linen.__all__)
    assert set(jgs.nn.__all__) == {*jgs.linen.__all__, "load_pyg_state"}


def hub_graph():
    """Node 0 receives from every node and node 1 sends to every node, five times each."""
    random, leaves = np.random.default_rng(0), np.tile(np.arange(NODES), 5)
    others = random.integers(NODES, size=(2, 60))
    return np.hstack([[leaves, 0 * leaves], [0 * leaves + 1, leaves], others]).astype(np.int32)


EDGES = hub_graph()


def draw(random, shape, magnitude, dtype):
    return (random.uniform(-2, 3, shape) * magnitude).astype(dtype)


def assert_rounded_once(actual, exact, dtype, noise=1e-5):
    """`noise` allows for float32's own errors, relative to the largest entry."""
    limits, exact = jnp.finfo(dtype), np.asarray(exact, np.float64)
    assert actual.dtype == dtype
    fits = np.abs(exact) < float(limits.max)
    floor = float(limits.smallest_subnormal) + noise * np.abs(exact).max()
    np.testing.assert_allclose(
        np.asarray(actual, np.float64)[fits], exact[fits], rtol=float(limits.eps) / 2, atol=floor
    )


def as_function(case, library):
    """The layer as a function of its parameters by path, its inputs and its edges."""
    structure, module = nnx.graphdef(case.nnx_layer()), case.linen_layer()

    def function(parameters, inputs, edges):
        tree, arguments = traverse_util.unflatten_dict(parameters, sep="/"), case.arguments(inputs, edges)
        if library == "linen":
            return module.apply({"params": tree}, *arguments)
        return nnx.merge(structure, tree)(*arguments)

    return function


def each_form():
    """Each layer meets both types, both libraries and each kind of graph. `--exhaustive` adds all mixes."""
    for number, case in enumerate(LAYERS):
        partitions = case.kind in ("GCNConv", "SAGEConv", "APPNP")
        forms = ["raw", "prepared"] + ["partitioned"] * partitions
        for index, form in enumerate(forms):
            for half, dtype in enumerate(HALVES):
                library = ("nnx", "linen")[(index + number // 2) % 2]
                is_further = case.kind in [other.kind for other in FURTHER]  # They share the others' casts.
                marks = () if (number + index) % 2 == half and not is_further else pytest.mark.exhaustive
                name = f"{case}-{form}-{library}-{dtype.__name__}"
                yield pytest.param(case, form, library, dtype, marks=marks, id=name)


@pytest.mark.slow
@pytest.mark.parametrize(("case", "form", "library", "dtype"), list(each_form()))
def test_layers(case, form, library, dtype):
    """Values against float64 NumPy. Gradients against float32's, which other tests compare with NumPy."""
    function, edges = as_function(case, library), EDGES
    if form == "prepared":
        edges = jgs.prepare(EDGES, NODES)
    elif form == "partitioned":
        edges = jgs.distributed.partition(EDGES, NODES, jax.sharding.Mesh(jax.devices("cpu")[:2], "nodes"))

    @jax.jit
    def run(parameters, inputs, cotangent, edges):
        out, pullback = jax.vjp(lambda *moving: function(*moving, edges), parameters, inputs)
        return out, pullback(cotangent)

    random, shapes = (
        np.random.default_rng(1),
        {path: value.shape for path, value in case.parameters().items()},
    )
    for of_x, of_parameters, of_cotangent in MAGNITUDES:
        parameters = {path: draw(random, shape, of_parameters, dtype) for path, shape in shapes.items()}
        inputs = {"x": draw(random, (NODES, 4), of_x, dtype)}
        if "edge_data" in case.inputs():
            shape = (EDGES.shape[1], *case.inputs()["edge_data"].shape[1:])
            inputs["edge_data"] = np.abs(draw(random, shape, of_x, dtype))
        p, i = jax.tree.map(lambda array: array.astype(np.float64), (parameters, inputs))
        listed = list(zip(*EDGES, case.edge_data(i, EDGES.shape[1]), strict=True))
        with np.errstate(over="ignore"):  # in the gate's sigmoid
            exact = getattr(layer_reference, case.kind)(p, i["x"], i["x"], listed, NODES, **case.options)
        arrays = parameters, inputs, draw(random, exact.shape, of_cotangent, dtype)

        out, gradients = run(*arrays, edges)
        assert_rounded_once(out, exact, dtype)
        _, expected = run(*jax.tree.map(lambda array: array.astype(np.float32), arrays), edges)
        jax.tree.map(functools.partial(assert_rounded_once, dtype=dtype), gradients, expected)


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize("method", ["segment", "scatter"])
def test_pools(method, dtype):
    random, batch = np.random.default_rng(2), np.repeat(np.arange(3), [3000, 1, 40])

    @jax.jit
    def run(x, cotangent):
        pools = {name: functools.partial(getattr(jgs.nn, name), batch=batch, method=method) for name in POOLS}
        return {name: (pool(x), jax.vjp(pool, x)[1](cotangent)[0]) for name, pool in pools.items()}

    for of_x, _, of_cotangent in MAGNITUDES:
        x, cotangent = draw(random, (len(batch), 2), of_x, dtype), draw(random, (3, 2), of_cotangent, dtype)
        for name, (out, gradient) in run(x, cotangent).items():
            reduce, graphs = POOLS[name], [np.float64(x[batch == i]) for i in range(3)]
            assert_rounded_once(out, [layer_reference.REDUCE[reduce](rows, axis=0) for rows in graphs], dtype)
            counted = [rows == rows.max(0) if reduce == "max" else np.ones_like(rows) for rows in graphs]
            shares = [rows / rows.sum(0) if reduce in ("mean", "max") else rows for rows in counted]
            assert_rounded_once(gradient, np.vstack(shares) * np.float64(cotangent)[batch], dtype)


def of_ones(kind, *widths, **options):
    return kind(*widths, kernel_init=nnx.initializers.ones, dtype=jnp.float16, rngs=nnx.Rngs(0), **options)


def test_gcn_at_the_centre_of_a_star():
    leaves = np.arange(1, 9459, dtype=np.int32)
    edges = np.hstack([[leaves, 0 * leaves], [0 * leaves, leaves]])
    out = jax.jit(of_ones(jgs.nn.GCNConv, 1, 1).__call__)(np.full((9459, 1), 10, np.float16), edges)
    assert out[0, 0] == np.float16(10 * 9458 / (2 * 9459) ** 0.5 + 10 / 9459) == 687.5


def test_gat_with_a_score_beyond_the_range():
    layer = of_ones(jgs.nn.GATConv, 1, 1, add_self_loops=False)
    layer.att_src[...] = jnp.full((1, 1), 8.0)
    assert jax.jit(layer.__call__)(np.float16([[1e4], [1]]), np.int32([[0], [1]])).tolist() == [[0], [1e4]]


def test_sage_with_neighbours_that_cancel():
    layer = of_ones(jgs.nn.SAGEConv, 2, 1, root_weight=False)
    x = np.float16([[4e4, 4e4], [-4e4, -4e4], [0, 0]])
    assert jax.jit(layer.__call__)(x, np.int32([[0, 1], [2, 2]])).tolist() == [[0]] * 3


def test_a_half_dtype_does_not_round_float32_operands():
    layer = of_ones(jgs.nn.GCNConv, 2, 1, normalize=False)
    x, weight = np.float32([[1e6 + 2, -1e6], [0, 0]]), np.float32([1e4])
    out = jax.jit(layer.__call__)(x, np.int32([[0], [1]]), weight)
    assert (out.dtype, out.tolist()) == (np.float16, [[0], [2e4]])


@pytest.mark.usefixtures("strict_promotion")
@pytest.mark.parametrize("param_dtype", [jnp.float16, jnp.float32])
def test_gin_returns_the_type_of_its_network(param_dtype):
    x, edges = np.full((2, 1), 4e4, np.float16), np.int32([[0], [1]])
    options = {"kernel_init": nnx.initializers.constant(0.25), "param_dtype": param_dtype}

    class Model(linen.Module):
        @linen.compact
        def __call__(self):
            return jgs.linen.GINConv(linen.Dense(1, **options))(x, edges)

    layer = jgs.nn.GINConv(nnx.Linear(1, 1, **options, rngs=nnx.Rngs(0)))
    for out in (layer(x, edges), Model().init_with_output(jax.random.key(0))[0]):
        assert (out.dtype, out.tolist()) == (param_dtype, [[1e4], [2e4]])
    out = jgs.nn.GINConv(lambda rows: rows / 4)(x, edges)
    assert (out.dtype, out.tolist()) == (np.float16, [[1e4], [2e4]])
