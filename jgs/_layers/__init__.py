"""What `jgs.nn` and `jgs.linen` are built from: each layer's options, parameter shapes and maths.

Only `nnx_modules`, `linen_modules` and `pyg_state` import Flax.
"""
