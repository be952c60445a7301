"""Forward mode, higher orders and transposition. Tangents and cotangents of padding are NaN throughout."""

import jax
import numpy as np
import pytest
import reference
import sample_graphs
from operations import assert_close, each_operation, widen

pytestmark = pytest.mark.usefixtures("strict_promotion")

GRAPH = sample_graphs.small()


def half_square(op, backend):
    function = op.bind(GRAPH, backend)
    return lambda arrays, edges: (function(arrays, edges) ** 2).sum() / 2


def hessian_times(op, arrays, tangents):
    """Of `half_square`, by the reference."""

    def gradients(arrays):
        out, pullback = op.expected(arrays, GRAPH)
        return pullback(out)

    return reference.derivative(gradients, widen(arrays), widen(tangents))


@each_operation(
    "min-E gat", thorough="mean-EH segment-max softmax gather edge_dot gatv2-all fused-sum-E", exhaustive=True
)
def test_jvp(op, backend):
    (arrays, _), (tangents, _) = op.draw(GRAPH, 0), op.draw(GRAPH, 1)
    function = op.bind(GRAPH, backend)

    @jax.jit
    def forward(arrays, tangents, edges):
        return jax.jvp(lambda arrays: function(arrays, edges), (arrays,), (tangents,))

    tangent = reference.derivative(
        lambda arrays: op.expected(arrays, GRAPH)[0], widen(arrays), widen(tangents)
    )
    assert_close(forward(arrays, tangents, GRAPH.index), (op.expected(arrays, GRAPH)[0], tangent))


@each_operation("max-E dot", thorough="mean-EH segment-min softmax edge_dot gatv2-all", exhaustive=True)
def test_gradient_of_gradient(op, backend):
    (arrays, _), (tangents, _) = op.draw(GRAPH, 0), op.draw(GRAPH, 1)
    gradients = jax.grad(half_square(op, backend))

    @jax.jit
    def second(arrays, tangents, edges):
        return jax.vjp(lambda arrays: gradients(arrays, edges), arrays)[1](tangents)[0]

    assert_close(second(arrays, tangents, GRAPH.index), hessian_times(op, arrays, tangents))


@each_operation("sum-E", thorough="min-EH gat", exhaustive=True)
def test_hessian(op, backend):
    (arrays, _), (tangents, _) = (op.draw(GRAPH, seed, H=2, D=3, K=2) for seed in (0, 1))
    hessian = widen(jax.jit(jax.hessian(half_square(op, backend)))(arrays, GRAPH.index))
    product = {
        row: sum(np.tensordot(blocks[name], np.nan_to_num(t), t.ndim) for name, t in tangents.items())
        for row, blocks in hessian.items()
    }
    assert_close(jax.tree.map(np.float32, product), hessian_times(op, arrays, tangents))


@each_operation(thorough="mean-E", exhaustive=True)
def test_third_derivative(op, backend):
    (arrays, _), (tangents, _) = (op.draw(GRAPH, seed, H=1, D=2) for seed in (0, 1))
    if op.options.get("reduce") in ("max", "min"):
        # A difference must not step off a tie.
        arrays = {
            name: array + np.float32(0.05) * np.sin(np.arange(array.size, dtype="f4")).reshape(array.shape)
            for name, array in arrays.items()
        }
    gradients = jax.grad(half_square(op, backend))

    def along(function):
        return lambda arrays, edges: jax.vjp(lambda arrays: function(arrays, edges), arrays)[1](tangents)[0]

    step, wide = 1e-6, widen(tangents)
    ahead, behind = (
        hessian_times(op, {name: array + move * wide[name] for name, array in widen(arrays).items()}, wide)
        for move in (step, -step)
    )
    expected = {name: (ahead[name] - behind[name]) / (2 * step) for name in arrays}
    assert_close(jax.jit(along(along(gradients)))(arrays, GRAPH.index), expected, slack=10)


@each_operation("mean-EH", thorough="sum segment-mean gather edge_dot fused-sum-E")
def test_linear_transpose_in_each_argument(op, backend):
    arrays, cotangent = op.draw(GRAPH)
    function = op.bind(GRAPH, backend)

    @jax.jit
    def transposes(arrays, edges, cotangent):
        def transpose(name):
            return jax.linear_transpose(lambda value: function(arrays | {name: value}, edges), arrays[name])

        return {name: transpose(name)(cotangent)[0] for name in arrays}

    assert_close(transposes(arrays, GRAPH.index, cotangent), op.expected(arrays, GRAPH)[1](widen(cotangent)))


@each_operation(thorough="max gat", exhaustive=True)
def test_a_pullback_transposes_back_to_the_jvp(op, backend):
    (arrays, cotangent), (tangents, _) = op.draw(GRAPH, 0), op.draw(GRAPH, 1)
    function = op.bind(GRAPH, backend)

    @jax.jit
    def forward(arrays, tangents, edges):
        _, pullback = jax.vjp(lambda arrays: function(arrays, edges), arrays)
        return jax.linear_transpose(pullback, cotangent)((tangents,))[0]

    tangent = reference.derivative(
        lambda arrays: op.expected(arrays, GRAPH)[0], widen(arrays), widen(tangents)
    )
    assert_close(forward(arrays, tangents, GRAPH.index), tangent)


@each_operation("max")
def test_a_max_is_not_transposed_as_if_it_were_linear(op, backend):
    arrays, cotangent = op.draw(GRAPH)
    with pytest.raises(ValueError, match="Only a sum or a mean"):
        jax.linear_transpose(lambda arrays: op.bind(GRAPH, backend)(arrays, GRAPH.index), arrays)(cotangent)


@each_operation(thorough="max-E gatv2-scale", exhaustive=True)
def test_gradient_in_the_last_argument_alone(op, backend):
    """The other arguments' tangents are then symbolic zeros."""
    arrays, cotangent = op.draw(GRAPH)
    function, name = op.bind(GRAPH, backend), list(arrays)[-1]

    @jax.jit
    def gradient(arrays, edges, cotangent):
        return jax.vjp(lambda value: function(arrays | {name: value}, edges), arrays[name])[1](cotangent)[0]

    assert_close(
        gradient(arrays, GRAPH.index, cotangent), op.expected(arrays, GRAPH)[1](widen(cotangent))[name]
    )
