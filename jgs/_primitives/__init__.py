"""The primitives: derivative, batching and lowering rules, written once for all back ends."""
