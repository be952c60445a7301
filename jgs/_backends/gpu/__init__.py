"""The back ends on `pallas_kernels`. They differ only in the route by which those kernels are run."""
