"""The suite `published`, on a toy potential that needs no library. No test looks at a time."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import programs
import pytest

import jgs
from bench import command, compiling, machine, report, results, suites
from bench.published import MODELS, Published, jobs, systems
from bench.runner import Runner
from bench.suites import published
from pallas_kernels import cache


def toy(size):
    def energy(kernel, positions, senders, receivers):
        return jnp.sin(jax.ops.segment_sum(jnp.tanh(positions @ kernel)[senders], receivers, size)).sum()

    positions = systems.shaken_grid(size, 0.1)
    edges = systems.pairs(positions, 0.6)
    inputs, target = systems.in_32_bits((positions, *edges)), systems.made_up_vectors(size)
    return jobs.Model(energy, lambda key, *_: jax.random.normal(key, (3, 16)), inputs, target, edges[1])


def plan(platform):
    return suites.plan([each for each in suites.comparisons(platform) if each.suite == "published"], platform)


@pytest.fixture
def toys(monkeypatch):
    models = {
        "toy": Published("jax", toy, 16, {jobs.forces: 80}),
        "trained toy": Published("jax", toy, 16, {jobs.training_on_forces: 80}),
        "absent": Published("no_such_library", toy, 16, {jobs.training: 80}),
    }
    monkeypatch.setattr(published, "MODELS", models)


def test_each_job_has_fuse_in_each_of_its_places():
    names = {}
    for entry in plan("gpu"):
        names.setdefault(entry.case.dataset, []).append(entry.name)
    assert len(MODELS) == 10 and len(names) == 12
    assert names["PET, forces, 3,000 nodes"] == ["jax", "jgs", "jgs-forces"]
    assert names["e3x, training on forces, 2,000 nodes"] == ["jax", "jgs", "jgs-forces", "jgs-step"]
    assert names["MACE, training on forces, 300 nodes"] == ["jax", "jgs"]
    assert names["GNS, training, 8,000 nodes"] == ["jax", "jgs", "jgs-step"]
    assert "GNS, training, 800 nodes" in {entry.case.dataset for entry in plan("cpu")}


@pytest.mark.slow
def test_a_case_compiles_in_new_processes_and_is_reported(toys, tmp_path, capsys):
    flags = [
        "--suite",
        "published",
        "--only",
        "toy, forces",
        "absent",
        "--workers",
        "2",
        "--json",
        str(tmp_path / "out.json"),
    ]
    assert command.main(flags) == 1
    document = results.read(tmp_path / "out.json")
    [record] = document["cases"]
    assert [each["name"] for each in results.timed(record) if each["cold"] and each["peak_bytes"]] == [
        "jax",
        "jgs",
        "jgs-forces",
    ]
    assert results.named(record, "jgs-forces")["error"] < 1e-5
    printed = capsys.readouterr().out
    assert "no_such_library is not installed. See bench/published/requirements.txt" in printed
    for text in (printed, report.markdown(document)):
        assert "peak MB" in text and "first call with fuse over without" in text


def test_on_a_gpu_only_the_check_has_the_highest_precision(toys, monkeypatch):
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    entry = next(iter(plan("gpu")))
    workload = entry.build(published.Job(entry.case))
    calls = workload.call, workload.checked_call
    texts = [programs.lowered_text(call, *workload.shapes(), platform="cuda") for call in calls]
    assert ["HIGHEST" in text for text in texts] == [False, True]


def test_a_wrong_gradient_in_the_checked_call_is_found(toys, monkeypatch):
    def spoils(function, backend):
        return lambda *arguments: jax.tree.map(lambda x: x * 1.002 if x.ndim else x, function(*arguments))

    def with_checked_call(place, problem, **backend):
        return published._workload(None, problem)._replace(
            checked_call=published._workload(place, problem).call
        )

    monkeypatch.setattr(jgs, "fuse", spoils)
    monkeypatch.setattr(published.Job, "is_cold", False)
    entries = [each for each in plan(jax.default_backend()) if "toy, training" in each.case.dataset]
    for at, place in ((0, None), (-1, "step")):
        build = functools.partial(with_checked_call, place)
        entries[at] = entries[at]._replace(contender=dataclasses.replace(entries[at].contender, build=build))
    [record] = Runner(dict.fromkeys([entries[0], entries[-1]], 0), 0, print).records()
    assert [each["status"] for each in record["results"]] == ["ok", "wrong"]
    assert record["results"][1]["error"] == pytest.approx(0.002, rel=0.01)


def test_the_contenders_of_one_model_compile_side_by_side_on_a_gpu(monkeypatch):
    monkeypatch.setattr(machine, "cores", lambda: 16)
    chosen = {entry: 0 for entry in plan("gpu") if "PET" in entry.case.dataset}
    assert [command._default_workers(chosen, platform) for platform in ("gpu", "cpu")] == [3, 0]


def test_at_most_six_models_compile_at_once(monkeypatch):
    def refuse(*job):
        raise RuntimeError("not here")

    said = []
    monkeypatch.setattr(compiling, "_in_new_process", refuse)
    compiling.compile_ahead(dict.fromkeys(plan("gpu"), published.Job), 15, said.append, lambda is_cold: None)
    assert said[0] == "Compiling 36 programs, 6 at a time"


def test_a_cold_program_reads_no_kernel_of_another_but_leaves_its_own(monkeypatch, tmp_path):
    def build():
        cache.write("jgs_new", b"built")
        return cache.read("jgs_old")

    monkeypatch.setenv(cache.VARIABLE, str(tmp_path))
    monkeypatch.setattr(compiling, "_in_worker", build)
    cache.write("jgs_old", b"earlier")
    assert compiling._without_kernels() == b""
    assert [cache.read("jgs_old"), cache.read("jgs_new")] == [b"earlier", b"built"]


def test_an_empty_parameter_hides_no_error():
    wanted = [np.zeros((0, 3)), np.float32([2, 4])]
    assert published.Job.error(None, [wanted[0], np.float32([2, 5])], wanted) == 0.25
