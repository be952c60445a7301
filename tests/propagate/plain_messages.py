"""What `propagate` means, in plain JAX on the edges that exist, and a generator of random messages."""

import jax
import jax.numpy as jnp
import numpy as np


def plain(message, graph, reduce="sum", *, source=None, destination=None, edge=None, empty_value=0):
    """`graph` is a `reference.EdgeList`."""
    kept, count = np.flatnonzero(graph.exists), graph.num_destinations
    senders, receivers = graph.senders[kept], graph.receivers[kept]
    degree = np.bincount(receivers, minlength=count)

    def finish(name, values):
        if name == "none":
            return jnp.zeros((len(graph.senders), *values.shape[1:]), values.dtype).at[kept].set(values)
        degrees = degree.reshape(-1, *[1] * (values.ndim - 1))
        total = getattr(jax.ops, f"segment_{name.replace('mean', 'sum')}")(values, receivers, count)
        return (
            total / np.maximum(degrees, 1)
            if name == "mean"
            else jnp.where(degrees == 0, empty_value * (name != "sum"), total)
        )

    def softmax(score, values):
        top = jax.lax.stop_gradient(jax.ops.segment_max(score, receivers, count))
        powers = jnp.exp(score - jnp.where(top == -np.inf, 0, top)[receivers])
        total = finish("sum", powers)
        weights = powers / jnp.where(total == 0, 1, total)[receivers]
        return jax.tree.map(
            lambda x: finish("sum", weights.reshape(*score.shape, *[1] * (x.ndim - score.ndim)) * x), values
        )

    rows = [
        jax.tree.map(lambda x, ids=ids: jnp.asarray(x)[ids], each)
        for ids, each in ((senders, source), (receivers, destination), (kept, edge))
    ]
    outputs = jax.vmap(message, axis_size=len(kept))(*rows)
    return jax.tree.map(
        lambda name, output: (
            softmax(*output) if name == "softmax" else jax.tree.map(lambda x: finish(name, x), output)
        ),
        reduce,
        outputs,
    )


def assert_rows_close(actual, expected, nearby, tolerance):
    """Checks each row at its own scale, so that a wrong row does not hide behind a large one.

    `nearby` are the results for operands that differ by `tolerance`, in proportion. They show how far a row
    can move whose terms cancel.
    """
    for (path, got), want, *others in zip(
        jax.tree.leaves_with_path(actual), *map(jax.tree.leaves, (expected, *nearby)), strict=True
    ):
        if abs(want).max(initial=0) < 1e-12:  # Its terms cancel exactly, so no row has a scale.
            continue
        features = tuple(range(1, want.ndim))
        scale, moved = (
            each.max(features, keepdims=True, initial=0, where=np.isfinite(each))
            for each in (abs(want), np.max([abs(other - want) for other in others], 0))
        )
        bound = tolerance * (scale + 1e-2 * np.median(scale)) + moved
        is_close = (abs(np.asarray(got, float) - want) <= bound) | np.isnan(want)
        assert is_close.all(), (
            f"{jax.tree_util.keystr(path)} differs at {np.argwhere(~is_close)[:3].tolist()}"
        )


def draw(graph, rng, **shapes):
    """float64 operands from dictionaries of row shapes. Those of padding edges are NaN."""
    counts = {"source": graph.num_sources, "destination": graph.num_destinations, "edge": len(graph.senders)}
    found = {
        place: {
            name: rng.normal(size=(*([counts[place]] if place in counts else []), *shape))
            for name, shape in named.items()
        }
        for place, named in shapes.items()
    }
    for array in found.get("edge", {}).values():
        array[~graph.exists] = np.nan
    return found


_UNARY = [
    jnp.tanh,
    jax.nn.silu,
    jax.nn.sigmoid,
    jax.nn.softplus,
    jnp.sin,
    jnp.square,
    jnp.negative,
    jax.nn.relu,
    jax.nn.gelu,
]
_UNARY += [
    lambda x: jnp.exp(-x * x),
    lambda x: jnp.log(1 + x * x),
    lambda x: jnp.where(x > 0.3, x, 0.1 * x),
    jax.nn.elu,
]
_BINARY = [jnp.add, jnp.multiply, jnp.subtract, jnp.maximum, lambda x, y: x / (2 + y * y)]


@jax.custom_jvp
def _steep(x):
    """Its rule is not its derivative, so a test sees whether the rule was followed."""
    return jnp.sin(x)


_steep.defjvp(lambda values, tangents: (_steep(*values), (2 + jnp.cos(*values)) * tangents[0]))


@jax.custom_vjp
def _squashed(x):
    return x


_squashed.defvjp(lambda x: (x, None), lambda _, cotangent: (jnp.tanh(cotangent),))


def _narrow(x, dtype):
    return jax.lax.stop_gradient(x).astype(dtype)


def random_message(seed):
    """The operands' shapes, `message(shared, source, destination, edge)`, and each output's reduction."""
    rng = np.random.default_rng(seed)
    width = int(rng.choice([8, 12, 16, 20]))
    shapes = {
        "source": {"h": (2 * width,), "v": (3, width), "q": (width, 3)},
        "destination": {"k": (width,), "p": (3,)},
        "edge": {"r": (5,), "u": (3,), "w": (1, width), "c": ()},
        "shared": {"narrow": (5, width), "wide": (3 * width, width), "bias": (width,), "gain": ()},
    }
    shapes["shared"] |= {"rows": (4, width), "pairs": (4, 4, 3)}
    picked, targets = rng.integers(3, size=(2, 5), dtype=np.int32)
    table = rng.normal(size=(3, 3, 3)) * (rng.random((3, 3, 3)) < 0.3)

    def message(shared, source, destination, edge):
        choices = np.random.default_rng(seed)

        def pick(values):
            return values[max(choices.integers(len(values), size=2))]

        scalars, triples = [edge["c"], shared["gain"], edge["r"][1]], [edge["u"], destination["p"]]
        vectors = [destination["k"], shared["bias"], edge["w"][0], *jnp.split(source["h"], 2)]
        matrices = [source["q"].T, source["v"]]
        kinds = [_narrow(edge["c"] * 2, np.int8), _narrow(abs(source["h"][0]) * 2, np.uint8)]
        steps = [
            (kinds, lambda: (pick(kinds) * 3 + (edge["u"][0] > destination["p"][1])) % 4),
            (vectors, lambda: shared["rows"][pick(kinds)] * pick(vectors)),
            (triples, lambda: shared["pairs"][pick(kinds), pick(kinds)] * pick(triples)),
            (matrices, lambda: jnp.zeros_like(source["v"]).at[targets].add(pick(matrices)[picked])),
            (vectors, lambda: (lambda x: jnp.where(x == x.max(), pick(vectors), x))(jnp.sin(source["v"][2]))),
            (
                vectors,
                lambda: jnp.where((edge["w"][0] > destination["k"]) ^ (pick(kinds) > 0), pick(vectors), 1),
            ),
            (vectors, lambda: _steep(pick(vectors))),
            (vectors, lambda: _squashed(pick(vectors) * source["v"][0])),
            (vectors, lambda: pick(vectors) * _narrow(edge["w"][0], pick([np.float16, jnp.bfloat16]))),
            (vectors, lambda: pick(_UNARY[::-1] + _UNARY)(pick(vectors))),
            (vectors, lambda: pick(_BINARY[::-1] + _BINARY)(pick(vectors), pick(vectors + scalars))),
            (vectors, lambda: pick(vectors) * (edge["r"] @ shared["narrow"])),
            (
                vectors,
                lambda: (
                    jnp.concatenate([pick(vectors), destination["k"], source["v"][1]]) @ shared["wide"] / 7
                ),
            ),
            (vectors, lambda: jax.nn.standardize(pick(vectors) + source["v"][0])),
            (vectors, lambda: pick(triples) @ pick(matrices)),
            (vectors, lambda: jnp.sqrt(1 + (pick(matrices) ** 2).sum(0))),
            (vectors, lambda: jnp.roll(pick(vectors), 3)),
            (scalars, lambda: jax.nn.soft_sign(pick(vectors) @ pick(vectors))),
            (scalars, lambda: jnp.linalg.norm(pick(triples) + edge["u"] ** 2)),
            (triples, lambda: jnp.cross(pick(triples), edge["u"] / jnp.linalg.norm(edge["u"]))),
            (triples, lambda: pick(matrices) @ pick(vectors) / 4),
            (matrices, lambda: pick(triples)[:, None] * pick(vectors) + pick(matrices) * edge["w"]),
            (
                matrices,
                lambda: jnp.einsum(
                    "if,j,ijk->kf", pick(matrices), pick(triples), table.astype(edge["u"].dtype)
                ),
            ),
            (matrices, lambda: jnp.stack([pick(vectors), pick(vectors), pick(matrices)[2]])),
        ]
        for index in choices.integers(len(steps), size=16):
            steps[index][0].append(steps[index][1]())
        # A number for each edge keeps the terms of a max so far apart that rounding seldom decides.
        outputs = vectors[-1] * scalars[-1], matrices[-1].T, jnp.concatenate([triples[-1], vectors[-2]])
        scores = jnp.tanh(vectors[-2]), jnp.sin(vectors[-1]), jnp.tanh(scalars[-1])
        return tuple(
            (score + edge["c"], output)
            if name == "softmax"
            else output + edge["c"] * (name in ("max", "min"))
            for name, score, output in zip(names, scores, outputs, strict=True)
        )

    names = tuple(rng.choice(["sum", "sum", "mean", "none", "max", "min", "softmax", "softmax"], 3).tolist())
    return shapes, message, names
