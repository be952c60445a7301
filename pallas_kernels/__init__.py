"""jgs's GPU kernels. Private to jgs, which they never import."""
