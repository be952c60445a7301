"""The calling convention of `launch`, and the rig that stands in for jax-triton."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from triton_rig import compiled, interpreted, launch, needs_interpreter, tl, triton

is_given = launch.is_given


@triton.jit
def jgs_triton_example(count, extra, x, start, doubled, total, BLOCK: tl.constexpr):
    at = tl.arange(0, BLOCK)
    values = tl.load(x + at, at < count, 0).to(tl.float32)
    if is_given(extra):
        values += tl.load(extra + at, at < count, 0).to(tl.float32)
    tl.store(doubled + at, 2 * values, at < count)
    tl.store(total, tl.load(total) + tl.sum(values, 0))


def example(x, extra=None, count=None):
    start = jnp.full(1, 100, jnp.float32)
    return launch.launch(
        jgs_triton_example,
        *(count or len(x), extra, x, start),
        out_shape=[x, start],
        grid=1,
        num_warps=1,
        name="jgs_triton_example",
        input_output_aliases={3: 1},
        BLOCK=8,
    )


@needs_interpreter
@pytest.mark.parametrize(("size", "has_extra"), [(5, True), (5, False), (1, False)])
def test_none_integers_and_aliases(size, has_extra):
    x = jnp.arange(1, size + 1, dtype=jnp.bfloat16)
    with interpreted():
        doubled, total = jax.block_until_ready(example(x, x if has_extra else None))
    expected = np.arange(1, size + 1) * (1 + has_extra)
    assert doubled.tolist() == (2 * expected).tolist()
    assert total.tolist() == [100 + expected.sum()]


@needs_interpreter
def test_the_rig_notices_an_access_out_of_bounds():
    with interpreted(), pytest.raises(Exception, match="outside its arrays"):
        jax.block_until_ready(example(jnp.ones(5), count=6))


def test_compiles_for_sm_90():
    [kernel] = compiled(example, jnp.ones(5))
    assert ".target sm_90" in kernel.asm["ptx"] and kernel.asm["cubin"]
