"""`propagate` under JAX's transforms, with modules, on several devices, and with bad arguments."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import programs
import pytest
import sample_graphs
from operations import assert_close, stack
from plain_messages import plain

import jgs

GRAPHS = [sample_graphs.small(seed, (8, 8, 32)) for seed in range(2)]
GRAPH = GRAPHS[0]
RNG = np.random.default_rng(0)
X, EDGE, MATRIX = (RNG.normal(size=shape).astype(np.float32) for shape in ((8, 16), (32, 16), (16, 16)))
REDUCE = ("mean", "none")


def layer(run, x, edge, matrix):
    def message(source, destination, edge):
        out = jnp.tanh((edge * source) @ matrix / 4 + destination)
        return out * source, out.sum()

    return run(message, reduce=REDUCE, source=x, destination=x, edge=edge)


def loss(run, *arrays):
    return sum(jnp.sin(each).sum() for each in layer(run, *arrays))


def ours(edges, backend="auto"):
    return functools.partial(jgs.propagate, edge_index=edges, backend=backend)


def theirs(graph):
    return functools.partial(plain, graph=graph)


gradients = jax.grad(loss, (1, 2, 3))
TRANSFORMS = {
    "jvp": lambda f: lambda *arrays: jax.jvp(f, arrays, arrays),
    "checkpoint": lambda f: jax.grad(jax.checkpoint(f), (0, 1, 2)),
    "scan": lambda f: jax.grad(
        lambda x, *rest: jax.lax.scan(lambda x, _: (x * jnp.cos(f(x, *rest) / 9), None), x, length=2)[
            0
        ].sum(),
        (0, 2),
    ),
    "hessian": lambda f: (
        lambda x, edge, matrix: jax.hessian(lambda scale: f(x * scale[0], edge, matrix * scale[1]))(
            jnp.ones(2)
        )
    ),
    "third order": lambda f: (
        lambda x, *rest: jax.grad(jax.grad(jax.grad(lambda scale: f(x * scale, *rest))))(0.5)
    ),
}


@pytest.mark.thorough
@pytest.mark.parametrize("name", TRANSFORMS)
@pytest.mark.slow
def test_transforms(name, backend):
    got, want = (
        jax.jit(TRANSFORMS[name](functools.partial(loss, run)))(X, EDGE, MATRIX)
        for run in (ours(GRAPH.index, backend), theirs(GRAPH))
    )
    assert_close(got, jax.device_get(want), slack=10)


@pytest.mark.thorough
@pytest.mark.parametrize(
    "axes",
    [(None, 0, None, None), (None, None, None, 0), (0, 0, 0, None), (0, None, 0, None), (0, 0, 0, 0)],
    ids=str,
)
@pytest.mark.slow
def test_vmap_inside_and_outside_grad(axes, backend):
    given = GRAPH.index, X, EDGE, MATRIX
    members = [
        given,
        [
            other if axis == 0 else first
            for first, other, axis in zip(given, (GRAPHS[1].index, -X, 2 * EDGE, MATRIX.T), axes, strict=True)
        ],
    ]
    batch = [
        first if axis is None else np.stack([first, other])
        for first, other, axis in zip(*members, axes, strict=True)
    ]
    graphs = GRAPHS if axes[0] == 0 else [GRAPH] * 2
    expected = stack(
        [gradients(theirs(graph), *member[1:]) for graph, member in zip(graphs, members, strict=True)]
    )
    inside = jax.vmap(lambda edges, *arrays: gradients(ours(edges, backend), *arrays), axes)
    assert_close(jax.jit(inside)(*batch), expected, slack=4)
    mapped = jax.vmap(lambda edges, *arrays: loss(ours(edges, backend), *arrays), axes)
    summed = tuple(each if axis == 0 else each.sum(0) for each, axis in zip(expected, axes[1:], strict=True))
    assert_close(jax.jit(jax.grad(lambda *arrays: mapped(*arrays).sum(), (1, 2, 3)))(*batch), summed, slack=4)


@pytest.mark.slow
def test_a_batch_of_tall_tables_on_one_graph():
    graph, tables = sample_graphs.small(0, (90, 90, 32)), RNG.normal(size=(2, 90, 16)).astype(np.float32)
    got, want = (
        jax.vmap(functools.partial(layer, run), (0, None, None))(tables, EDGE, MATRIX)
        for run in (ours(graph.index), theirs(graph))
    )
    assert_close(got, jax.device_get(want), slack=4)


def test_a_call_outside_jit_sees_new_parameters_and_does_not_compile_again(caplog):
    held = {}

    def message(source, destination, edge):
        return jax.nn.relu(source * edge * held["scale"])

    results = []
    for scale in (1, 2):
        held["scale"] = jnp.full(16, scale, float)
        caplog.clear()
        with jax.log_compiles():
            results.append(jgs.propagate(message, GRAPH.index, source=X, edge=EDGE))
    assert "Compiling" not in caplog.text
    np.testing.assert_array_equal(2 * results[0], results[1])


def test_the_same_bits_on_every_run(backend):
    if backend == "xla":
        pytest.skip("backend='xla' uses atomics on a GPU")

    def total(table, x, kinds):
        return (
            jgs.propagate(
                lambda s, d, e: jnp.tanh(s * table[e]), GRAPH.index, source=x, edge=kinds, backend=backend
            )
            ** 2
        ).sum()

    function, arguments = jax.jit(jax.grad(total, (0, 1))), (MATRIX, X, np.arange(32) % 3)
    assert len({b"".join(np.asarray(each).tobytes() for each in function(*arguments)) for _ in range(3)}) == 1
    assert backend not in ("pallas", "triton") or "stablehlo.scatter" not in programs.lowered_text(
        function, *arguments
    )


def test_linen_modules_make_their_parameters_as_usual():
    linen = pytest.importorskip("flax.linen")

    class Model(linen.Module):
        run: object

        @linen.compact
        def __call__(self, x):
            outside = linen.Dense(4)
            return self.run(
                lambda s, d, e: outside(linen.relu(linen.Dense(9)(jnp.concatenate([s, d])))),
                source=x,
                destination=x,
            )

    models = [Model(run) for run in (ours(GRAPH.index), theirs(GRAPH))]
    variables, expected = (jax.jit(model.init)(jax.random.key(0), X) for model in models)
    assert_close(variables, jax.device_get(expected))
    got, want = (
        jax.jit(jax.grad(lambda variables, model=model: (model.apply(variables, X) ** 2).sum()))(variables)
        for model in models
    )
    assert_close(got, jax.device_get(want))
    assert jgs.fusion_report(models[0].apply, variables, X).fused


def test_a_linen_module_may_read_its_state_but_not_set_it():
    linen = pytest.importorskip("flax.linen")

    class Model(linen.Module):
        @linen.compact
        def __call__(self, training):
            inner, outer = linen.BatchNorm(not training), linen.BatchNorm(False)
            return jgs.propagate(lambda source, *_: inner(source), GRAPH.index, source=outer(X))

    variables = Model().init(jax.random.key(0), False)
    out, _ = Model().apply(variables, False, mutable="batch_stats")
    assert_close(out, plain(lambda source, *_: source, GRAPH, source=jax.nn.standardize(X, 0)), slack=20)
    with pytest.raises(ValueError, match=r"sets the variable \['batch_stats'\]\['BatchNorm_0'\]"):
        Model().apply(variables, True, mutable="batch_stats")


def test_nnx_modules():
    nnx = pytest.importorskip("flax.nnx", exc_type=ImportError)
    rngs = nnx.Rngs(0)
    model = nnx.Sequential(nnx.Linear(16, 9, rngs=rngs), nnx.LayerNorm(9, rngs=rngs), nnx.gelu)

    def gradient(run):
        return jax.tree.leaves(
            nnx.jit(
                nnx.grad(lambda model: (run(lambda s, d, e: model(s * e), source=X, edge=EDGE) ** 2).sum())
            )(model)
        )

    assert_close(gradient(ours(GRAPH.index)), jax.device_get(gradient(theirs(GRAPH))), slack=4)


def test_an_equinox_module_is_a_message():
    eqx = pytest.importorskip("equinox")

    class Message(eqx.Module):
        mlp: eqx.nn.MLP

        def __call__(self, source, destination, edge):
            return self.mlp(source - destination)

    def gradient(run):
        model = Message(eqx.nn.MLP(16, 4, 9, 1, key=jax.random.key(0)))
        return jax.tree.leaves(
            eqx.filter_jit(eqx.filter_grad(lambda model: (run(model, source=X, destination=X) ** 2).sum()))(
                model
            )
        )

    assert_close(gradient(ours(GRAPH.index)), jax.device_get(gradient(theirs(GRAPH))))


def on_mesh():
    return jax.make_mesh(
        (4,), ("devices",), (jax.sharding.AxisType.Explicit,), devices=jax.devices("cpu")[:4]
    )


@pytest.mark.parametrize(
    "backend", ["cpu", pytest.param("pallas_interpret", marks=pytest.mark.thorough)], indirect=True
)
@pytest.mark.parametrize(
    "split", ["edges", "prepared edges", "edge operand", "partition", "shard_map", "batch"]
)
@pytest.mark.slow
def test_several_devices(split, backend):
    mesh, arrays = on_mesh(), [X, EDGE, MATRIX]
    expected = jax.device_get(gradients(theirs(GRAPH), *arrays))
    edges, function = GRAPH.index, lambda edges, *arrays: gradients(ours(edges, backend), *arrays)
    with jax.set_mesh(mesh):
        if split == "partition":
            edges = jgs.distributed.partition(edges, 8, mesh)
        elif split == "batch":
            edges, one = jax.device_put(np.stack([edges] * 4), jax.P("devices")), function

            def function(*given):
                return jax.tree.map(lambda each: each.mean(0), jax.vmap(one, (0, None, None, None))(*given))

        else:
            arrays[1] = jax.device_put(EDGE, jax.P("devices"))
            edges = edges if split == "edge operand" else jax.device_put(edges, jax.P(None, "devices"))
            edges = jgs.prepare(edges, 8) if split == "prepared edges" else edges
        if split == "shard_map":

            @jax.shard_map(
                in_specs=(jax.P(None, "devices"), jax.P(), jax.P("devices"), jax.P()),
                out_specs=(jax.P(), jax.P("devices")),
            )
            def mapped(edges, *arrays):
                return layer(ours(jgs.prepare(edges, 8, axis_name="devices"), backend), *arrays)

            function = jax.grad(lambda *given: sum(jnp.sin(each).sum() for each in mapped(*given)), (1, 2, 3))
        lowered = jax.jit(function).lower(edges, *arrays)
        assert_close(lowered.compile()(edges, *arrays), expected, slack=4)
    assert "propagate" in programs.kernel_names(lowered.as_text(debug_info=True), backend)


def test_split_features_are_right_though_not_fused():
    def gated(run, x):
        return run(lambda s, d, e: jnp.tanh(s + d) * s, source=x, destination=x)

    expected = np.asarray(gated(theirs(GRAPH), X))
    with jax.set_mesh(on_mesh()):
        assert_close(
            jax.jit(functools.partial(gated, ours(GRAPH.index)))(jax.device_put(X, jax.P(None, "devices"))),
            expected,
        )


@pytest.mark.slow
def test_export_with_symbolic_sizes():
    nodes, count = jax.export.symbolic_shape("nodes, edges")
    shapes = [
        jax.ShapeDtypeStruct(*each)
        for each in (((2, count), "i4"), ((nodes, 16), "f4"), ((count, 16), "f4"), ((16, 16), "f4"))
    ]
    exported = jax.export.export(jax.jit(lambda edges, *arrays: gradients(ours(edges, "xla"), *arrays)))(
        *shapes
    )
    assert_close(
        exported.call(GRAPH.index, X, EDGE, MATRIX),
        jax.device_get(gradients(theirs(GRAPH), X, EDGE, MATRIX)),
        slack=4,
    )


def temporary_bytes(function, *shapes):
    arguments = [jax.ShapeDtypeStruct(shape, "i4" if shape[0] == 2 else "f4") for shape in shapes]
    return jax.jit(function).lower(*arguments).compile().memory_analysis().temp_size_in_bytes


@pytest.mark.parametrize(
    "function",
    [
        lambda edges, x, w: jgs.propagate(lambda s, d, e: s * e, edges, source=x, edge=w),
        lambda edges, x, w: jgs.gather_segment_reduce(x, edges, edge_weight=w),
    ],
    ids=["propagate", "gather_segment_reduce"],
)
def test_a_weight_that_broadcasts_is_never_expanded(function):
    gradient = jax.grad(lambda *arrays: (function(*arrays) ** 2).sum(), (1, 2))
    assert temporary_bytes(gradient, (2, 100_000), (100, 9, 64), (100_000, 1, 64)) < 4 * 100_000 * 64 * 3
    x, w = X.reshape(8, 2, 8), EDGE[:, None, :8]
    assert_close(
        function(GRAPH.index, x, w), np.asarray(plain(lambda s, d, e: s * e, GRAPH, source=x, edge=w))
    )


def test_the_first_layer_of_an_mlp_runs_once_for_each_node():
    def function(edges, x, matrix):
        return jgs.propagate(
            lambda s, d, e: jnp.tanh(jnp.concatenate([s, d]) @ matrix), edges, source=x, destination=x
        )

    text = programs.lowered_text(function, GRAPH.index, X, np.ones((32, 5), np.float32))
    assert re.findall(r"stablehlo.dot_general.*-> tensor<(\w+)>", text) == ["8x5xf32"] * 2


def test_the_report_names_each_call_and_each_step_outside_the_kernel():
    def model(x, edge, matrix):
        def message(source, destination, edge):
            return jnp.sort(source * (edge @ matrix)) * destination, source * edge[0] + 1, source

        weighted = jgs.propagate(lambda s, d, e: s * e, GRAPH.index, source=x, edge=edge[:, 0])
        return weighted, jgs.propagate(
            message,
            GRAPH.index,
            ("sum", "max", "min"),
            source=x,
            destination=x,
            edge=edge,
            backend="pallas_interpret",
        )

    report = jgs.fusion_report(model, X, EDGE, MATRIX)
    assert [site.kernel for site in report.fused] == ["gather_segment_reduce"] * 2 + ["propagate"]
    assert [site.operation for site in report.left] == ["dot_general", "sort"]
    assert "matrix product" in report.left[0].reason
    line = model.__code__.co_firstlineno
    assert (
        f"{__file__}:{line + 2}:" in report.left[0].source
        and f"{__file__}:{line + 4}:" in report.fused[0].source
    )


@pytest.mark.parametrize(
    ("options", "error", "text"),
    [
        (
            {"edge": {"radial": EDGE[:30]}},
            ValueError,
            r"edge\['radial'\] has 30 rows, but there are 32 edges",
        ),
        ({"source": [X, X[:3]]}, ValueError, r"source\[1\] has 3 rows, but there are 8 sources"),
        (
            {"destination": X, "num_segments": 9},
            ValueError,
            "destination has 8 rows, but there are 9 destinations",
        ),
        ({"source": None}, TypeError, "cannot count the nodes"),
        ({"edge": {"cutoff": 2.0}}, ValueError, r"edge\['cutoff'\] must have a row for each"),
        ({"reduce": "prod"}, ValueError, "Unknown reduce 'prod'"),
        ({"reduce": None}, ValueError, "Unknown reduce None"),
        ({"reduce": ("sum", "max")}, ValueError, "but message returns"),
        ({"message": lambda s, d, e: s > 0}, TypeError, r"the message's result \(bool\)"),
        ({"message": X}, TypeError, "message must be a function"),
    ],
)
def test_refusals(options, error, text):
    with pytest.raises(error, match=text):
        jgs.propagate(**{"message": lambda s, d, e: s, "edge_index": GRAPH.index, "source": X} | options)


def test_the_counts_of_nodes():
    def count(**options):
        return jgs.propagate(lambda s, d, e: 1.0, jnp.array([[0, 4], [1, 1]]), **options).tolist()

    assert count(num_segments=2) == count(destination=np.ones(2)) == [0, 1]
    assert count(source=np.ones(5), destination=np.ones(2)) == [0, 2]
    assert count(source=np.ones(5)) == [0, 2, 0, 0, 0]
