"""The Triton kernels, which are launched through jax-triton and use nothing of Pallas."""
