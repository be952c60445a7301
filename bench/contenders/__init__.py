"""Everything that is timed. A new contender is one entry in a module's `CONTENDERS`.

The entry gives its name, its ops, its function and the form of edges that it takes. A whole program with its
own data has the form "own" and a function that returns a `Workload`.

These are the peers, by the groups that `--peers` takes:

- `jax`: `jax-sorted` is `jax.ops.segment_*`, with gathers and scatters told that destinations are sorted.
  `jax-scatter` is `.at[].add`, `.max` and `.min`. `jax-unrolled-sorted` and `jax-unrolled-scatter` write the
  tensor products as a sum of its non-zero terms, with one scatter for each path. `xla-scatter` is the same
  model as jgs's with `method="scatter", backend="xla"`, and `jax-unfused` the plain GCN without `jgs.fuse`.
- `e3j`: `e3j-receiver` and `e3j-sender` are e3j's convolution with its Mosaic GPU kernels, on edges sorted by
  that end. They run `mace`, on a GPU.
- `atomic`: `atomic-xla`, `atomic-pallas` and `atomic-triton` are `gather_scatter` on that back end.
- `kernels` are written in Triton. For the forward sum, `csr-row` gives each program one row, `csr-rows`
  several with no balancing, and `edge-chunks` 32 sorted edges, with atomics only at their ends. `serial` is a
  `scatter_add` in which one thread walks all updates, and `triton-loads` is jgs's `take_along_axis` without
  `tl.gather`.
- `bcsr` is JAX's `BCSR`, which is cuSPARSE on a GPU, for the forward sum.
- `cusparse`: `cusparse-alg1` to `cusparse-alg3` call each CSR algorithm directly, for the sum.
- `scipy` is SciPy's CSR product, for the sum on a CPU.
- `torch`: `torch-csr` is a CSR product by MKL or cuSPARSE, and `torch-reduce` is `torch.sparse.mm` with a
  reduction, on a CPU.
- `torch-compile` is a compiled gather and `index_add`, for the forward sum. It is slow to start.
- `pyg`: `pyg` is the softmax and attention steps of PyG's layers. `pyg-edges` and `pyg-csr` are its model on
  an `edge_index` and on a CSR adjacency. `pyg-loader` and `pyg-workers` are an epoch with its loader, without
  and with worker processes.
- `jraph` is that epoch with jraph's batching.

Plain JAX accumulates in float32. Its attention sums first and divides the rows afterwards, which is faster
than dividing each edge. The other peers run in float32 only.
"""

import importlib.util

from bench.cases import Request
from bench.contenders import (
    arrays,
    atomics,
    cusparse,
    libraries,
    loops,
    messages,
    models,
    ours,
    plain,
    raw,
)
from bench.contenders.base import Contender, Entry

ALL = tuple(
    each
    for module in (ours, plain, libraries, cusparse, models, messages, raw, atomics, arrays, loops)
    for each in module.CONTENDERS
)
PEER_NAMES = sorted({name for peer in ALL if peer.group != "jgs" for name in (peer.name, peer.group)})


def find(entry: Entry) -> Contender:
    return next(each for each in ALL if each.name == entry.contender and entry.case.op in each.ops)


def missing(entry: Entry) -> str | None:
    """Why the entry cannot run, if it needs a module that is not installed."""
    modules = find(entry).needs + ("jax_triton",) * (entry.backend == "triton")
    return next((f"{name} is not installed" for name in modules if not importlib.util.find_spec(name)), None)


def is_chosen(contender: Contender, peers: tuple[str, ...] | None) -> bool:
    return peers is None or contender.name in peers or contender.group in peers


def entries(request: Request, platform: str) -> list[Entry]:
    case, found = request.case, []
    for contender in ALL:
        if case.op not in contender.ops or not contender.applies(case, platform):
            continue
        if contender.group == "jgs":
            backends = (backend for backend in request.backends if backend not in contender.lacks)
            found += [Entry(case, contender.name, backend) for backend in backends]
        elif is_chosen(contender, request.peers):
            found.append(Entry(case, contender.name))
    return found
