"""What `jgs.nn` and `jgs.linen` share: each layer's options, parameter shapes and maths, without Flax."""
