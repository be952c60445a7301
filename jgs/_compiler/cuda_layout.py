"""Chooses how a GPU's threads share a kernel's work, from the kernel alone and never from the graph's size.

A *group* of threads walks one run of edges, and each thread holds a few channels of every vector. Fewer
threads mean wider loads and less repeated work on scalars, but more registers for each. So a group is as
small as the registers allow. If a thread for every channel is still too few, the outputs are divided into
*parts*, each with groups of its own.
"""

import collections
import dataclasses
import itertools
from collections.abc import Iterator

from jgs._compiler.printing import Printer, Write

_SMALLEST_GROUP, WARP, _LARGEST_GROUP, _BLOCK_THREADS = 8, 32, 256, 128
# A thread has at most 255 registers. With this many, three warps share each of an SM's schedulers.
_REGISTERS, _SM_REGISTERS = 168, 1 << 16
# A kernel with at most this estimate fits them without spilling.
_MOST_TO_BOUND = 128
# Indices, addresses and scalars take about this many.
_OVERHEAD = 32
# What stays in registers for a whole run: the sums, and what is loaded at the row.
_MOST_RESIDENT = 150
# With more registers than this, an SM has too few warps to hide the memory's latency. On an H200, fetching
# the next edge's rows into the L2 cache then gained a fifth. It cost lighter kernels up to as much.
_FEWEST_TO_PREFETCH = 110
# Such a kernel that also stores vectors gained another sixth from loading the next edge's into registers.
_MOST_WITH_NEXT_EDGE = 190
# With loops over a thread's channels, NVRTC took 2 s for 300 operations and 60 s for 2,000, against 2 s
# without them.
_LONGEST_WITH_LOOPS = 550
# With heads, a thread holds this many neighbouring channels if that takes no more than these registers. Half
# as many threads then repeat each head's arithmetic. On an H200, attention gained up to 25% against 4.
# A pack must lie within one head, so this is at most the least of `heads._DEPTHS`.
_HEAD_PACK, _MOST_FOR_HEAD_PACK = 8, 128
# A short kernel loads the vectors of up to this many edges together, within these operations and registers.
# That gained GAT a tenth on an H200. Twice as many lost a fifth on rows of two or three edges.
_MOST_TOGETHER, _LONGEST_TOGETHER, _LOADED_TOGETHER = 4, 256, 24


@dataclasses.dataclass(frozen=True)
class Layout:
    threads: int
    longest_pack: int = 4
    block: int = 0  # Its threads, if its groups work together on matrix products.

    @property
    def warps(self) -> int:
        return max(self.threads // WARP, 1)

    @property
    def groups(self) -> int:
        """Those of a thread block."""
        return max((self.block or _BLOCK_THREADS * (self.threads <= WARP)) // self.threads, 1)

    def pack(self, width: int) -> int:
        """How many neighbouring channels a thread holds."""
        return next(
            size
            for size in (8, 4, 2, 1)
            if size == 1
            or (size <= self.longest_pack and width % size == 0 and width > self.threads * size // 2)
        )

    def count(self, width: int, repeat: int = 1) -> int:
        """How many channels a thread holds in all. If they repeat, it holds one for each pack."""
        return -(-width // (self.threads * self.pack(width))) * (self.pack(width) if repeat == 1 else 1)


@dataclasses.dataclass
class Part:
    writes: list[Write]
    holds_rows: bool  # Whether what is the same for a row's edges stays in registers, or is loaded for each.
    registers: int  # An estimate, without those for the next edge's vectors.
    prefetches: bool
    loads_ahead: bool
    together: int  # So many edges' vectors are loaded before the first is used.


def choose(printer: Printer) -> tuple[Layout, list[Part]]:
    usual, largest = _widths(printer)
    threads = min(max(power_of_two(usual) // 4, _SMALLEST_GROUP), WARP)
    if _has_heads(printer):
        layout = Layout(min(max(power_of_two(usual) // _HEAD_PACK, _SMALLEST_GROUP), WARP), _HEAD_PACK)
        whole = _part(printer, layout, printer.writes)
        if whole.registers <= _MOST_FOR_HEAD_PACK:
            return layout, [whole]
    while threads < largest and not _is_long(printer):
        whole = _part(printer, Layout(threads), printer.writes)
        if whole.registers <= _REGISTERS:
            return Layout(threads), [whole]
        threads *= 2
    return Layout(largest), _split(printer, Layout(largest))


def for_products(printer: Printer, block: int) -> Iterator[tuple[Layout, Part]]:
    """The ways in which groups of whole warps compute all outputs, in a block of this size."""
    largest = max(_widths(printer)[1], WARP)
    # A head's channels meet within one warp.
    for threads in (WARP,) if _has_heads(printer) else (32, 64, 128, 256):
        if threads == largest or (threads < largest and not _is_long(printer)):
            layout = Layout(threads, block=block)
            yield layout, _part(printer, layout, printer.writes)


def _has_heads(printer: Printer) -> bool:
    return any(repeat > 1 for repeat in printer.repeats.values())


def _is_long(printer: Printer) -> bool:
    return sum(printer.operations[number].width > 1 for number in printer.order) > _LONGEST_WITH_LOOPS


def _widths(printer: Printer) -> tuple[int, int]:
    """The width of most vectors, and the most threads that a group can use."""
    widths = collections.Counter(printer.operations[number].width for number in printer.order)
    widths.update(write.width for write in printer.writes)
    usual = max(widths, key=lambda width: widths[width] * width * (width > 1))
    largest = max(power_of_two(usual), power_of_two(max(widths) // 8), _SMALLEST_GROUP)
    return usual, min(largest, _LARGEST_GROUP)


def fewest_blocks(layout: Layout, parts: list[Part]) -> int:
    """The thread blocks that must fit an SM, which holds the compiler to `_REGISTERS` where those suffice."""
    is_close = all(
        _FEWEST_TO_PREFETCH < part.registers <= _MOST_TO_BOUND and not part.loads_ahead for part in parts
    )
    return _SM_REGISTERS // (_REGISTERS * layout.groups * layout.threads) if is_close else 1


def power_of_two(number: int) -> int:
    """The least one that is not below `number`."""
    return 1 << max(number - 1, 0).bit_length()


def _size(printer: Printer, layout: Layout, number: int) -> int:
    """The registers of a vector. Scalars come and go, and count as overhead."""
    operation = printer.operations[number]
    count = layout.count(operation.width, printer.repeats[number])
    return (operation.width > 1) * count * max(operation.dtype.itemsize // 4, 1)


def _sum_size(layout: Layout, write: Write) -> int:
    return (
        write.is_sum
        * (layout.count(write.width) if write.width > 1 else 1)
        * max(write.output.value.aval.dtype.itemsize // 4, 1)
    )


def _split(printer: Printer, layout: Layout) -> list[Part]:
    """Each write joins the part before it while that keeps few enough registers for a whole run."""
    operations, held = printer.operations, dict[int, frozenset[int]]()
    for number in printer.order:
        is_held = (
            number in printer.fixed and operations[number].name == "load" and operations[number].width > 1
        )
        held[number] = frozenset([number] * is_held).union(
            *(held[each] for each in operations[number].operands)
        )

    def size(numbers: frozenset[int]) -> int:
        return sum(_size(printer, layout, number) for number in numbers)

    holds_rows = all(size(held[write.number]) <= _MOST_RESIDENT - 16 for write in printer.writes)
    most = _MOST_RESIDENT if holds_rows else _MOST_RESIDENT * 2 // 3
    parts, loads, sums = [list[Write]()], frozenset[int](), 0
    for write in printer.writes:
        its_loads = held[write.number] if holds_rows else frozenset[int]()
        if parts[-1] and sums + _sum_size(layout, write) + size(loads | its_loads) > most:
            parts, loads, sums = [*parts, []], frozenset(), 0
        parts[-1].append(write)
        loads, sums = loads | its_loads, sums + _sum_size(layout, write)
    return [_part(printer, layout, writes, holds_rows=holds_rows) for writes in parts]


def _part(printer: Printer, layout: Layout, writes: list[Write], *, holds_rows: bool = True) -> Part:
    operations, results = printer.operations, [write.number for write in writes]
    order = printer.ordered(results, printer.fixed if holds_rows else ())
    last = {each: position for position, number in enumerate(order) for each in operations[number].operands}
    held = (last.keys() | set(results)) - set(order)
    changes = [0] * (len(order) + 1)
    for position, number in enumerate(order):
        changes[position] += _size(printer, layout, number)
        changes[last.get(number, position) + 1] -= _size(printer, layout, number)
    resident = sum(_sum_size(layout, write) for write in writes) + sum(
        _size(printer, layout, each) for each in held
    )
    streamed = sum(
        _size(printer, layout, each)
        for each in order
        if operations[each].name == "load" and each not in printer.fixed
    )
    registers = _OVERHEAD + resident + max(itertools.accumulate(changes))
    stores = any(not write.is_sum and write.width > 1 for write in writes)
    prefetches = registers > _FEWEST_TO_PREFETCH
    loads_ahead = prefetches and stores and registers + streamed <= _MOST_WITH_NEXT_EDGE
    together = 1
    while (
        streamed
        and 2 * together <= _MOST_TOGETHER
        and 2 * together * len(order) <= _LONGEST_TOGETHER
        and 2 * together * streamed <= _LOADED_TOGETHER
        and not prefetches
    ):
        together *= 2
    return Part(writes, holds_rows, registers, prefetches, loads_ahead, together)
