"""What `jgs.nn` and `jgs.linen` are built from: each layer's options, parameter shapes and maths.

Each layer is written once, as a subclass of `base.Layer` that knows nothing of Flax. That class is called the
layer's *formula*. A public layer inherits from its formula and from the `Module` of `nnx_modules` or
`linen_modules`, which holds the parameters. A call goes through these steps:

1. `Module._call` collects the parameters.
2. `Layer._run` checks the arguments, and splits them into hashable `Settings` and array `Operands`.
3. `evaluation.evaluate` builds the formula from the settings, and compiles it if the caller is outside `jit`.
4. `Layer._apply` converts the operands and sorts the edges, and the formula's `_forward` computes the result.

Only `nnx_modules`, `linen_modules` and `pyg_state` import Flax.
"""
