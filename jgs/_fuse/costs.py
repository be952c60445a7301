"""What sorting edges and launching kernels cost, which a replacement has to repay."""

from typing import NamedTuple


class Costs(NamedTuple):
    """What replacing costs, as the number of elements that XLA gathers and scatters in the same time."""

    of_kernel: int = 0  # For each edge, every time that a kernel runs.
    of_sort: int = 0  # For each edge, once.
    of_sort_launches: int = 0  # For launching the kernels of one sort.
    of_launches: int = 0  # For launching one kernel.
    trial_edges: int = 0  # So few edges take microseconds either way, and are fused as a real graph would be.

    def repays_sort(self, num_edges: int, saved: int) -> bool:
        """Whether sorting pays, if XLA then moves `saved` fewer elements for each edge."""
        return num_edges <= self.trial_edges or num_edges * (saved - self.of_sort) >= self.of_sort_launches


# The sorts' figures come from a sum with its gradient, on two Xeon cores and on an H100.
COSTS = {
    "cpu": Costs(of_kernel=8, of_sort=16, trial_edges=512),
    "cuda": Costs(of_sort=48, of_sort_launches=20_000_000, of_launches=100_000),
}
