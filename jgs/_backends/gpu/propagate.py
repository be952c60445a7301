"""Launches a message's printed kernel on a GPU."""

from jax import ShapeDtypeStruct

from jgs._backends.launch import Target, launch
from jgs._compiler import cuda, cuda_batches
from jgs._compiler.batch import Batch
from jgs._compiler.kernel import Kernel
from jgs._structure import Edges, Schedule
from pallas_kernels.tiling import WARP, divide_up

# With sums of this many elements, writing and merging the pieces of a row costs more than uneven runs do.
_WIDE_SUMS = 1024
# Such a kernel walks rows whole up to half the edges that fall to each group of threads that the GPU runs at
# once. An H100 has about half this many registers, which limit the number of those groups.
_REGISTERS_PER_WHOLE_ROW = 1 << 24
# A small graph leaves those registers idle. So a kernel that only stores divides each run between groups.
_SHORTEST_SHARE, _MOST_SHARES = 4, 8
# The merge spreads the columns over at most this many thread blocks, most of which find nothing to do.
_MOST_MERGE_SLICES = 8
# Each of these blocks has a sum of its own for a matrix's gradient. An H100 has half as many SMs.
_MOST_BLOCKS_WITH_PRODUCTS = 264


def run_kernel(target: Target, kernel: Kernel, batch: Batch, edges: Edges, schedule: Schedule) -> None:
    """`schedule` is that of the end that the kernel walks. `include/cuda.h` names the arguments."""
    printed, walked = cuda.print_kernel(kernel), edges.T if kernel.end == "source" else edges
    assert walked.ordering is not None
    layout, num_edges, num_runs = printed.layout, edges.num_edges, len(schedule.first)
    start, stop, *_ = walked.ordering.windows or walked.ordering
    reads_edge = kernel.stores or "edge" in kernel.places.values()
    destinations = edges.ordering and edges.ordering.windows and edges.ordering.windows[2]
    graph = [
        *vars(schedule).values(),
        *(start, stop, walked.ordering.source, walked.ordering.edge if reads_edge else None),
        (destinations or edges.destinations) if kernel.stores else None,
        edges.in_degree if kernel.stores and edges.promised else None,
    ]
    slots, cuts = (
        0 if each is None or not kernel.sums else len(each) for each in (schedule.slot_row, schedule.pieces)
    )
    sums = [
        ShapeDtypeStruct((walked.num_destinations, each.value.aval.size), each.dtype) for each in kernel.sums
    ]
    stores = [ShapeDtypeStruct((num_edges, each.value.aval.size), each.dtype) for each in kernel.stores]
    pieces = [ShapeDtypeStruct((slots, each.value.aval.size), each.value.aval.dtype) for each in kernel.sums]

    registers = printed.parts * layout.threads * printed.registers  # For one run.
    shares = min(
        _REGISTERS_PER_WHOLE_ROW // max(num_runs * registers, 1),
        num_edges // max(walked.num_destinations * _SHORTEST_SHARE, 1),
        _MOST_SHARES,
    )
    halvings = max(shares.bit_length() - 1, 0) * kernel.only_stores
    blocks = divide_up(num_runs << halvings, layout.groups) * printed.parts
    if kernel.operands:
        blocks = min(blocks, _MOST_BLOCKS_WITH_PRODUCTS)
    matrices = [
        cuda_batches.arranged(each, batch[each.matrix], cuda_batches.is_exact(kernel))
        for each in cuda_batches.matrices_of(kernel)
    ]
    outer_sums = [
        ShapeDtypeStruct((blocks, *cuda_batches.partial_shape(each)), each.dtype)
        for each in kernel.outer_sums
    ]
    slices = max(min(printed.merge_tiles, _MOST_MERGE_SLICES), 1)
    grids = {cuda.NAMES[0]: (blocks, layout.groups * layout.threads)}
    if not kernel.only_stores:
        grids[cuda.NAMES[1]] = divide_up(cuts, WARP) * slices, cuda.FINISH_THREADS
    last, (first_fill_block, threads) = grids.popitem()
    grids[last] = first_fill_block + divide_up(num_edges, threads) * bool(kernel.stores), threads
    longest_whole = 0
    if sum(each.shape[1] for each in sums) >= _WIDE_SUMS and not kernel.operands:
        longest_whole = num_edges * registers // _REGISTERS_PER_WHOLE_ROW
    sizes = num_runs, cuts, walked.num_sources, num_edges, longest_whole, halvings, first_fill_block, slices
    operands = graph + batch.operands_of(kernel) + matrices
    batch.take_results(
        kernel, launch(target, printed.source, grids, operands, sums + stores + outer_sums + pieces, sizes)
    )
