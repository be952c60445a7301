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
    return messages(lambda s, d, _: x[s], edges, count, how, x.shape[1])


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


def GINEConv(p, x, own, edges, count, eps=0, train_eps=False, edge_dim=None, aggr="sum"):
    def message(s, d, data):
        return np.maximum(x[s] + (linear(p, "edge", data) if edge_dim else data), 0)

    total = messages(message, edges, count, aggr, x.shape[1])
    return linear(p, "nn", total if own is None else total + (1 + p.get("epsilon", eps)) * own)


def messages(message, edges, count, how, width):
    return np.stack(
        [reduce_rows([message(*e) for e in edges if e[1] == i], how, width) for i in range(count)]
    )


def joined(*rows):
    return np.hstack([row for row in rows if row is not None])


def ResGatedGraphConv(p, x, own, edges, count, edge_dim=None, root_weight=True, aggr="sum"):
    def message(s, d, data):
        gate = linear(p, "key", joined(own[d], data)) + linear(p, "query", joined(x[s], data))
        return linear(p, "value", joined(x[s], data)) / (1 + np.exp(-gate))

    out = messages(message, edges, count, aggr, len(p["key/bias"])) + p.get("bias", 0)
    return out + linear(p, "root", own) if root_weight else out


def EdgeConv(p, x, own, edges, count, aggr="max"):
    def message(s, d, _):
        return linear(p, "nn", joined(own[d], x[s] - own[d]))

    return messages(message, edges, count, aggr, len(p["nn/bias"]))


def PNAConv(p, x, own, edges, count, aggregators, scalers, deg, towers=1, act="relu", **options):
    degrees = np.repeat(np.arange(len(deg)), deg)
    mean, log_mean = p.get("avg_deg_lin", degrees.mean()), p.get("avg_deg_log", np.log(degrees + 1).mean())

    def mlp(name, tower, row):
        for i in range(options.get(f"{name}_layers", 1)):
            if i:
                row = np.where(row > 0, row, np.expm1(np.minimum(row, 0)) if act == "elu" else 0)
            row = row @ p[f"{name}_{i}/kernel"][tower] + p[f"{name}_{i}/bias"][tower]
        return row

    def at(i, tower):
        def part(row):
            return np.split(row, towers)[tower] if options.get("divide_input") else row

        rows = [
            mlp("pre", tower, joined(part(own[i]), part(x[s]), e if e is None else linear(p, "edge", e)))
            for s, d, e in edges
            if d == i
        ]
        n, width = len(rows), len(part(own[i]))
        variance = np.var(rows, axis=0) if rows else np.zeros(width)
        spread = {"var": variance, "std": np.sqrt(variance) * (variance > 1e-5)}
        reduced = joined(*(spread[a] if a in spread else reduce_rows(rows, a, width) for a in aggregators))
        factors = {
            "identity": 1,
            "amplification": np.log(n + 1) / log_mean,
            "attenuation": log_mean / np.log(max(n, 1) + 1),
            "linear": n / mean,
            "inverse_linear": mean / max(n, 1),
        }
        return mlp("post", tower, joined(part(own[i]), *(reduced * factors[name] for name in scalers)))

    return linear(p, "output", np.stack([joined(*(at(i, t) for t in range(towers))) for i in range(count)]))


def RGCNConv(p, x, own, edges, count, num_relations, aggr="mean", root_weight=True, **sharing):
    out = p.get("bias", 0) + (linear(p, "root", own) if root_weight else 0)
    for relation in range(num_relations):
        rows = neighbors(x, [edge for edge in edges if edge[2] == relation], count, aggr)
        if "num_bases" in sharing:
            out = out + rows @ sum(map(np.multiply, p["coefficients"][relation], p["kernel"]))
        elif "num_blocks" in sharing:
            out = out + joined(*map(np.matmul, np.hsplit(rows, sharing["num_blocks"]), p["kernel"][relation]))
        else:
            out = out + rows @ p["kernel"][relation]
    return out


def graph_of_each(num_nodes):
    return np.arange(num_nodes) % 3


def GraphNorm(p, x, _, edges, count):
    out, batch = np.zeros_like(x), graph_of_each(len(x))
    for graph in set(batch):
        centred = x[batch == graph] - p["mean_scale"] * x[batch == graph].mean(0)
        out[batch == graph] = p["scale"] * centred / np.sqrt((centred**2).mean(0) + 1e-5) + p["bias"]
    return out
