"""Launches a message's printed kernel on a GPU."""

from jax import ShapeDtypeStruct

from jgs._backends.launch import Target, launch
from jgs._compiler import cuda
from jgs._compiler.batch import Batch
from jgs._compiler.kernel import Kernel
from jgs._compiler.plan import TUNE
from jgs._structure import Edges, Schedule
from pallas_kernels.tiling import WARP, divide_up

# An H100 has about half this many registers, so each group that it runs at once gets twice the edges of the
# longest row that is walked whole.
_REGISTERS_PER_WHOLE_ROW = 1 << 24
# The merge spreads the columns over at most this many thread blocks, most of which find nothing to do.
_MOST_MERGE_SLICES = 8


def run_kernel(target: Target, kernel: Kernel, batch: Batch, edges: Edges, schedule: Schedule) -> None:
    """`schedule` is that of the end that the kernel walks."""
    printed, own = cuda.print_kernel(kernel), edges.T if kernel.end == "source" else edges
    assert own.ordering is not None
    start, stop, *_ = own.ordering.windows or own.ordering
    reads_edges = kernel.stores or "edge" in kernel.places.values()
    destinations = edges.ordering and edges.ordering.windows and edges.ordering.windows[2]
    graph = [
        *vars(schedule).values(),
        *(start, stop, own.ordering.source, own.ordering.edge if reads_edges else None),
        (destinations or edges.destinations) if kernel.stores else None,
        edges.in_degree if kernel.stores and edges.promised else None,
    ]
    slots, cuts = (
        0 if each is None or not kernel.sums else len(each) for each in (schedule.slot_row, schedule.pieces)
    )
    results = [
        *(ShapeDtypeStruct((own.num_destinations, each.value.aval.size), each.dtype) for each in kernel.sums),
        *(ShapeDtypeStruct((edges.num_edges, each.value.aval.size), each.dtype) for each in kernel.stores),
        *(ShapeDtypeStruct((slots, each.value.aval.size), each.value.aval.dtype) for each in kernel.sums),
    ]
    slices = max(min(printed.merge_tiles, TUNE.get("slices", _MOST_MERGE_SLICES)), 1)
    merge_blocks = divide_up(cuts, WARP) * slices
    fill_blocks = divide_up(edges.num_edges, cuda.FINISH_THREADS) if kernel.stores else 0
    grids = [
        (divide_up(len(schedule.first), printed.runs_per_block) * printed.parts, printed.block_threads),
        (merge_blocks + fill_blocks, cuda.FINISH_THREADS),
    ]
    longest_whole = (
        int(edges.num_edges * printed.group_registers * printed.parts * TUNE.get("join", 1))
        // _REGISTERS_PER_WHOLE_ROW
    )
    sizes = (
        len(schedule.first),
        cuts,
        own.num_sources,
        edges.num_edges,
        longest_whole * bool(kernel.sums),
        merge_blocks,
        slices,
    )
    found = launch(
        target,
        printed.source,
        dict(zip(cuda.NAMES, grids, strict=True)),
        graph + batch.operands_of(kernel),
        results,
        sizes,
    )
    batch.take_results(kernel, found[: len(kernel.sums)], found[len(kernel.sums) :][: len(kernel.stores)])
