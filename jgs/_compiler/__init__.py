"""Compiles a message, which a user writes for one edge, into kernels and steps for XLA.

While tracing, `capture` makes a `message`, `hoisting` moves work from its edges to the nodes, and `saving`
keeps its large products for the derivatives. While lowering, `plan` divides each message between XLA
(`batch`, `totals`) and kernels (`unrolling`, `scheduling`). `cuda` and `cpp` print a `kernel` with the table
of `operations`, and `build` compiles that.
"""
