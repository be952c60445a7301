"""The references and the sample graphs are what the other tests take them for."""

import numpy as np
import reference
import sample_graphs
from operations import OPERATIONS, widen


def test_each_pullback_is_the_transpose_of_the_complex_step():
    graph = sample_graphs.small()
    for name, op in OPERATIONS.items():
        (arrays, cotangent), (tangents, _) = widen((op.draw(graph, 0), op.draw(graph, 1)))
        forward = reference.derivative(lambda arrays, op=op: op.expected(arrays, graph)[0], arrays, tangents)
        gradients = op.expected(arrays, graph)[1](cotangent)
        backward = sum((gradients[key] * np.nan_to_num(tangents[key])).sum() for key in arrays)
        np.testing.assert_allclose((forward * np.nan_to_num(cotangent)).sum(), backward, 1e-10, err_msg=name)


def test_reductions_agree_with_a_loop_over_rows():
    graph = sample_graphs.small()
    x = np.random.default_rng(0).normal(size=(graph.num_sources, 2))
    for reduce in ("sum", "mean", "max", "min"):
        for row, actual in enumerate(reference.gather_segment_reduce(graph, x, reduce=reduce)[0]):
            messages = [x[s] for s, d in zip(*graph[:2], strict=True) if d == row and 0 <= s < len(x)]
            np.testing.assert_allclose(actual, getattr(np, reduce)(messages, 0) if messages else 0)


def test_the_graphs_have_every_kind_of_row_and_of_padding():
    graphs = sample_graphs.large_family("xla")
    for graph in (graphs["a destination hub"], graphs["a source hub"].T):
        assert {0, 1, 32, 33, 512, 513} < set(graph.in_degree) and graph.in_degree.max() > 64 * 512
    small = sample_graphs.small()
    assert 0 in small.in_degree and 0 in small.T.in_degree
    assert {-1, small.num_sources} < set(small.senders) and {-1, small.num_destinations} < set(
        small.receivers
    )
    assert np.unique(small.index[:, small.exists], axis=1).shape[1] < small.exists.sum()
