"""The contenders of the operations in `bench.ops`. These are the peers, by the groups that `--peers` takes:

- `jax`: `jax-sorted` is `jax.ops.segment_*`, with gathers and scatters told that destinations are sorted.
  `jax-scatter` is `.at[].add`, `.max` and `.min`.
- `atomic`: `atomic-xla`, `atomic-pallas` and `atomic-triton` are `gather_scatter` on that back end.
- `kernels` are written in Triton, for the forward sum. `csr-row` gives each program one row, `csr-rows`
  several with no balancing, and `edge-chunks` 32 sorted edges, with atomics only at their ends.
- `bcsr` is JAX's `BCSR`, which is cuSPARSE on a GPU, for the forward sum.
- `cusparse`: `cusparse-alg1` to `cusparse-alg3` call each CSR algorithm directly, for the sum.
- `scipy` is SciPy's CSR product, for the sum on a CPU.
- `torch`: `torch-csr` is a CSR product by MKL or cuSPARSE, and `torch-reduce` is `torch.sparse.mm` with a
  reduction, on a CPU.
- `torch-compile` is a compiled gather and `index_add`, for the forward sum. It is slow to start.
- `pyg` is the softmax and attention steps of PyG's layers.

Plain JAX accumulates in float32. The other peers run in float32 only.
"""
