"""The layers in float64 NumPy, edge by edge, sharing no code with jgs.

Each takes the parameters by path, source and destination features, the existing edges as a list of
(source, destination, data), the number of destinations, and the layer's options.
"""

import numpy as np

REDUCE = {"sum": np.sum, "add": np.sum, "mean": np.mean, "max": np.max, "min": np.min}


def linear(p, name, x):
    return x @ p[f"{name}/kernel"] + p.get(f"{name}/bias", 0)


def reduce_rows(rows, how, width):
    return REDUCE[how](rows, axis=0) if rows else np.zeros(width)


def neighbors(x, edges, count, how):
    return np.stack(
        [reduce_rows([x[s] for s, d, _ in edges if d == i], how, x.shape[1]) for i in range(count)]
    )


def gcn_matrix(edges, count, improved=False, add_self_loops=True, normalize=True):
    add_loops = add_self_loops and normalize
    matrix = np.eye(count) * add_loops * (2 if improved else 1)
    for s, d, weight in edges:
        weight = 1 if weight is None else weight
        matrix[d, s] = weight if add_loops and s == d else matrix[d, s] + weight
    if not normalize:
        return matrix
    scale = np.array([degree**-0.5 if degree else 0 for degree in matrix.sum(1)])
    return scale[:, None] * matrix * scale


def GCNConv(p, x, _, edges, count, **options):
    return gcn_matrix(edges, count, **options) @ x @ p["kernel"] + p.get("bias", 0)


def APPNP(p, x, _, edges, count, K, alpha, **options):
    out = x
    for _ in range(K):
        out = (1 - alpha) * gcn_matrix(edges, count, **options) @ out + alpha * x
    return out


def SAGEConv(p, x, own, edges, count, aggr="mean", normalize=False, root_weight=True, project=False):
    x = np.maximum(linear(p, "projection", x), 0) if project else x
    out = linear(p, "neighbors", neighbors(x, edges, count, aggr)) + p.get("bias", 0)
    if root_weight and own is not None:
        out = out + linear(p, "root", own)
    return out / np.maximum(np.linalg.norm(out, axis=1, keepdims=True), 1e-12) if normalize else out


def GINConv(p, x, own, edges, count, eps=0, train_eps=False, aggr="sum"):
    total = neighbors(x, edges, count, aggr)
    return linear(p, "nn", total if own is None else total + (1 + (p["epsilon"] if train_eps else eps)) * own)


def attend(score_and_message, edges, count, shape, concat):
    out = np.zeros((count, *shape))
    for i in {d for _, d, _ in edges}:
        scores, messages = map(
            np.array, zip(*(score_and_message(*e) for e in edges if e[1] == i), strict=True)
        )
        weights = np.exp(scores - scores.max(0))
        out[i] = (weights[..., None] * messages).sum(0) / weights.sum(0)[:, None]
    return out.reshape(count, -1) if concat else out.mean(1)


def additive(
    terms,
    p,
    x,
    own,
    edges,
    count,
    heads=1,
    concat=True,
    negative_slope=0.2,
    add_self_loops=True,
    edge_dim=None,
    fill_value="mean",
    residual=False,
    share_weights=False,
):
    if add_self_loops:
        edges = [edge for edge in edges if edge[0] != edge[1]]
        for i in range(min(len(x), count)):
            data = None
            if edge_dim and fill_value in REDUCE:
                data = reduce_rows([data for _, d, data in edges if d == i], fill_value, edge_dim)
            elif edge_dim:
                data = np.full(edge_dim, fill_value)
            edges.append((i, i, data))

    def split(name, row):
        return 0 if row is None else linear(p, name, row).reshape(heads, -1)

    def score_and_message(s, d, data):
        at_source = split("source", x[s])
        at_own = split(
            "destination" if "destination/kernel" in p else "source", own if own is None else own[d]
        )
        score = terms(
            at_source, at_own, split("edge", data), lambda z: np.where(z > 0, z, negative_slope * z)
        )
        return score, at_source

    out = attend(score_and_message, edges, count, split("source", x[0]).shape, concat) + p.get("bias", 0)
    return out + linear(p, "skip", own) if residual and own is not None else out


def GATConv(p, *args, **options):
    def terms(source, own, edge, leaky):
        return leaky((source * p["att_src"] + own * p["att_dst"] + edge * p.get("att_edge", 0)).sum(1))

    return additive(terms, p, *args, **options)


def GATv2Conv(p, *args, **options):
    def terms(source, own, edge, leaky):
        return (p["att"] * leaky(source + own + edge)).sum(1)

    return additive(terms, p, *args, **options)


def TransformerConv(
    p, x, own, edges, count, heads=1, concat=True, beta=False, edge_dim=None, root_weight=True
):
    def split(name, row):
        return 0 if row is None else linear(p, name, row).reshape(heads, -1)

    def score_and_message(s, d, data):
        query, edge = split("query", own[d]), split("edge", data)
        return (query * (split("key", x[s]) + edge)).sum(1) / query.shape[1] ** 0.5, split(
            "value", x[s]
        ) + edge

    out = attend(score_and_message, edges, count, split("key", x[0]).shape, concat)
    if not root_weight:
        return out
    root = linear(p, "root", own)
    if not beta:
        return out + root
    gate = 1 / (1 + np.exp(-linear(p, "gate", np.hstack([out, root, out - root]))))
    return gate * root + (1 - gate) * out
