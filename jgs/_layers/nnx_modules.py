"""The NNX side of a layer: its parameters, its dropout and the module that it wraps."""

import dataclasses
import functools
import operator
from typing import Any

import jax
from flax import nnx
from jax import Array
from jax.typing import ArrayLike

from jgs._graph import EdgeIndex
from jgs._graph.indices import as_count
from jgs._layers import base, networks
from jgs._layers.arguments import check_fraction
from jgs._layers.base import NodeFeatures
from jgs._layers.evaluation import DropoutKeys, Operands, Settings, evaluate, is_eager
from jgs._layers.parameters import Parameters, Shapes, check_parameter

Keys = nnx.Rngs | nnx.RngStream | Array | None

# These modules treat each row alone, and have neither state nor randomness.
_ROW_WISE = (nnx.Linear, nnx.LayerNorm, nnx.RMSNorm, nnx.PReLU)
# Outside `jit`, a network of these modules is compiled with its layer.
_COMPILED = (*_ROW_WISE, nnx.BatchNorm, nnx.Dropout)


@dataclasses.dataclass(kw_only=True, eq=False, repr=False)
class Module(base.Layer, nnx.Module):
    """Holds a layer's parameters as attributes, one level of `nnx.Dict` deep, and its dropout."""

    rngs: dataclasses.InitVar[nnx.Rngs | None] = None

    def __post_init__(self, rngs: nnx.Rngs | None) -> None:
        self._check_options()
        shapes = self._shapes(self._declared_widths() or base.Widths(0, 0, paired=False))
        self._paths = tuple(shapes)
        self._create_parameters(shapes, rngs)
        if isinstance(self, base.LayerWithKernels):
            # Functions compare by identity, so keeping them would make equal models compile separately.
            del self.kernel_init, self.bias_init
        if hasattr(self, "dropout"):
            self.edge_dropout = nnx.Dropout(self.dropout, rngs=rngs if self.dropout else None)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in self._collections:
            value = base.as_static(value)
        if name == "dropout" and hasattr(self, "edge_dropout"):
            check_fraction(value, name)
            self.edge_dropout.rate = value
        super().__setattr__(name, value)

    def _declared_widths(self) -> base.Widths | None:
        given: Any = getattr(self, "in_features", None)
        if given is None and not hasattr(self, "out_features"):
            return None
        paired = self._takes_pairs and isinstance(given, tuple) and len(given) == 2
        source, destination = (as_count(n, "in_features") for n in (given if paired else [given] * 2))
        return base.Widths(source, destination, paired)

    def _create_parameters(self, shapes: Shapes, rngs: nnx.Rngs | None) -> None:
        for path, shape in shapes.items():
            group, _, name = path.rpartition("/")
            if group and not hasattr(self, group):
                setattr(self, group, nnx.Dict())
            key: Any = None if rngs is None else rngs.params()  # constants need none
            value = self._initial_value(path, key, shape)
            setattr(getattr(self, group) if group else self, name, nnx.Param(value))

    def _call(
        self, x: NodeFeatures, edge_index: EdgeIndex, edge_data: ArrayLike | None = None, **options: Any
    ) -> Any:
        """`options` are the keywords of `_run`."""
        source, destination, given = self._read_nodes(x)
        declared = self._declared_widths() or given
        if given.source != declared.source or (destination is not None and given[:2] != declared[:2]):
            raise ValueError(
                f"x has {given[:2] if given.paired else given.source} features, but the layer was built with "
                f"in_features={declared[:2] if declared.paired else declared.source}."
            )
        return self._run(self._parameters(declared), source, destination, edge_index, edge_data, **options)

    def _parameters(self, widths: Any) -> Parameters:
        parameters = {path: operator.attrgetter(path.replace("/", "."))(self)[...] for path in self._paths}
        for path, shape in self._shapes(widths).items():
            if path in parameters:
                check_parameter(path, parameters[path].shape, shape)
        return parameters

    def _active_dropout(self, deterministic: bool | None, rngs: Keys) -> DropoutKeys | None:
        module = self.edge_dropout
        if not module.rate or (module.deterministic if deterministic is None else deterministic):
            return None
        if rngs is None and module.rngs is None:
            raise ValueError("Dropout needs random keys. Pass rngs when building or calling the layer.")
        given: Any = module.rngs if rngs is None else rngs
        stream = given[module.rng_collection] if isinstance(given, nnx.Rngs) else given
        if isinstance(stream, jax.Array):
            return DropoutKeys(list(jax.random.split(stream, self._num_dropouts)), float(module.rate))
        return DropoutKeys([stream() for _ in range(self._num_dropouts)], float(module.rate))

    def _with_network(self, settings: Settings, operands: Operands) -> Any:
        module: Any = self._network
        if not is_eager() or not networks.is_made_of(module, nnx.Sequential, _COMPILED):
            return evaluate(settings, operands, _as_network(module))
        module = module if isinstance(module, nnx.Module) else nnx.Sequential(module)
        out, changed = _evaluate_with_module(settings, *nnx.split(module), operands)
        variables = _variables(module)
        for index, value in changed.items():
            variables[index][...] = value
        return out


@dataclasses.dataclass(eq=False, repr=False)
class Sized:
    """The arguments that come first in a layer with kernels."""

    in_features: int | tuple[int, int]
    out_features: int
    _: dataclasses.KW_ONLY
    rngs: dataclasses.InitVar[nnx.Rngs]


class ModuleWithKernels(base.LayerWithKernels, Module):
    def __post_init__(self, rngs: nnx.Rngs | None) -> None:
        check_rngs(rngs)
        super().__post_init__(rngs)


def check_rngs(rngs: Any) -> None:
    if not isinstance(rngs, nnx.Rngs):
        raise TypeError(f"rngs must be an nnx.Rngs, such as nnx.Rngs(0), got {rngs!r}.")


def input_width(network: Any) -> int | None:
    """The input width of the first module in `network` that declares one, or None."""
    if width := getattr(network, "in_features", None) or getattr(network, "num_features", None):
        return width
    parts = (
        network.layers if isinstance(network, nnx.Sequential) else getattr(network, "__dict__", {}).values()
    )
    return next(filter(None, (input_width(part) for part in parts if isinstance(part, nnx.Module))), None)


def _as_network(module: Any) -> networks.Network:
    def parameters() -> list[Array]:
        return jax.tree.leaves(nnx.state(module, nnx.Param)) if isinstance(module, nnx.Module) else []

    def call(x: Array, mask: Array | None) -> Any:
        return module(x) if mask is None else _call_masked(module, x, mask)

    return networks.Network(call, parameters, networks.is_made_of(module, nnx.Sequential, _ROW_WISE))


@functools.partial(jax.jit, static_argnums=(0, 1))
def _evaluate_with_module(settings: Settings, structure: Any, state: Any, operands: Operands) -> Any:
    """The result, and the values of the variables that the call has changed."""
    module = nnx.merge(structure, state, copy=True)
    before = [variable.get_raw_value() for variable in _variables(module)]
    out = evaluate(settings, operands, _as_network(module))
    after = [variable.get_raw_value() for variable in _variables(module)]
    return out, {index: value for index, value in enumerate(after) if value is not before[index]}


def _variables(module: Any) -> list[nnx.Variable]:
    return [node for _, node in nnx.iter_graph(module) if isinstance(node, nnx.Variable)]


def _call_masked(network: Any, x: Array, mask: Array) -> Any:
    """Calls `network` so that `mask` reaches its batch norms and those of its modules that take a mask.

    NNX cannot intercept a submodule's call. So this calls a copy, which shares the network's variables, and
    in which those modules have been switched to subclasses that add the mask.
    """
    if not isinstance(network, nnx.Module):
        return network(x, mask=mask) if networks.takes_mask(network) else network(x)
    copy = nnx.clone(network, variables=False)
    masked = [
        module
        for _, module in nnx.iter_modules(copy)
        if isinstance(module, nnx.BatchNorm) or (callable(module) and networks.takes_mask(module))
    ]
    if not masked:
        return network(x)
    for module in masked:
        vars(module)["_row_mask"] = lambda: mask
        object.__setattr__(module, "__class__", _masking(type(module)))
    out = copy(x)
    nnx.update(network, nnx.state(copy, nnx.Intermediate))  # what `sow` has added
    return out


@functools.cache
def _masking(original: Any) -> type:
    def call(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        method, row_mask = original.__call__.__get__(self), self._row_mask()
        if not isinstance(self, nnx.BatchNorm):
            args, kwargs = networks.with_mask(method, row_mask, args, kwargs)
            return method(*args, **kwargs)
        before = [(statistic, statistic.get_raw_value()) for statistic in (self.mean, self.var)]
        out = networks.call_batch_norm(method, row_mask, *args, **kwargs)
        for statistic, old in before:
            if statistic.get_raw_value() is not old:
                statistic[...] = networks.unless_empty(self, row_mask, statistic[...], old)
        return out

    return type(original.__name__, (original,), {"__call__": call})
