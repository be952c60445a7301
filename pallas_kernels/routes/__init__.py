"""The three ways to run a kernel. `base` says what a route provides.

===========  =====================================================================  ============
route        how                                                                    JAX
===========  =====================================================================  ============
pallas       Pallas' Triton lowering                                                up to 0.12.1
triton       the kernel's jaxpr, printed as Triton source and built by jax-triton   all
interpreter  core Pallas with `interpret=True`, on any platform                     all
===========  =====================================================================  ============
"""
