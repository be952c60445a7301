"""Layers with options and inputs, on a graph with loops, duplicates, an isolated node and padding."""

import dataclasses

import jax
import layer_reference
import numpy as np
from flax import linen, nnx, traverse_util

import jgs

SOURCES, FEWER = 7, 5  # FEWER is the number of destinations of a bipartite graph
# Node 1 has one loop, node 2 two, node 3 only a loop, and node 4 no incoming edge.
EDGES = np.array(
    [
        [4, 1, -1, 2, 0, 6, 2, 0, 3, 5, 1, 2, 3, 0, 6, 7],
        [0, 1, 0, 2, 1, 2, 2, 1, 3, 0, -1, 0, 5, 5, 1, 2],
    ],
    np.int32,
)


def numpy_init(seed):
    """An initializer that compiles nothing, and leaves no bias at 0."""
    random = np.random.default_rng(seed)
    return lambda key, shape, dtype: jax.device_put(random.normal(0, 0.5, shape).astype(dtype))


def by_path(tree):
    tree = nnx.to_pure_dict(tree) if isinstance(tree, nnx.State) else tree
    return traverse_util.flatten_dict(tree, sep="/")


@dataclasses.dataclass(eq=False)
class Case:
    kind: str
    options: dict = dataclasses.field(default_factory=dict)
    in_features: int | tuple = 4
    out_features: int = 3
    nodes: str = "one"  # or "pair", or "sources" for (x, None)
    weighted: bool = False
    use_bias: bool = True

    def __str__(self):
        words = [self.kind, *(f"{name}={value}" for name, value in self.options.items()), self.nodes]
        return "-".join(words + ["weighted"] * self.weighted)

    @property
    def count(self):
        return SOURCES if self.nodes == "one" else FEWER

    @property
    def exists(self):
        return (EDGES >= 0).all(0) & (EDGES[0] < SOURCES) & (EDGES[1] < self.count)

    def inputs(self):
        """The differentiable arguments, by name. Padding's edge data is NaN."""
        random = np.random.default_rng(1)
        widths = np.broadcast_to(self.in_features, 2)
        inputs = {"x": random.normal(size=(SOURCES, widths[0]))}
        if self.nodes == "pair":
            inputs["own"] = random.normal(size=(FEWER, widths[1]))
        if self.weighted or "edge_dim" in self.options or self.kind == "GINEConv":
            shape = () if self.weighted else (self.options.get("edge_dim", widths[0]),)
            inputs["edge_data"] = random.uniform(0.5, 2, (EDGES.shape[1], *shape))
            inputs["edge_data"][~self.exists] = np.nan
        return {name: array.astype(np.float32) for name, array in inputs.items()}

    def arguments(self, inputs, edge_index):
        x = inputs["x"] if self.nodes == "one" else (inputs["x"], inputs.get("own"))
        if self.kind == "GraphNorm":
            return x, layer_reference.graph_of_each(len(x)), 4  # The last graph has no nodes.
        if self.kind == "RGCNConv":
            count = edge_index.num_edges if isinstance(edge_index, jgs.Graph) else edge_index.shape[1]
            return x, edge_index, self.edge_data(inputs, count)
        return (x, edge_index) + ((inputs["edge_data"],) if "edge_data" in inputs else ())

    def edge_data(self, inputs, count):
        if self.kind == "RGCNConv":
            return np.arange(count) // 2 % self.options["num_relations"]
        return inputs.get("edge_data", [None] * count)

    @property
    def wrapped_width(self):
        """The input width of the module that the layer wraps, if it does."""
        return {"GINConv": 1, "GINEConv": 1, "EdgeConv": 2}.get(self.kind, 0) * self.in_features

    def nnx_layer(self, **more):
        build, options = getattr(jgs.nn, self.kind), self.options | more | {"rngs": nnx.Rngs(0)}
        inits = {"kernel_init": numpy_init(2), "bias_init": numpy_init(3)}
        if self.kind == "APPNP":
            return build(**options)
        if self.kind == "GraphNorm":
            layer = build(self.in_features, **options)
            for variable in (layer.scale, layer.bias, layer.mean_scale):
                variable[...] = inits["bias_init"](None, variable.shape, variable.dtype)
            return layer
        if self.wrapped_width:
            network = nnx.Linear(self.wrapped_width, self.out_features, **inits, rngs=nnx.Rngs(0))
            return build(network, **options, **(inits if self.kind == "GINEConv" else {}))
        return build(self.in_features, self.out_features, use_bias=self.use_bias, **inits, **options)

    def linen_layer(self, **more):
        build, options = getattr(jgs.linen, self.kind), self.options | more
        if self.kind in ("APPNP", "GraphNorm"):
            return build(**options)
        if self.wrapped_width:
            return build(linen.Dense(self.out_features), **options)
        return build(self.out_features, use_bias=self.use_bias, **options)

    def parameters(self):
        return jax.tree.map(np.asarray, by_path(nnx.state(self.nnx_layer(), nnx.Param)))

    def reference(self, parameters=None, inputs=None):
        values = self.parameters() if parameters is None else parameters, inputs or self.inputs()
        parameters, inputs = jax.tree.map(lambda array: np.asarray(array, np.float64), values)
        data = self.edge_data(inputs, EDGES.shape[1])
        edges = [(*EDGES[:, e], data[e]) for e in np.flatnonzero(self.exists)]
        own = inputs["x"] if self.nodes == "one" else inputs.get("own")
        function = getattr(layer_reference, self.kind)
        return function(parameters, inputs["x"], own, edges, self.count, **self.options)

    def cotangent(self):
        return np.random.default_rng(4).normal(size=self.reference().shape).astype(np.float32)

    def run(self, method="segment", backend="auto", prepared=False):
        """The NNX layer's output, and its gradients in the parameters and in the inputs."""
        return run_layer(self, self.nnx_layer(method=method, backend=backend), prepared)


def run_layer(case, layer, prepared=False):
    structure, parameters = nnx.split(layer)
    prepared = prepared or case.nodes == "sources"

    @jax.jit
    def run(parameters, inputs, edges, cotangent):
        edges = jgs.prepare(edges, (SOURCES, case.count)) if prepared else edges
        out, pull_back = jax.vjp(
            lambda p, i: nnx.merge(structure, p)(*case.arguments(i, edges)), parameters, inputs
        )
        return out, *pull_back(cotangent)

    out, by_parameter, by_input = run(parameters, case.inputs(), EDGES, case.cotangent())
    return jax.device_get((out, by_path(by_parameter), by_input))


# One case for each layer, with every optional parameter.
MAIN = [
    Case("GCNConv"),
    Case("SAGEConv", {"project": True}, (4, 2), nodes="pair"),
    Case("GINConv", {"eps": 0.3, "train_eps": True}),
    Case("GATConv", {"heads": 2, "edge_dim": 2, "residual": True}, (4, 2), nodes="pair"),
    Case("GATv2Conv", {"heads": 2, "edge_dim": 2, "residual": True}),
    Case("TransformerConv", {"heads": 2, "edge_dim": 2, "beta": True}, (4, 2), nodes="pair"),
    Case("APPNP", {"K": 2, "alpha": 0.2}, weighted=True),
]
GCN, SAGE, GIN, GAT, GATV2, TRANSFORMER, APPNP = MAIN
CASES = [
    *MAIN,
    Case("GCNConv", {"improved": True}, out_features=5, use_bias=False),
    Case("GCNConv", {"improved": True}, weighted=True),
    Case("GCNConv", {"add_self_loops": False}, weighted=True),
    Case("GCNConv", {"normalize": False}),
    Case("SAGEConv", {"aggr": "max", "normalize": True}),
    Case("SAGEConv", {"aggr": "add", "root_weight": False}, out_features=5, nodes="sources", use_bias=False),
    Case("GINConv", {"eps": 0.5, "aggr": "mean"}, nodes="pair"),
    Case("GATConv", {"heads": 2, "concat": False, "negative_slope": 0.4}),
    Case("GATConv", {"add_self_loops": False}, nodes="sources", use_bias=False),
    Case("GATConv", {"edge_dim": 1, "fill_value": "min"}, nodes="pair"),
    Case("GATv2Conv", {"share_weights": True, "edge_dim": 2, "fill_value": 0.5}, nodes="pair"),
    Case("TransformerConv", {"heads": 2, "concat": False}, use_bias=False),
    Case("TransformerConv", {"root_weight": False}),
]

PNA_OPTIONS = {
    "aggregators": ["sum", "mean", "max", "min", "var", "std"],
    "scalers": ["identity", "amplification", "attenuation", "linear", "inverse_linear"],
    "deg": np.array([1, 2, 3, 1]),
}
PNA_TOWERS = {"aggregators": ["mean", "std"], "scalers": ["attenuation", "linear"], "towers": 2}
# The layers on `propagate`, and `GraphNorm`: one case for each, and then their other options.
FURTHER = [
    Case("GINEConv", {"eps": 0.3, "train_eps": True, "edge_dim": 2}),
    Case("ResGatedGraphConv", {"edge_dim": 2}, (4, 2), nodes="pair"),
    Case("EdgeConv"),
    Case("PNAConv", PNA_OPTIONS | PNA_TOWERS | {"edge_dim": 2, "pre_layers": 2, "train_norm": True}, 4, 6),
    Case("RGCNConv", {"num_relations": 3, "num_bases": 2}, (4, 2), nodes="pair"),
    Case("GraphNorm"),
]
GINE, GATED, EDGE_CONV, PNA, RGCN, GRAPH_NORM = FURTHER
VARIANTS = [
    Case("GINEConv", {"aggr": "mean"}, nodes="sources"),
    Case("ResGatedGraphConv", {"root_weight": False, "aggr": "mean"}, use_bias=False),
    Case("EdgeConv", {"aggr": "sum"}, nodes="pair"),
    Case("PNAConv", PNA_OPTIONS),
    Case("PNAConv", PNA_OPTIONS | PNA_TOWERS | {"divide_input": True, "post_layers": 2, "act": "elu"}, 4, 6),
    Case("RGCNConv", {"num_relations": 3}),
    Case("RGCNConv", {"num_relations": 2, "num_blocks": 2, "aggr": "add", "root_weight": False}, 4, 6),
    Case("RGCNConv", {"num_relations": 3, "num_bases": 2, "aggr": "max"}, use_bias=False),
]
