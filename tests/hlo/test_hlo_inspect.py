"""`jgs.hlo.inspect` on programs that this JAX really compiles."""

import functools
import importlib.util

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import jgs

NODES, EDGES, WIDTH = 300, 5000, 32
X, IDS = jax.ShapeDtypeStruct((NODES, WIDTH), "float32"), jax.ShapeDtypeStruct((EDGES,), "int32")
MESSAGE_BYTES = EDGES * WIDTH * 4
ON_GPU = jax.default_backend() == "gpu"
HAS_PLUGIN = any(importlib.util.find_spec(f"jax_cuda{version}_plugin") for version in (12, 13))

on_cpu = functools.partial(jgs.hlo.inspect, platform="cpu")


def plain(x, senders, receivers):
    messages = x[senders]
    return jax.ops.segment_sum(messages, receivers, NODES)


def fused(x, senders, receivers):
    return jgs.gather_segment_reduce(x, (senders, receivers))


def line_of(function, offset):
    return f"{__file__}:{function.__code__.co_firstlineno + offset}"


def test_plain_jax_scatters_and_stores_its_messages():
    report = on_cpu(plain, X, IDS, IDS)
    assert (report.platform, report.compiled, report.sorts, report.custom_calls) == ("cpu", True, (), ())
    assert report.scatters == (jgs.hlo.Scatter(X.shape, "f32", False, False, False, line_of(plain, 2)),)
    largest = report.intermediates[0]
    assert (largest.bytes, largest.operation, largest.source) == (MESSAGE_BYTES, "gather", line_of(plain, 1))
    assert report.temp_bytes >= MESSAGE_BYTES and report.text.startswith("HloModule")
    assert f"f32[{NODES},{WIDTH}]" in str(report) and "640.0 kB" in str(report)


def test_kernels_are_named_and_the_counting_sort_is_one_sort():
    ids = jax.ShapeDtypeStruct((100_000,), "int32")  # long enough for the sort to take three calls
    report = on_cpu(jax.jit(fused), X, ids, ids)
    assert report.kernels[-2:] == ("jgs_cpu_order", "jgs_cpu_aggregate") and not report.scatters
    assert report.sorts == (jgs.hlo.Sort(ids.shape, "s32", "jgs", line_of(fused, 1)),)
    assert report.temp_bytes < 100_000 * WIDTH * 4
    assert X.shape[0] * WIDTH * 4 not in [array.bytes for array in report.intermediates], "that is the result"


def test_loops_and_branches_are_searched():
    def program(x, ids):
        def ascending(x):
            return jax.ops.segment_max(x[ids], jnp.sort(ids), NODES, indices_are_sorted=True)

        return jax.lax.fori_loop(0, ids[0], lambda i, x: jax.lax.cond(i % 2, ascending, jnp.sin, x), x)

    report = on_cpu(program, X, IDS)
    assert [scatter.sorted for scatter in report.scatters] == [True]
    assert [(sort.kind, sort.source) for sort in report.sorts] == [("xla", line_of(program, 2))]


def test_arguments_may_be_arrays_graphs_and_static_values():
    x, ends = np.ones((4, 2)), np.zeros((2, 6), np.int32)
    assert len(on_cpu(jgs.gather_segment_reduce, x, ends, "max").sorts) == 1
    assert not on_cpu(jgs.gather_segment_reduce, x, jgs.prepare(ends, 4)).sorts
    jitted = jax.jit(jax.ops.segment_sum, static_argnums=2)
    assert on_cpu(jitted, x, ends[0, :4], 3).scatters[0].shape == (3, 2)


@pytest.mark.parametrize("wrap", [nnx.jit, lambda step: step], ids=["nnx.jit", "plain"])
def test_a_flax_training_step(wrap):
    def step(model, optimizer, x, ids):
        optimizer.update(model, nnx.grad(lambda model: (plain(model(x), ids, ids) ** 2).sum())(model))

    model = nnx.Linear(WIDTH, WIDTH, rngs=nnx.Rngs(0))
    optimizer = nnx.Optimizer(model, optax.sgd(0.1), wrt=nnx.Param)
    report = on_cpu(wrap(step), model, optimizer, X, IDS)
    assert sorted(scatter.source for scatter in report.scatters) == [line_of(plain, 1), line_of(plain, 2)]
    assert optimizer.step[...] == 0


def test_a_sharded_program_is_reported_for_one_device():
    mesh = jax.sharding.Mesh(np.array(jax.devices("cpu")[:2]), ("i",))
    x = X.update(sharding=jax.NamedSharding(mesh, jax.P(None, "i")))
    report = jgs.hlo.inspect(plain, x, IDS, IDS)
    assert (report.platform, report.scatters[0].shape) == ("cpu", (NODES, WIDTH // 2))


@pytest.mark.skipif(HAS_PLUGIN, reason="the CUDA plugin is installed, so there is no need to fall back")
def test_cuda_without_its_plugin_gives_the_lowered_program():
    def program(x, senders, receivers):
        x = plain(fused(x, senders, receivers), senders, receivers)
        return x.at[senders[:3]].add(1, unique_indices=True)

    report = jgs.hlo.inspect(program, X, IDS, IDS, platform="cuda")
    assert (report.platform, report.compiled, report.temp_bytes) == ("cuda", False, None)
    assert "lowered" in str(report) and "plugin is not installed" in report.note
    assert [scatter.atomic for scatter in report.scatters] == [True, False]
    assert any(name.startswith("jgs_spmm_sum") for name in report.kernels)
    assert [sort.source for sort in report.sorts] == [line_of(fused, 1)]


def check_gpu_reports(**options):
    report = jgs.hlo.inspect(plain, X, IDS, IDS, **options)
    assert (report.platform, report.compiled) == ("cuda", True), report
    assert report.scatters == (jgs.hlo.Scatter(X.shape, "f32", False, True, True, line_of(plain, 2)),)

    def loss(x, senders, receivers):
        return (plain(plain(x, senders, receivers), senders, receivers) ** 2).sum()

    ids = jax.ShapeDtypeStruct((2_000_000,), "int32")  # long enough for fuse to find a sort worthwhile
    report = jgs.hlo.inspect(jax.grad(jgs.fuse(loss)), X, ids, ids, **options)
    assert [sort.shape for sort in report.sorts] == [ids.shape] * 2, report
    assert any(name.startswith("jgs_spmm_sum") for name in report.kernels), report
    assert not [scatter for scatter in report.scatters if WIDTH in scatter.shape], report
    assert report.temp_bytes < 1_000_000 * WIDTH * 4, report
    return report


@pytest.mark.skipif(not ON_GPU, reason="needs an NVIDIA GPU")
def test_on_a_gpu():
    assert check_gpu_reports().note == "optimised HLO"
    assert on_cpu(fused, jnp.ones(X.shape), IDS, IDS).kernels[-1] == "jgs_cpu_aggregate"


@pytest.mark.skipif(
    not HAS_PLUGIN or jax.config.jax_platforms != "cpu", reason="needs the CUDA plugin and JAX_PLATFORMS=cpu"
)
def test_compiled_for_a_gpu_that_is_not_there():
    assert "without a GPU" in check_gpu_reports(platform="cuda").note


def test_refusals():
    with pytest.raises(ValueError, match="Unknown platform 'h100'"):
        jgs.hlo.inspect(plain, X, IDS, IDS, platform="h100")
    with pytest.raises(TypeError, match="fn must be a function"):
        jgs.hlo.inspect(X)
    with pytest.raises(ValueError, match="equal length"):
        jgs.hlo.inspect(fused, X, IDS, np.zeros(3, int), platform="cuda")
