"""Copies the `state_dict` of a PyTorch Geometric layer into an NNX layer."""

from __future__ import annotations

import operator
import re
from collections.abc import Iterator, Mapping
from typing import Any

import jax
import numpy as np
from flax import nnx

from jgs._graph.typed import naming
from jgs._layers import attention, convolutions, gated, graph_norm, heterogeneous, pna, relational, wrappers
from jgs._layers.nnx_modules import Module
from jgs._structure.tensors import from_torch

_ADDITIVE = {"edge": "lin_edge", "skip": "res"}
_PROJECTIONS = {name: f"lin_{name}" for name in ("query", "key", "value", "edge")} | {"root": "lin_skip"}
# For each layer, this maps a parameter's path in jgs, or its first part, to PyG's name if that differs.
_NAMES: dict[type, dict[str, str]] = {
    convolutions.GCN: {"kernel": "lin.weight"},
    convolutions.SAGE: {"neighbors": "lin_l", "bias": "lin_l.bias", "root": "lin_r", "projection": "lin"},
    attention.GAT: {"source": "lin_src", "destination": "lin_dst", **_ADDITIVE},
    attention.GATv2: {"source": "lin_l", "destination": "lin_r", **_ADDITIVE},
    attention.Transformer: {"gate": "lin_beta", **_PROJECTIONS},
    wrappers.GIN: {"epsilon": "eps", "edge": "lin"},
    gated.ResGated: _PROJECTIONS,
    pna.PNA: {"edge": "edge_encoder", "output": "lin"}
    | {name: f"aggr_module.{name}" for name in ("avg_deg_lin", "avg_deg_log")},
    relational.RGCN: {"kernel": "weight", "coefficients": "comp", "root/kernel": "root"},
    graph_norm.GraphNorm: {"scale": "weight"},
}
_HGT_NAMES = {
    r"^kqv_lin\.lins\.": "kqv_",
    r"^out_lin\.lins\.": "output_",
    r"^skip\.<?(.*?)>?$": r"output_\1.skip",
    r"^p_rel\.(.*)": r"relation_\1.prior",
}
# This maps the variables of the Flax modules that a layer may wrap.
_VARIABLES = {"kernel": "weight", "scale": "weight", "mean": "running_mean", "var": "running_var"}
_VARIABLES["negative_slope"] = "weight"

# A variable, the keys of its value, and whether PyG stores that transposed. Several keys are stacked.
_Entry = tuple[nnx.Variable, str | list[str], bool]


def load_pyg_state(layer: nnx.Module, state_dict: Mapping[str, Any]) -> None:
    """Sets the parameters of a layer of `jgs.nn` from those of PyG's layer with the same options.

    That includes the parameters and running statistics of a module that the layer wraps. Its parts are
    matched by name, or, where both sides only number them as a `Sequential` does, in order within each kind.
    A missing key, an unused key or a wrong shape is refused, and the layer is then left as it was.

    Options are not copied: PyTorch's `BatchNorm1d`, for example, needs Flax's `momentum=0.9`. For Linen, load
    the NNX layer and take `nnx.to_pure_dict(nnx.state(layer, nnx.Param))` as its `params`.

    Args:
        layer: it is changed in place, and keeps the types and shardings of its parameters.
        state_dict: PyTorch tensors or arrays, by PyG's names.

    >>> layer = jgs.nn.GCNConv(2, 1, rngs=nnx.Rngs(0))
    >>> jgs.nn.load_pyg_state(layer, {"lin.weight": jnp.array([[1.0, 2.0]]), "bias": jnp.zeros(1)})
    >>> layer.kernel[...].tolist()
    [[1.0], [2.0]]
    """
    if not isinstance(layer, Module) and not hasattr(layer, "_relations"):
        raise TypeError(
            f"layer must be a layer of jgs.nn, got {type(layer).__name__}. Load a model layer by layer."
        )
    if not isinstance(state_dict, Mapping):
        raise TypeError(f"state_dict must be a mapping, got {type(state_dict).__name__}. Call .state_dict().")
    keys = (key for key in state_dict if "num_batches_tracked" not in key)
    state = {key: np.asarray(from_torch(state_dict[key]), np.float64) for key in keys}
    values = _values(layer, state) if isinstance(layer, Module) else _values_by_relation(layer, state)
    for variable, value in values:
        variable[...] = jax.numpy.array(
            value, variable.dtype, device=variable[...].sharding if variable[...].committed else None
        )


def _values(layer: Any, state: dict[str, np.ndarray]) -> list[tuple[nnx.Variable, np.ndarray]]:
    if isinstance(layer, heterogeneous.HGT):
        state = _as_paths(layer, state)
    unused = set(state) - _check_constants(layer, state)
    values = []
    for variable, keys, is_transposed in [*_layer_entries(layer), *_wrapped_entries(layer, state)]:
        if isinstance(keys, str):
            value = _read(state, keys, variable.shape, is_transposed)
        else:
            value = np.stack([_read(state, key, variable.shape[1:], is_transposed) for key in keys])
        unused -= {keys} if isinstance(keys, str) else set(keys)
        values.append((variable, value))
    _refuse_unused(layer, unused)
    return values


def _values_by_relation(layer: Any, state: dict[str, np.ndarray]) -> list[tuple[nnx.Variable, np.ndarray]]:
    values = []
    for relation, sublayer in layer.layers.items():
        prefix = f"convs.<{'___'.join(relation).replace('.', '#')}>."
        part = {key.removeprefix(prefix): state.pop(key) for key in list(state) if key.startswith(prefix)}
        with naming(relation):
            if not isinstance(sublayer, Module):
                raise TypeError(
                    f"{type(sublayer).__name__} is no layer of jgs.nn. Load the others one by one."
                )
            values += _values(sublayer, part)
    _refuse_unused(layer, set(state))
    return values


def _as_paths(layer: Any, state: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Renames HGT's entries after its parameters, and cuts apart the matrices of all heads and relations."""
    renamed, label = {}, heterogeneous.label
    for key, value in state.items():
        for pattern, replacement in _HGT_NAMES.items():
            key = re.sub(pattern, replacement, key.replace("/", "#"))
        renamed[key] = value
    names = [f"relation_{label(relation)}" for relation in layer.metadata[1]]
    # The keys of `p_rel` come in PyG's order of the relations, unless they were sorted on the way here.
    listed = [key.removesuffix(".prior") for key in renamed if key.endswith(".prior")]
    names = names if listed == sorted(listed) or set(listed) != set(names) else listed
    width = layer.out_features // layer.heads
    for key, name in (("k_rel.weight", "key"), ("v_rel.weight", "value")):
        stack = _read(state, key, (layer.heads * len(names), width, width), False)
        renamed |= {f"{group}.{name}": stack[index :: len(names)] for index, group in enumerate(names)}
        del renamed[key]
    return renamed


def _refuse_unused(layer: Any, unused: set[str]) -> None:
    if unused:
        raise ValueError(
            f"{type(layer).__name__} has no parameter for {', '.join(sorted(unused))}. Build it with the "
            "options of PyG's layer."
        )


def _read(state: dict[str, np.ndarray], key: str, shape: tuple[int, ...], is_transposed: bool) -> np.ndarray:
    if key not in state:
        raise ValueError(
            f"state_dict lacks {key}, and has {', '.join(state) or 'no keys'}. Pass that of one layer, with "
            "the same options."
        )
    expected = shape[::-1] if is_transposed else shape
    if state[key].shape not in (expected, (1, *expected)):
        raise ValueError(f"{key} has shape {state[key].shape}, but the layer needs {expected}.")
    value = state[key].reshape(expected)
    return value.T if is_transposed else value


def _check_constants(layer: Any, state: dict[str, np.ndarray]) -> set[str]:
    """Checks the entries of `state` that are options in jgs, not parameters, and returns their keys."""
    expected: dict[str, tuple[Any, str]] = {}
    if isinstance(layer, wrappers.GIN) and not layer.train_eps:
        expected = {"eps": (layer.eps, "eps")}
    elif isinstance(layer, pna.PNA) and not layer.train_norm:
        expected = {f"aggr_module.{name}": (mean, "deg") for name, mean in layer._mean_degrees.items()}
    elif isinstance(layer, attention.GATv2) and layer.share_weights:
        shared = (key for key in state if key.startswith("lin_l."))
        expected = {key.replace("lin_l", "lin_r"): (state[key], "share_weights") for key in shared}
    elif isinstance(layer, attention.Transformer) and not layer.root_weight:
        return {"lin_skip.weight", "lin_skip.bias"}  # PyG makes them and never uses them.
    for key, (value, option) in expected.items():
        # The tolerance allows for a state that was saved in bfloat16.
        if key in state and not np.allclose(state[key], value, rtol=2**-8):
            raise ValueError(f"{key} in state_dict does not agree with the layer's {option}. Build it alike.")
    return set(expected)


def _layer_entries(layer: Any) -> Iterator[_Entry]:
    names = next((table for formula, table in _NAMES.items() if isinstance(layer, formula)), {})
    if "destination/kernel" not in layer._paths and isinstance(layer, attention.GAT):
        names = names | {"source": "lin"}
    for path in layer._paths:
        variable = operator.attrgetter(path.replace("/", "."))(layer)
        group, _, name = path.rpartition("/")
        keys: str | list[str] = names.get(path, path)
        if group and path not in names:
            keys = f"{names.get(group, group)}.{_VARIABLES.get(name, name)}"
        if group.startswith(("pre_", "post_")):
            # PyG has a Sequential per tower, and numbers activations too.
            mlp, index = group.split("_")
            last = f"{2 * int(index)}.{_VARIABLES.get(name, name)}"
            keys = [f"{mlp}_nns.{tower}.{last}" for tower in range(layer.towers)]
        yield variable, keys, name == "kernel" and not isinstance(layer, relational.RGCN)


def _wrapped_entries(layer: Any, state: dict[str, np.ndarray]) -> Iterator[_Entry]:
    if not isinstance(layer._network, nnx.Module):
        return
    root = "nn" if isinstance(layer, wrappers.GIN | wrappers.EdgeConv) else "act"
    ours: dict[tuple[str, ...], dict[str, Any]] = {}
    for path, variable in nnx.to_flat_state(nnx.state(layer._network, nnx.Any(nnx.Param, nnx.BatchStat))):
        ours.setdefault((root, *map(str, path[:-1])), {})[str(path[-1])] = variable
    theirs: dict[tuple[str, ...], dict[str, Any]] = {}
    for key, value in state.items():
        *owner, name = key.split(".")
        if owner[:1] == [root]:
            theirs.setdefault(tuple(owner), {})[name] = value
    for family in dict.fromkeys(map(_family, ours.values())):
        paths, prefixes = ([key for key in side if _family(side[key]) == family] for side in (ours, theirs))
        for path, prefix in _match(paths, prefixes, family):
            for name, variable in ours[path].items():
                yield variable, ".".join([*prefix, _VARIABLES.get(name, name)]), name == "kernel"


def _family(arrays: dict[str, Any]) -> str:
    if arrays.keys() & {"mean", "running_mean"}:
        return "batch norms"
    return "dense layers" if any(array.ndim > 1 for array in arrays.values()) else "other modules"


def _match(ours: list[tuple[str, ...]], theirs: list[tuple[str, ...]], family: str) -> Iterator[Any]:
    """Pairs the paths of the modules of one `_family`, by name or else by their order."""

    def in_order(paths: list[tuple[str, ...]]) -> list[tuple[str, ...]]:
        return sorted(paths, key=lambda path: [part.zfill(9) for part in _essential(path)])

    def is_numbered(paths: list[tuple[str, ...]]) -> bool:
        return len({tuple(part for part in _essential(path) if not part.isdigit()) for path in paths}) == 1

    ours, theirs = in_order(ours), in_order(theirs)
    by_name = list(map(_essential, ours)) == list(map(_essential, theirs))
    if not by_name and not (len(ours) == len(theirs) and is_numbered(ours) and is_numbered(theirs)):
        wanted, given = (", ".join(map(".".join, paths)) or "none" for paths in (ours, theirs))
        raise ValueError(
            f"The layer's {family} are {wanted}, but those in state_dict are {given}. Name them alike."
        )
    return zip(ours, theirs, strict=True)


def _essential(path: tuple[str, ...]) -> list[str]:
    """Flax's `Sequential` adds the level `layers`, and PyG's `BatchNorm` the level `module`."""
    return [part for part in path if part not in ("layers", "module")]
