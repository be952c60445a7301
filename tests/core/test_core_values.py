"""Results and first derivatives of every operation, on graphs that load the work split in different ways."""

import pytest
import sample_graphs
from operations import check_gradients, check_values, each_operation

pytestmark = pytest.mark.usefixtures("strict_promotion")

SMALL = {f"seed {seed}": sample_graphs.small(seed) for seed in range(4)}


@each_operation("sum-EH max-E softmax gather", thorough="sum sum-EHD mean-E min-EHD segment-sum edge_dot")
def test_results_and_gradients_on_hubs(op, backend):
    check_gradients(op, sample_graphs.large_family(backend), backend)


@each_operation("mean segment-min edge_dot", thorough="sum-E max segment-mean")
def test_results_and_gradients_on_prepared_hubs(op, backend):
    """A Graph brings a work split of its own."""
    check_gradients(op, sample_graphs.large_family(backend), backend, prepared=True)


@pytest.mark.parametrize("prepared", [False, True], ids=["raw", "prepared"])
@each_operation(thorough="sum")
def test_a_graph_large_enough_for_the_longest_pieces(op, prepared, backend):
    graph = sample_graphs.skewed(size=(50_000, 257, 4_300_000), hubs=(3_500_000, 700_000, 40_000))
    check_gradients(op, {"": graph}, backend, sizes={"H": 1, "D": 2}, prepared=prepared)


@each_operation("min fused-mean-E", thorough="max-EH segment-max fused-sum fused-max")
def test_results_on_hubs_without_derivatives(op, backend):
    """Under a derivative, other kernels run for these."""
    check_values(op, sample_graphs.large_family(backend), backend)


@each_operation("sum-EHD", thorough="sum-E mean-EH mean-EHD max-EH max-EHD min min-E min-EH segment-max")
def test_results_and_gradients_for_the_other_weight_shapes(op, backend):
    check_gradients(op, SMALL, backend)


@each_operation(
    "auto-sum aggregate_first-max transform_first-mean-E",
    thorough="auto-min-E fused-min-E fused-mean aggregate_first-sum-E transform_first-sum",
)
def test_matmul_strategies(op, backend):
    check_values(op, SMALL, backend)


@each_operation(thorough="auto-mean-E fused-sum-E fused-max aggregate_first-min-E transform_first-sum-E")
def test_matmul_gradients(op, backend):
    check_gradients(op, SMALL, backend)


@pytest.mark.thorough
@each_operation("auto-sum-E fused-sum-E")
@pytest.mark.parametrize(("width", "out_width"), [(1, 1), (70, 33), (300, 2)])
def test_matmul_widths(op, width, out_width, backend):
    graph = sample_graphs.small(size=(70, 75, 300))
    check_values(op, {"": graph}, backend, sizes={"D": width, "K": out_width})


@pytest.mark.parametrize(
    ("heads", "width"),
    [(1, 131), *(pytest.param(*pair, marks=pytest.mark.thorough) for pair in [(1, 1), (8, 16), (37, 2)])],
)
@each_operation("sum-EH", thorough="max")
def test_feature_widths(op, heads, width, backend):
    graph = sample_graphs.with_rows([0, 700, 3, 65, 0, 1], size=(7, 6, 801))
    check_gradients(op, {"": graph}, backend, sizes={"H": heads, "D": width})


@pytest.mark.parametrize(
    "lengths", [[2, 0, 1, 5] * 9, [0, 700, 3, 65, 0, 1], [900, 7]], ids=["short", "medium", "long"]
)
@pytest.mark.parametrize("heads", [8, pytest.param(37, marks=pytest.mark.thorough)])
@each_operation("softmax")
def test_softmax_with_short_medium_and_long_rows(op, heads, lengths, backend):
    """With this many heads, a GPU finishes the rows that are not cut in its first launch."""
    graph = sample_graphs.with_rows(lengths, size=(7, len(lengths), sum(lengths) + 9))
    check_gradients(op, {"": graph}, backend, sizes={"H": heads})
