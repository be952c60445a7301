"""Compiling printed kernels: the compilers, the cache, and programs that outlive their process."""

import concurrent.futures
import functools
import os
import re
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import programs
import pytest
import sample_graphs
from plain_messages import draw, random_message
from test_propagate_operations import FLOATS, functions_of, pairs_of, through_kernels
from test_propagate_plans import MLP, mlp
from test_propagate_values import MESSAGES, SMALL, derivatives

import jgs
from jgs import _backends
from jgs._compiler import build
from pallas_kernels import cache

PROGRAM = """
import jax, jax.numpy as jnp, numpy as np, jgs
def run(x, edges):
    return jgs.propagate(lambda s, d, e: (s - d) ** 2, edges, source=x, destination=x)
operands = np.float32([1, 2, 4]), np.int32([[0, 1, 2], [1, 0, 0]])
"""
RUN = PROGRAM + "assert jax.jit(run)(*operands).tolist() == [10, 1, 0]\n"
NO_BUILDS = (
    "from jgs._compiler import build\nbuild._cached = lambda *a, cached=build._cached: cached(*a[:2], None)\n"
)


def in_new_process(source, **variables):
    environment = os.environ | {name: str(value) for name, value in variables.items()}
    done = subprocess.run(
        [sys.executable, "-c", source], env=environment, capture_output=True, text=True, check=False
    )
    assert done.returncode == 0, done.stderr
    return done


@pytest.fixture
def sources(monkeypatch):
    """Collects what would be compiled."""
    found = []
    monkeypatch.setattr(build, "start", lambda text, *_: found.append(text) or build.Source.of(text))
    return found


def lower(name, backend, graph=SMALL, order=1, platform=None):
    shapes, message, reduce = MESSAGES.get(name) or (
        (MLP, mlp, "sum") if name == "mlp" else random_message(name)
    )
    operands = jax.tree.map(np.float32, draw(graph, np.random.default_rng(0), **shapes))
    run = functools.partial(
        jgs.propagate, edge_index=graph.index, num_segments=graph.num_destinations, backend=backend
    )
    with jax.default_matmul_precision("default"):
        return programs.lowered_text(derivatives(run, message, reduce, order), operands, platform=platform)


@pytest.mark.parametrize("backend", ["cpu", "pallas_interpret"])
def test_other_numbers_of_nodes_and_edges_need_no_new_kernel(backend, sources):
    lower("painn", backend, platform="cpu")
    first = set(sources)
    lower("painn", backend, sample_graphs.small(size=(900, 700, 3001)), platform="cpu")
    assert first and set(sources) == first


@pytest.mark.slow
@pytest.mark.parametrize("name", [*MESSAGES, "mlp", 0, 1, *FLOATS, np.int8, np.uint64, bool], ids=str)
def test_printed_cuda_compiles_for_three_gpus(name, sources):
    pytest.importorskip("cuda.bindings.nvrtc")
    if isinstance(name, (str, int)):
        lower(name, "pallas_interpret", platform="cpu")
    else:
        with jax.enable_x64():
            run = functools.partial(through_kernels, functions_of(name), "pallas_interpret")
            programs.lowered_text(run, *pairs_of(name).reshape(2, -1, 16), platform="cpu")
    assert sources
    for source in set(sources):
        assert all(build.cubin(source, capability).startswith(b"\x7fELF") for capability in (80, 90, 120))


@pytest.mark.slow
def test_gcc_vectorises_every_loop_over_channels(sources, tmp_path):
    compiler = build._compiler()
    if "Free Software Foundation" not in build._version(*compiler) or os.uname().machine != "x86_64":
        pytest.skip("needs GCC on x86-64")
    for name in "gated", "mesh", 2, 3:
        lower(name, "cpu", platform="cpu")

    def gate(s, d, e):
        return jax.nn.sigmoid(s * d) * jax.nn.softplus(s + d) + jax.nn.gelu(s - d) * jnp.cos(s / d)

    total = jax.grad(lambda x: jgs.propagate(gate, ([0], [0]), source=x, destination=x, backend="cpu").sum())
    programs.lowered_text(total, np.ones((1, 128), "f4"), platform="cpu")
    flags = f"{build._COMMON_FLAGS} {build._FAST_FLAGS} {build._GCC_FLAGS} {build._AVX2}".split()
    flags += ["-fopt-info-vec", "-S"]
    for source in set(sources):
        (tmp_path / "kernel.cc").write_text(source)
        report = subprocess.run(
            [*compiler, *flags, f"-I{build.INCLUDE}", "kernel.cc"],
            cwd=tmp_path,
            capture_output=True,
            text=True,
            check=True,
        )
        done = [
            int(each)
            for each in re.findall(r"kernel.cc:(\d+):\d+: optimized: loop vectorized", report.stderr)
        ]
        for loop in re.finditer(r"(?ms)^( +)EACH\(\d+\) \{$.*?^\1\}$", source):
            first = source.count("\n", 0, loop.start()) + 1
            # A loop that only copies becomes a memcpy.
            only_copies = all(
                "Widen(" in line or "_all[c] = " in line for line in re.findall(r".*;", loop[0])
            )
            assert only_copies or any(first <= line <= first + loop[0].count("\n") for line in done), loop[0]


def test_the_source_is_left_to_read_and_the_users_text_stays_a_comment(tmp_path, monkeypatch):
    monkeypatch.setenv(cache.VARIABLE, str(tmp_path / "kernels"))
    path = tmp_path / "odd\n#error name.py"
    path.write_text("def message(s, d, e):\n    return s * d + 7  # */ ??/ é \\\n", "utf-8")
    exec(compile(path.read_text("utf-8"), str(path), "exec"), scope := {})
    x = np.float32([2, 3])
    assert jgs.propagate(scope["message"], ([0], [1]), source=x, destination=x).tolist() == [0, 13]
    [source] = [each.read_text() for each in (tmp_path / "kernels").glob("*.c[cu]")]
    assert re.search(r"// odd #error name.py:2: return s \* d \+ 7 [ -~]*[^\\]\n", source)


@pytest.mark.slow
def test_a_new_process_takes_kernels_from_the_cache_and_rebuilds_damaged_ones(tmp_path):
    folder = tmp_path / "kernels"
    in_new_process(RUN, JGS_KERNEL_CACHE=folder)
    assert folder.stat().st_mode & 0o777 == 0o700
    in_new_process(NO_BUILDS + RUN, JGS_KERNEL_CACHE=folder)
    for path in folder.iterdir():
        path.write_bytes(path.read_bytes()[:-9])
    in_new_process(RUN, JGS_KERNEL_CACHE=folder)


def test_a_folder_that_others_can_write_to_is_not_used(tmp_path, monkeypatch):
    monkeypatch.setenv(cache.VARIABLE, str(tmp_path))
    cache.write("jgs_a-0123456789abcdef", b"code")
    assert cache.read("jgs_a-0123456789abcdef") == b"code"
    tmp_path.chmod(0o777)
    with pytest.warns(RuntimeWarning, match="someone else can write"):
        assert cache.read("jgs_a-0123456789abcdef") == b""


def test_the_cache_drops_its_own_files_that_were_used_longest_ago(tmp_path, monkeypatch):
    monkeypatch.setenv(cache.VARIABLE, str(tmp_path))
    monkeypatch.setattr(cache, "MOST_BYTES", 350)
    (tmp_path / "notes").write_bytes(bytes(1000))
    names = [f"jgs_a-{number:016}.cu" for number in range(4)]
    for number, name in enumerate(names[:3]):
        cache.write(name, bytes(100))
        os.utime(tmp_path / name, (number, number))
    cache.read(names[0])
    cache.write(names[3], bytes(100))
    assert {each.name for each in tmp_path.iterdir()} == {"notes", names[0], *names[2:]}


@pytest.mark.slow
def test_a_program_from_the_compilation_cache_runs_in_a_new_process(tmp_path):
    variables = {
        "JAX_COMPILATION_CACHE_DIR": tmp_path,
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": 0,
        "JAX_LOG_COMPILES": 1,
    }
    in_new_process(RUN, **variables)
    assert "cache hit for 'jit_run'" in in_new_process(RUN, **variables).stderr


def test_an_exported_message_runs_after_a_mere_import(tmp_path):
    exec(PROGRAM, scope := {})
    exported = jax.export.export(jax.jit(scope["run"]), disabled_checks=jgs.export_safety_checks())(
        *scope["operands"]
    )
    assert re.search("jgs_cpu_propagate|jgs_cuda_launch", exported.mlir_module())
    (tmp_path / "program").write_bytes(exported.serialize())
    loaded = f"jax.export.deserialize(bytearray(open({str(tmp_path / 'program')!r}, 'rb').read()))"
    in_new_process(PROGRAM + f"assert {loaded}.call(*operands).tolist() == [10, 1, 0]")


@pytest.mark.parametrize("problem", ["missing", "false"])
def test_without_a_compiler_auto_warns_once_and_takes_xla(problem, monkeypatch):
    def run(backend, power):
        x = np.float32([1, 2])
        return jgs.propagate(
            lambda s, d, e: (s + d) ** power, ([0], [1]), source=x, destination=x, backend=backend
        )

    monkeypatch.setenv("CXX", problem)
    monkeypatch.setattr(build, "host_problem", build.host_problem.__wrapped__)
    jax.clear_caches()
    with jax.default_device(jax.devices("cpu")[0]):
        with pytest.warns(match="need a C.. compiler.*CXX") as warned:
            assert [run("auto", power).tolist() for power in (2, 3)] == [[0, 9], [0, 27]]
        assert len(warned) == 1
        with pytest.raises(RuntimeError, match="backend='cpu' cannot run a message"):
            run("cpu", 2)
    jax.clear_caches()


def test_without_nvrtc_auto_warns_and_takes_xla(monkeypatch):
    monkeypatch.setitem(sys.modules, "cuda.bindings", None)
    monkeypatch.setattr("jgs._backends.gpu.backend.gpus", lambda: ["a GPU"])
    monkeypatch.setattr(_backends, "select", lambda name, platform: _backends.load("pallas"))
    with pytest.warns(match="need NVRTC.*cuda13 or cuda12"):
        assert _backends.select_for_messages("auto", "cuda") is _backends.load("xla")


@pytest.mark.thorough
def test_several_threads_build_and_run_at_once(backend):
    device, x = jnp.zeros(()).device, np.float32([[1] * 8, [2] * 8])

    def run(number):
        with jax.default_device(device):
            function = jax.jit(
                lambda x: jgs.propagate(
                    lambda s, d, e: s * d + number % 3, ([0], [1]), source=x, destination=x, backend=backend
                )
            )
            return {float(function(x)[1, 0]) for _ in range(20)}

    with concurrent.futures.ThreadPoolExecutor(6) as threads:
        assert list(threads.map(run, range(6))) == [{2}, {3}, {4}] * 2


@pytest.mark.slow
@pytest.mark.skipif(jax.default_backend() != "gpu", reason="needs an NVIDIA GPU")
def test_printed_kernels_run_in_a_cuda_graph():
    check = """
function = jax.jit(run).lower(*operands).compile()
for scale in 1, 2, 3, 4:
    assert function(operands[0] * scale, operands[1]).tolist() == [10 * scale**2, scale**2, 0]
"""
    flags = "--xla_gpu_graph_min_graph_size=1 --xla_gpu_enable_command_buffer=FUSION,CUSTOM_CALL"
    log = in_new_process(
        PROGRAM + check,
        XLA_FLAGS=flags,
        TF_CPP_MIN_LOG_LEVEL=0,
        TF_CPP_VMODULE="traced_command=5,command_executor=5",
    ).stderr
    assert "Record traced command" in log and "kCustomCall: 1" in log, log[-3000:]
