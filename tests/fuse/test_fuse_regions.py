"""The regions that become messages, and where their edges are sorted."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from fuse_support import EDGES, NODES, RECEIVERS, SENDERS, WIDTH, X, assert_close, kernels, layer, normal

import jgs
from jgs._compiler.program import flatten
from jgs._fuse import matching, whole_function

EDGE, MATRIX = normal(3, EDGES, WIDTH), normal(4, 3 * WIDTH, WIDTH) / 8
# A dense neighbour list, padded with N as jax-md pads it.
NEIGHBORS = np.random.default_rng(5).integers(0, NODES + 1, (NODES, 5), np.int32)


def check(program, *floats, ids=(SENDERS, RECEIVERS), backend="auto"):
    """Compares values and gradients with the original's."""

    def run(fn):
        def loss(floats, ids):
            out = fn(*floats, *ids)
            return sum(jnp.sin(leaf).sum() for leaf in jax.tree.leaves(out)), out

        return jax.jit(jax.grad(loss, has_aux=True))(floats, ids)

    with jax.default_matmul_precision("highest"):
        assert_close(run(jgs.fuse(program, backend=backend)), run(program))


def block(x, edge, matrix, senders, receivers):
    new = jax.nn.standardize(jax.nn.relu(jnp.concatenate([edge, x[senders], x[receivers]], 1) @ matrix))
    return jax.ops.segment_sum(new, senders, NODES) - jax.ops.segment_sum(new, receivers, NODES), edge + new


@pytest.mark.slow
def test_a_block_with_two_sums_and_a_result_for_each_edge_is_one_message(backend):
    report = jgs.fusion_report(block, X, EDGE, MATRIX, SENDERS, RECEIVERS)
    [site] = report.fused
    assert site.kernel == "propagate" and (EDGES, WIDTH) in site.stored and "still stores" in str(site)
    assert len(report.moved) == 1 and "to the nodes" in str(report)
    check(block, X, EDGE, MATRIX, backend=backend)


def test_the_first_layer_multiplies_each_node_once():
    args = X, EDGE, MATRIX, SENDERS, RECEIVERS
    text = jax.jit(jgs.fuse(block, backend="xla")).lower(*args).as_text()
    rows = [
        line.rpartition("tensor<")[2].partition("x")[0] for line in text.splitlines() if "dot_general" in line
    ]
    assert f"{3 * WIDTH}xf32" not in text and rows.count(str(EDGES)) == 1 and str(NODES + 2) in rows


@pytest.mark.parametrize(
    "program",
    [
        lambda x, matrix, s, d: jax.vmap(lambda i, j, e: matrix.T @ jnp.concatenate([e, x[i], x[j]]))(
            s, d, EDGE
        ),
        lambda x, matrix, s, d: jnp.concatenate([(y := jnp.stack([x, -x], 1))[s], y[d]], 2) @ matrix[WIDTH:],
        lambda x, matrix, s, d: jnp.concatenate([x[NEIGHBORS], x[:, None].repeat(5, 1)], 2) @ matrix[WIDTH:],
    ],
    ids=["matrix on the left", "batch axis", "dense list"],
)
@pytest.mark.slow
def test_other_forms_of_a_first_layer_move_too(program):
    assert len(jgs.fusion_report(program, X, MATRIX, SENDERS, RECEIVERS).moved) == 1
    check(program, X, MATRIX)


def test_an_mlp_is_part_of_the_message():
    def program(x, matrix, senders, receivers):
        hidden = jax.nn.silu(jnp.concatenate([x[senders], x[receivers]], 1) @ matrix[WIDTH:])
        return jax.ops.segment_sum(jax.nn.standardize(hidden @ matrix[:WIDTH]), receivers, NODES)

    [site] = jgs.fusion_report(program, X, MATRIX, SENDERS, RECEIVERS).fused
    assert (site.kernel, site.stored) == ("propagate", ())
    check(program, X, MATRIX)


def test_layers_with_moved_products_share_their_sorts():
    def count(layers):
        def program(x, senders, receivers, sizes):
            for _ in range(layers):
                graphs = jnp.repeat(jnp.arange(2), sizes, total_repeat_length=EDGES)
                hidden = jnp.tanh(jnp.concatenate([x[senders], x[receivers], x[:2][graphs]], 1) @ MATRIX)
                x = jax.ops.segment_sum(hidden @ MATRIX[:WIDTH], receivers, NODES)
            return x

        return len([*sorts(jax.make_jaxpr(jgs.fuse(program))(X, SENDERS, RECEIVERS, np.int32([9, 31])))])

    assert count(3) == count(1) > 0


def test_pytrees_of_features_and_a_sliced_filter_store_nothing_wide():
    def program(features, radial, matrix, senders, receivers):
        rows, weights = jax.tree.map(lambda x: x[senders], features), radial @ matrix
        messages = {
            "scalar": rows["scalar"] * weights[:, :WIDTH] + weights[:, -2:].sum(1, keepdims=True),
            "vector": rows["vector"] * weights[:, WIDTH : 2 * WIDTH, None],
        }
        return jax.tree.map(lambda each: jax.ops.segment_sum(each, receivers, NODES), messages)

    args = {"scalar": X, "vector": normal(6, NODES, WIDTH, 3)}, normal(7, EDGES, 4), normal(8, 4, 3 * WIDTH)
    [site] = jgs.fusion_report(program, *args, SENDERS, RECEIVERS).fused
    assert (site.kernel, site.stored) == ("propagate", ())
    check(program, *args)


def test_attention_with_one_head_is_one_message():
    def program(x, senders, receivers):
        scores = (jax.nn.leaky_relu(x[senders] + x[receivers]) * x[0]).sum(-1)
        powers = jnp.exp(scores - jax.ops.segment_max(scores, receivers, NODES)[receivers])
        weights = powers / jax.ops.segment_sum(powers, receivers, NODES)[receivers]
        return jax.ops.segment_sum(x[senders] * weights[:, None], receivers, NODES)

    assert kernels(program, X, SENDERS, RECEIVERS) == ["propagate"]
    check(program, X)


def test_a_sum_of_outer_products_needs_no_gather():
    def program(radial, direction, _, receivers):
        return jax.ops.segment_sum(radial[:, None] * direction[:, :, None], receivers, NODES)

    args = EDGE, normal(6, EDGES, 3)
    [site] = jgs.fusion_report(program, *args, SENDERS, RECEIVERS).fused
    assert (site.kernel, site.stored) == ("propagate", (EDGE.shape,))
    check(program, *args)


def test_rows_on_edges_may_be_their_own_matrix():
    def loss(x, edge, senders, receivers):
        rows = jnp.tanh(edge)
        overlaps = jnp.einsum("ef,gf->eg", rows, rows)[:, :WIDTH]
        return (jax.ops.segment_sum(jnp.tanh(x[senders] * overlaps), receivers, NODES) ** 2).sum()

    gradient, args = jax.grad(loss, (0, 1)), (X, EDGE, SENDERS, RECEIVERS)
    assert_close(jax.jit(jgs.fuse(gradient))(*args), jax.jit(gradient)(*args))


def test_a_batch_axis_may_come_first():
    def program(x, senders, receivers):
        return jnp.zeros_like(x).at[:, receivers].add(jnp.tanh(x[:, senders] - x[:, receivers]))

    x = normal(9, EDGES, NODES, WIDTH)  # The batch is as long as the edge list.
    assert kernels(program, x, SENDERS, RECEIVERS) == ["propagate"]
    check(program, x)


@pytest.mark.thorough
def test_a_dense_neighbour_list(backend):
    def program(x, by_column, neighbors):
        messages = jnp.tanh(x[neighbors] - x[:, None]) * by_column
        return jnp.where((neighbors < NODES)[..., None], messages, 0).sum(1)

    by_column = normal(10, 5, WIDTH)
    assert kernels(program, X, by_column, NEIGHBORS) == ["propagate"]
    check(program, X, by_column, ids=[NEIGHBORS], backend=backend)


def test_attention_over_a_dense_neighbour_list():
    def program(x, neighbors):
        messages = jnp.tanh(x[neighbors] - x[:, None])
        weights = jax.nn.softmax(messages[..., :3], axis=1)
        return (weights[..., None] * messages[:, :, None]).sum(1)

    check(program, X, ids=[NEIGHBORS])


def test_a_custom_rule_inside_a_message_is_kept():
    rounded = jax.custom_jvp(lambda x: jnp.floor(x))
    rounded.defjvp(lambda primals, tangents: (rounded(*primals), 3 * tangents[0]))
    centred = jax.custom_jvp(lambda x: jnp.tanh(x))  # Its rule mixes the edges, so it must stay outside.
    centred.defjvp(lambda primals, tangents: (centred(*primals), tangents[0] - tangents[0].mean(0)))

    def program(function):
        return lambda x, senders, receivers: jax.ops.segment_sum(function(x[senders]), receivers, NODES)

    assert kernels(program(rounded), X, SENDERS, RECEIVERS) == ["propagate"]
    assert kernels(program(centred), X, SENDERS, RECEIVERS) == ["gather", "segment_reduce"]
    check(program(rounded), X)
    check(program(centred), X)


def sorts(jaxpr, inside=False):
    """For each sort of a jaxpr, whether it is inside a loop or a checkpoint."""
    for step in flatten(jaxpr).steps:
        if step.name == "jit" and step.params["name"] == "jgs_sort":
            yield inside
        for body in jax.extend.core.jaxprs_in_params(step.params):
            yield from sorts(body, inside or step.name != "jit")


@pytest.mark.parametrize(
    "repeat",
    [
        lambda f, x: jax.lax.scan(lambda x, _: (jax.checkpoint(f)(x), None), x, length=2)[0],
        lambda f, x: jax.lax.while_loop(lambda s: s[0] < 2, lambda s: (s[0] + 1, f(s[1])), (0, x))[1],
        lambda f, x: jax.checkpoint(lambda x: f(f(x)))(x),
    ],
    ids=["scan", "while", "checkpoint"],
)
def test_edges_are_sorted_outside_loops_and_constant_ones_while_tracing(repeat):
    def program(x, ends):
        return repeat(lambda x: layer(x, ends[0], ends[1]), x)

    ends = np.stack([SENDERS, RECEIVERS])
    assert list(sorts(jax.make_jaxpr(jgs.fuse(program))(X, ends))) == [False]
    assert_close(jax.jit(jgs.fuse(program))(X, ends), layer(layer(X)))
    for constant in (jgs.fuse(lambda x: program(x, ends)), lambda x: jgs.fuse(program)(x, ends)):
        assert not list(sorts(jax.make_jaxpr(constant)(X)))
        assert_close(jax.jit(constant)(X), layer(layer(X)))


def test_edges_that_change_in_a_loop_are_sorted_there():
    def program(x, ends):
        return jax.lax.scan(lambda x, pair: (layer(x, *pair), None), x, ends)[0]

    ends = np.stack([[SENDERS, RECEIVERS], [RECEIVERS, SENDERS]])
    assert_close(jax.jit(jgs.fuse(program))(X, ends), layer(layer(X), RECEIVERS, SENDERS))


def test_equal_layers_are_traced_once():
    def program(x, *ends):
        for _ in range(3):
            x = jax.ops.segment_sum(jax.nn.relu(x[ends[0]] - x[ends[1]]), ends[1], NODES)
        return x

    equations = jax.make_jaxpr(jgs.fuse(program))(X, SENDERS, RECEIVERS).eqns
    assert [each.params["name"] for each in equations] == ["jgs_sort", *["jgs_region"] * 3]
    assert len({id(each.params["jaxpr"]) for each in equations[1:]}) == 1


@pytest.mark.parametrize(
    "platform, enough, too_little",
    [("cuda", (10**6, 4, 32), [(10**6, 1, 32), (10**4, 4, 32)]), ("cpu", (10**4, 1, 32), [(10**6, 4, 8)])],
)
def test_only_enough_work_repays_a_sort(monkeypatch, platform, enough, too_little):
    monkeypatch.undo()
    monkeypatch.setattr(whole_function._backends, "default_platform", lambda: platform)
    monkeypatch.setattr(matching.Settings, "chosen", "pallas")

    def report(edges, layers, width, backend="auto"):
        def program(x, senders, receivers):
            for _ in range(layers):
                x = jax.ops.segment_sum(x[senders], receivers, len(x))
            return x

        x, ids = jax.ShapeDtypeStruct((edges // 10, width), "f4"), jax.ShapeDtypeStruct((edges,), "i4")
        return jgs.fusion_report(jgs.fuse(program, backend=backend), x, ids, ids)

    assert len(report(*enough).fused) == enough[1]
    for sizes in too_little:
        assert not report(*sizes).fused and "too little work" in report(*sizes).left[-1].reason
        assert report(*sizes, backend="pallas").fused


@pytest.mark.parametrize(
    ("edges", "nodes", "dtype", "is_taken"),
    [
        (10**6, 3000, "float32", True),
        (10**6, 10**5, "bfloat16", True),
        (10**6, 10**5, "float32", False),
        (10**4, 30, "float32", False),
    ],
)
def test_a_gpu_takes_narrow_scatters_where_atomics_are_slow(monkeypatch, edges, nodes, dtype, is_taken):
    monkeypatch.undo()
    monkeypatch.setattr(whole_function._backends, "default_platform", lambda: "cuda")
    monkeypatch.setattr(matching.Settings, "chosen", "pallas")
    terms, ids = jax.ShapeDtypeStruct((edges,), jnp.dtype(dtype)), jax.ShapeDtypeStruct((edges,), "i4")
    found = kernels(lambda terms, ids: jax.ops.segment_sum(terms, ids, nodes), terms, ids)
    assert found == ["segment_reduce"] * is_taken
