"""Ports a PyTorch Geometric model with a `MessagePassing` layer to jgs, and compares the two.

pip install torch_geometric torch
python examples/from_pyg.py
"""

import jax
import jax.numpy as jnp
import numpy as np
import torch
import torch_geometric as pyg
from flax import nnx

import jgs

FEATURES, EDGE_FEATURES, WIDTH = 32, 4, 16


class PygLayer(pyg.nn.MessagePassing):
    def __init__(self) -> None:
        super().__init__(aggr="mean")
        self.lin = torch.nn.Linear(2 * WIDTH + EDGE_FEATURES, WIDTH)

    def message(self, x_i: torch.Tensor, x_j: torch.Tensor, edge_attr: torch.Tensor) -> torch.Tensor:
        return self.lin(torch.cat([x_i, x_j, edge_attr], dim=1)).relu()

    def forward(self, x: torch.Tensor, edge_index: torch.Tensor, edge_attr: torch.Tensor) -> torch.Tensor:
        return self.propagate(edge_index, x=x, edge_attr=edge_attr)


class Layer(nnx.Module):
    def __init__(self, rngs: nnx.Rngs) -> None:
        self.lin = nnx.Linear(2 * WIDTH + EDGE_FEATURES, WIDTH, rngs=rngs)

    def message(self, x_j: jax.Array, x_i: jax.Array, edge_attr: jax.Array) -> jax.Array:
        # The source comes first, and each argument is the row of one edge.
        return nnx.relu(self.lin(jnp.concatenate([x_i, x_j, edge_attr])))

    def __call__(self, x: jax.Array, graph: jgs.Graph, edge_attr: np.ndarray) -> jax.Array:
        return jgs.propagate(self.message, graph, "mean", source=x, destination=x, edge=edge_attr)


def main() -> None:
    data = jgs.datasets.load("communities")
    edge_attr = np.random.default_rng(0).random((data.edge_index.shape[1], EDGE_FEATURES), np.float32)

    torch.manual_seed(0)
    pyg_conv, pyg_layer = pyg.nn.GCNConv(FEATURES, WIDTH), PygLayer()
    edge_index = torch.tensor(data.edge_index).long()
    with torch.no_grad():
        expected = pyg_layer(pyg_conv(torch.tensor(data.x), edge_index), edge_index, torch.tensor(edge_attr))

    rngs = nnx.Rngs(0)
    conv, layer = jgs.nn.GCNConv(FEATURES, WIDTH, rngs=rngs), Layer(rngs)
    jgs.nn.load_pyg_state(conv, pyg_conv.state_dict())
    # A layer of your own is copied by hand. Flax's kernel is the transpose of PyTorch's weight.
    state = {name: jnp.asarray(tensor.numpy()) for name, tensor in pyg_layer.state_dict().items()}
    nnx.update(layer, {"lin": {"kernel": state["lin.weight"].T, "bias": state["lin.bias"]}})

    graph = jgs.prepare(data.edge_index, data.num_nodes)
    with jax.default_matmul_precision("highest"):  # A GPU would otherwise multiply in TF32.
        found = layer(conv(np.asarray(data.x), graph), graph, edge_attr)
    print(f"largest output {expected.abs().max():.7f}")
    print(f"largest difference {np.abs(found - expected.numpy()).max():.7f}")


if __name__ == "__main__":
    main()
