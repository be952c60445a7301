"""What a message may close over: NumPy arrays, random keys, modules' state, refs and split parameters."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax, random
from operations import assert_close

import jgs

NODES, EDGES, WIDTH = 8, 32, 16
RNG = np.random.default_rng(0)
SOURCES, DESTINATIONS = INDEX = jnp.asarray(RNG.integers(NODES, size=(2, EDGES), dtype=np.int32))
X, MATRIX = (RNG.normal(size=(rows, WIDTH)).astype(np.float32) for rows in (NODES, WIDTH))
KEY = random.key(0)
REMEDY = r"all edges share.*split\(key, num_edges\)"


def ours(message, x=X, edge=None, index=INDEX):
    return jgs.propagate(message, index, "none", source=x, destination=x, edge=edge)


def by_vmap(message, x=X, edge=None):
    return jax.vmap(message)(x[SOURCES], x[DESTINATIONS], edge)


def summed(messages):
    return jax.ops.segment_sum(messages, DESTINATIONS, NODES)


@pytest.mark.parametrize(
    "how", ["directly", "in a jit", "in a checkpoint", "under fuse", "under fuse in a jit"]
)
@pytest.mark.parametrize(
    ("others", "dtype"), [(0, np.float32), (0, np.float64), (2, np.float64), (2, np.int64), (0, bool)]
)
def test_a_numpy_array_may_change_between_calls(others, dtype, how):
    mask = np.empty(WIDTH, dtype)

    def call():
        masked = jax.jit(lambda h: h * mask) if " a " in how else lambda h: h * mask
        masked = jax.checkpoint(masked) if how == "in a checkpoint" else masked
        if "fuse" in how:
            return jgs.fuse(lambda x: summed(masked(jnp.tanh(x[SOURCES]) * x[DESTINATIONS])))(X)
        return summed(ours(lambda s, d, e: masked(jnp.tanh(s) * d)))

    for feature in (0, 1, 0):
        mask[:], mask[feature] = others, 1
        assert_close(call(), np.asarray(summed(np.tanh(X[SOURCES]) * X[DESTINATIONS] * mask)), slack=4)


@pytest.mark.parametrize("others", [0, 2])
def test_a_pullback_keeps_the_numpy_array_of_its_call(others):
    mask = np.where(np.arange(WIDTH) == 0, 1, others).astype(np.float32)
    (_, got), (_, want) = (
        jax.vjp(functools.partial(run, lambda s, d, e, held=held: jnp.tanh(s * held) * d), X)
        for run, held in ((ours, mask), (by_vmap, mask.copy()))
    )
    mask[:] = 5
    assert_close(got(X[SOURCES]), jax.device_get(want(X[SOURCES])), slack=4)


def test_a_new_key_or_counter_compiles_nothing(caplog):
    ids = jnp.arange(EDGES)
    for key, count in [(random.PRNGKey(seed), jnp.array(seed)) for seed in (2**20 + 1, 2**20 + 2)]:
        key = key + 1  # Neither half is 0.
        caplog.clear()
        with jax.log_compiles():
            ours(lambda s, d, e, k=key, n=count: s * random.uniform(random.fold_in(k, e + n)), edge=ids)
    assert "Compiling" not in caplog.text


def noisy(key, row):
    return row * random.normal(key, row.shape)


def in_scan(key, row):
    def body(carry, _):
        key, used = random.split(carry[0])
        return (key, noisy(used, carry[1])), None

    return lax.scan(body, (key, row), length=2)[0][1]


def after_scan(key, row):
    return noisy(
        *lax.scan(lambda carry, _: ((random.split(carry[0])[0], carry[1] * 2), None), (key, row), length=2)[0]
    )


DRAWS = {
    "normal": noisy,
    "gamma": lambda key, row: random.gamma(key, 1 + row * row),
    "poisson": lambda key, row: row * random.poisson(key, 3.0),
    "uint32 key": lambda key, row: noisy(random.key_data(key), row),
    "checkpoint": jax.checkpoint(noisy),
    "cond": lambda key, row: lax.cond(row[0] > 0, noisy, lambda _, row: row, key, row),
    "while": lambda key, row: lax.while_loop(
        lambda carry: carry[0] < 2,
        lambda carry: (carry[0] + 1, noisy(random.fold_in(key, carry[0]), carry[1])),
        (0, row),
    )[1],
    "in a scan": in_scan,
    "after a scan": after_scan,
}


@pytest.mark.parametrize("name", DRAWS)
def test_a_key_that_all_edges_share_is_refused(name):
    for call in (lambda run: run(KEY), lambda run: jax.jit(run)(KEY), lambda run: run(None)):
        with pytest.raises(ValueError, match=rf"at \S*test_propagate_capture.py:\d+.*{REMEDY}"):
            call(lambda key: ours(lambda s, d, e: DRAWS[name](random.key(1) if key is None else key, s)))


@pytest.mark.parametrize("name", DRAWS)
def test_a_key_for_each_edge_is_accepted(name):
    keys = random.split(KEY, EDGES)
    found = jax.eval_shape(lambda keys: ours(lambda s, d, key: DRAWS[name](key, s), edge=keys), keys)
    assert found.shape == (EDGES, WIDTH)


@pytest.mark.parametrize("kind", ["keys", "uint32 keys", "ids"])
def test_the_remedy_gives_the_numbers_of_vmap(kind):
    keys = random.split(KEY, EDGES)
    edge = {"keys": keys, "uint32 keys": random.key_data(keys), "ids": jnp.arange(EDGES)}[kind]

    def message(source, destination, edge):
        return noisy(random.fold_in(KEY, edge) if kind == "ids" else edge, source * destination)

    got, want = (
        jax.jit(jax.value_and_grad(lambda x, run=run: run(message, x, edge).sum()))(X)
        for run in (ours, by_vmap)
    )
    assert_close(got, jax.device_get(want), slack=10)


@pytest.mark.usefixtures("small_graphs_are_fused")
def test_fuse_keeps_the_meaning_of_random_numbers():
    def layer(x, key):
        rows = jax.vmap(lambda row: noisy(key, row))(x[SOURCES])
        return summed(noisy(key, jnp.tanh(rows)) * x[DESTINATIONS])

    assert "propagate" in [site.kernel for site in jgs.fusion_report(layer, X, KEY).fused]
    assert_close(jax.jit(jgs.fuse(layer))(X, KEY), np.asarray(jax.jit(layer)(X, KEY)), slack=4)


@pytest.mark.parametrize("mutable", [False, True])
def test_linen_dropout_is_refused(mutable):
    linen = pytest.importorskip("flax.linen", exc_type=ImportError)

    class Model(linen.Module):
        @linen.compact
        def __call__(self, training):
            return ours(lambda s, d, e: linen.Dropout(0.5)(linen.Dense(4)(s), not training))

    variables = jax.jit(lambda: Model().init(KEY, False))()
    assert Model().apply(variables, False).shape == (EDGES, 4)
    with pytest.raises(ValueError, match=REMEDY):
        Model().apply(variables, True, rngs={"dropout": KEY}, mutable=mutable)


def test_nnx_dropout_and_batch_norm_are_refused():
    nnx = pytest.importorskip("flax.nnx", exc_type=ImportError)
    dropout, norm = nnx.Dropout(0.5, rngs=nnx.Rngs(0)), nnx.BatchNorm(WIDTH, rngs=nnx.Rngs(0))
    with pytest.raises(ValueError, match=REMEDY):
        ours(lambda s, d, e: dropout(s))
    with pytest.raises(ValueError, match="running averages"):
        ours(lambda s, d, e: norm(s[None]))


def test_equinox_dropout_is_refused():
    dropout = pytest.importorskip("equinox", exc_type=ImportError).nn.Dropout(0.5)
    with pytest.raises(ValueError, match=REMEDY):
        ours(lambda s, d, e: dropout(s, key=KEY))


def test_haiku_dropout_is_refused_but_a_key_may_be_drawn():
    hk = pytest.importorskip("haiku", exc_type=ImportError)
    with pytest.raises(ValueError, match=REMEDY):
        hk.transform(lambda: ours(lambda s, d, e: hk.dropout(hk.next_rng_key(), 0.5, s))).apply({}, KEY)

    def model():
        ours(lambda s, d, e: noisy(random.fold_in(hk.next_rng_key(), e), s), edge=np.arange(EDGES))
        return random.key_data(hk.next_rng_key())

    first = hk.transform(lambda: random.key_data(hk.next_rng_key())).apply({}, KEY)
    assert not np.array_equal(hk.transform(model).apply({}, KEY), first)


def test_fuse_passes_on_the_keys_that_haiku_has_used():
    hk = pytest.importorskip("haiku", exc_type=ImportError)

    def model(wrap):
        first = wrap(lambda x: summed(hk.dropout(hk.next_rng_key(), 0.5, x[SOURCES])))(X)
        return hk.dropout(hk.next_rng_key(), 0.5, first)

    got, want = (hk.transform(model).apply({}, KEY, wrap) for wrap in (jgs.fuse, lambda f: f))
    assert_close(got, np.asarray(want))


@pytest.mark.parametrize("inside", ["message", "fuse"])
def test_a_haiku_module_may_read_its_state_but_not_set_it(inside):
    hk = pytest.importorskip("haiku", exc_type=ImportError)

    @hk.transform_with_state
    def model(sets):
        def scale(x):
            factor = hk.get_state("factor", (), init=jnp.ones)
            if sets:
                hk.set_state("factor", factor + x.sum())
            return x * factor

        return ours(lambda s, d, e: scale(s)) if inside == "message" else jgs.fuse(scale)(X[SOURCES])

    assert model.init(KEY, True)[1] == {"~": {"factor": 1}}
    state = {"~": {"factor": jnp.array(2.0)}}
    np.testing.assert_array_equal(model.apply({}, state, None, False)[0], 2 * X[SOURCES])
    with pytest.raises(ValueError, match=r"sets the variable \['~'\]\['factor'\]"):
        model.apply({}, state, None, True)


READS = {
    "whole": lambda ref, s, d: jnp.tanh(s @ ref[...] / 4) * d * ref[0],
    "by the edge": lambda ref, s, d: ref[jnp.argmax(s)] * d,
    "in a loop": lambda ref, s, d: lax.scan(lambda h, i: (h * ref[i], None), s * d, jnp.arange(2))[0],
}


@pytest.mark.parametrize("name", READS)
def test_a_message_reads_a_ref(name):
    ref = jax.new_ref(jnp.asarray(MATRIX))

    def loss(run, x):
        return jnp.sin(run(lambda s, d, e: READS[name](ref, s, d), x)).sum()

    got, want = (jax.jit(jax.value_and_grad(functools.partial(loss, run))) for run in (ours, by_vmap))
    for _ in range(2):
        assert_close(got(X), jax.device_get(want(X)), slack=10)
        assert_close(loss(ours, X), np.asarray(want(X)[0]), slack=10)
        ref[...] = ref[...].T
    assert bool(jgs.fusion_report(functools.partial(loss, ours), X).fused) == (name == "whole")


def test_a_message_may_not_write_to_a_ref():
    last = jax.new_ref(jnp.zeros(WIDTH))

    def message(source, destination, edge):
        last[...] = source
        return source

    with pytest.raises(ValueError, match=r"writes to a Ref .*sees only one edge"):
        ours(message)
    assert not last[...].any()


def test_fuse_reads_a_ref():
    ref = jax.new_ref(jnp.asarray(MATRIX))

    def layer(x):
        return summed(READS["whole"](ref, x[SOURCES], x[DESTINATIONS]))

    assert_close(jax.jit(jgs.fuse(layer))(X), np.asarray(layer(X)), slack=10)


def test_an_nnx_module_whose_parameters_are_refs():
    nnx = pytest.importorskip("flax.nnx", exc_type=ImportError)
    with nnx.var_defaults(ref=True):
        linear = nnx.Linear(WIDTH, 4, rngs=nnx.Rngs(0))

    def model(run):
        return run(lambda s, d, e: jnp.tanh(linear(s * d)))

    assert_close(model(ours), np.asarray(model(by_vmap)), slack=4)
    assert jgs.fusion_report(lambda: model(ours)).fused


def on_mesh():
    explicit = (jax.sharding.AxisType.Explicit,) * 2
    return jax.set_mesh(jax.make_mesh((2, 2), ("edges", "model"), explicit, devices=jax.devices("cpu")[:4]))


USES = {
    "product": lambda row, matrix: jax.nn.softplus(row @ matrix / 4),
    "on its own first": lambda row, matrix: row @ jax.nn.softplus(matrix).T / 16,
    "gathered": lambda row, matrix: row @ jax.reshard(matrix, jax.P()) if is_on_mesh() else row @ matrix,
}


def is_on_mesh():
    return not jax.sharding.get_abstract_mesh().empty


@pytest.mark.parametrize(
    ("edges", "columns", "use", "reduce"),
    [
        (None, "model", "product", "none"),
        (None, "model", "product", "sum"),
        ("edges", "model", "product", "sum"),
        ("edges", None, "on its own first", "sum"),
        ("edges", "edges", "gathered", "none"),
    ],
)
@pytest.mark.slow
def test_a_parameter_on_several_devices(edges, columns, use, reduce):
    def loss(matrix, x, index):
        found = jgs.propagate(
            lambda s, d, e: USES[use](s * d, matrix), index, reduce, source=x, destination=x
        )
        return (found**2).sum()

    def plain(matrix, x):
        messages = by_vmap(lambda s, d, e: USES[use](s * d, matrix), x)
        return ((messages if reduce == "none" else summed(messages)) ** 2).sum()

    sparse = np.where(MATRIX > 0.5, MATRIX, 0)
    expected = jax.device_get(jax.jit(jax.value_and_grad(plain, (0, 1)))(sparse, X))
    with on_mesh():
        split, index = jax.device_put((sparse, np.array(INDEX)), (jax.P(None, columns), jax.P(None, edges)))
        assert_close(jax.jit(jax.value_and_grad(loss, (0, 1)))(split, X, index), expected, slack=10)
        assert_close(jax.jit(functools.partial(loss, split))(X, index), expected[0], slack=10)


ACTIVATIONS = {
    "softplus": jax.nn.softplus,
    "relu": lambda h: jax.nn.relu(h) ** 2,
    "scatter": lambda h: jnp.tanh(h).at[np.array([0, 0, 2])].add(h[:3]),
    "gather": lambda h: jnp.tanh(h)[np.arange(WIDTH) // 2],
    "loop": lambda h: lax.scan(lambda carry, _: (jnp.tanh(carry), None), h, length=2)[0],
}


@pytest.mark.parametrize("name", ACTIVATIONS)
@pytest.mark.slow
def test_linen_parameters_that_every_device_has(name):
    linen = pytest.importorskip("flax.linen", exc_type=ImportError)

    class Model(linen.Module):
        @linen.compact
        def __call__(self, x, run):
            def message(source, destination, edge):
                scale = jax.nn.softplus(self.param("scale", linen.initializers.ones, (WIDTH,)))
                return ACTIVATIONS[name](linen.Dense(WIDTH)(source * destination)) * scale

            return run(message, x)

    def loss(variables, x, index=None):
        def energy(x):
            return (
                Model()
                .apply(variables, x, by_vmap if index is None else functools.partial(ours, index=index))
                .mean()
            )

        return (jax.grad(energy)(x) ** 2).sum()

    variables = jax.device_get(jax.jit(lambda x: Model().init(KEY, x, by_vmap))(X))
    expected = jax.device_get(jax.jit(jax.value_and_grad(loss))(variables, X))
    with jax.set_mesh(
        jax.make_mesh((4,), ("edges",), (jax.sharding.AxisType.Explicit,), devices=jax.devices("cpu")[:4])
    ):
        variables, index = jax.device_put((variables, np.array(INDEX)), (jax.P(), jax.P(None, "edges")))
        traced = jax.jit(jax.value_and_grad(loss)).trace(variables, X, index)
        assert_close(traced.lower().compile()(variables, X, index), expected, slack=10)
        assert_close(jax.jit(functools.partial(loss, variables))(X, index), expected[0], slack=10)
    assert ("message=" in str(traced.jaxpr)) == (name != "loop")


def test_a_shared_key_is_refused_with_split_features_too():
    with on_mesh(), pytest.raises(ValueError, match=REMEDY):
        ours(lambda s, d, e: noisy(KEY, s), jax.device_put(X, jax.P(None, "model")))


@pytest.mark.parametrize("spec", [jax.P(), jax.P(None, "d")], ids=["whole", "split"])
def test_a_partitioned_graph_takes_parameters_of_an_explicit_mesh(spec):
    mesh = jax.make_mesh((2,), ("d",), (jax.sharding.AxisType.Explicit,), devices=jax.devices("cpu")[:2])

    def loss(run, matrix):
        return jnp.sin(run(lambda s, d, e: jax.nn.relu((s * d) @ matrix / 4 + matrix[0]))).sum()

    wanted = jax.value_and_grad(functools.partial(loss, lambda message: summed(by_vmap(message))))(MATRIX)
    graph = jgs.distributed.partition(np.asarray(INDEX), NODES, mesh)
    with jax.set_mesh(mesh):
        run = functools.partial(jgs.propagate, edge_index=graph, source=X, destination=X)
        found = jax.jit(jax.value_and_grad(functools.partial(loss, run)))(jax.device_put(MATRIX, spec))
    assert_close(found, jax.device_get(wanted), slack=10)


def test_linen_dropout_is_refused_where_apply_may_create_parameters():
    linen = pytest.importorskip("flax.linen")

    class Model(linen.Module):
        @linen.compact
        def __call__(self, rate):
            return ours(lambda s, d, e: linen.Dropout(rate, deterministic=False)(linen.Dense(3)(s * d)))

    keys = {"params": KEY, "dropout": KEY}
    variables = Model().init(keys, 0.5)
    assert Model().apply(variables, 0.0, rngs=keys, mutable=True)[0].shape == (EDGES, 3)
    with pytest.raises(ValueError, match=REMEDY):
        Model().apply(variables, 0.5, rngs=keys, mutable=True)
