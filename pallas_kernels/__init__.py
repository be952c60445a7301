"""jgs's GPU kernels, each written once as a JAX function on tiles. They are private, and never import jgs.

`tile` defines the terms that all of them use, `rows` the work split of the reductions, and `routes` the three
ways in which a kernel is run.
"""
