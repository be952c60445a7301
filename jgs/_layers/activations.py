"""The option `act`: the name of one of PyTorch's activations, a function or a module."""

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import jax
from jax import Array

from jgs._layers.base import Inputs, LayerWithKernels

Activation = str | Callable[..., Array]

_BY_NAME: dict[str, Callable[..., Array]] = {
    name: getattr(jax.nn, name)
    for name in ("relu", "relu6", "leaky_relu", "elu", "celu", "selu", "silu", "swish", "sigmoid", "tanh")
}
_BY_NAME["gelu"] = functools.partial(jax.nn.gelu, approximate=False)  # as in PyTorch


def _named(name: Any) -> Callable[..., Array]:
    for known, function in _BY_NAME.items():
        if isinstance(name, str) and known.replace("_", "") == name.lower().replace("_", ""):
            return function
    raise ValueError(f"Unknown act {name!r}. Pass a function, or one of {', '.join(map(repr, _BY_NAME))}.")


class LayerWithActivation(LayerWithKernels):
    if TYPE_CHECKING:  # each layer declares it, to choose its position among the arguments
        act: Activation

    def _check_options(self) -> None:
        super()._check_options()
        if not callable(self.act):
            _named(self.act)

    @property
    def _network(self) -> Callable[..., Any] | None:
        return self.act if callable(self.act) else None

    def _activation(self, inputs: Inputs, **options: Any) -> Callable[[Array], Array]:
        if (network := inputs.network) is not None:
            return lambda x: network.call(x, None)
        return functools.partial(_named(self.act), **options)
