"""`python -m jgs.hlo`, `python -m jgs`, and the example that inspects a step."""

import os
import re
import runpy
import subprocess
import sys
from pathlib import Path

import jax
import pytest

import jgs.__main__
from jgs._backends import library as cpu_library
from jgs.hlo import __main__ as command

SMALL = ["--nodes", "50", "--edges", "400", "--features", "16", "--platform", "cpu"]


def cells(text, title):
    return re.search(rf"^{title}  +(.*)$", text, re.MULTILINE)[1].split()


def test_back_ends_side_by_side_with_dumps(tmp_path, capsys):
    command.main([*SMALL, "--grad", "--dump", str(tmp_path / "new")])
    out = capsys.readouterr().out
    assert re.search(r"^ +xla +cpu$", out, re.MULTILINE)
    assert (cells(out, "scatters"), cells(out, "sorts")) == (["2", "0"], ["0", "2"])
    for suffix, word in (
        ("jaxpr", "jgs_aggregate"),
        ("stablehlo.mlir", "stablehlo.custom_call"),
        ("optimised.hlo", "HloModule"),
    ):
        assert word in (tmp_path / "new" / f"gather_segment_reduce.cpu.{suffix}").read_text()


@pytest.mark.parametrize("op", command._OPERANDS)
def test_every_operation(op, capsys):
    backend = "xla" if op == "gather_scatter" else "cpu"
    command.main([*SMALL, "--op", op, "--backends", backend, "--prepared"])
    out = capsys.readouterr().out
    assert cells(out, "sorts") == ["0"]
    assert cells(out, "custom calls")[0].startswith("jgs_cpu" if backend == "cpu" else "none")


@pytest.mark.parametrize(
    "arguments, message",
    [
        (["--nodes", "-3"], "positive integer"),
        (["--op", "gather", "--reduce", "max"], "does not apply"),
        (["--op", "gat_attention", "--heads", "3"], "multiple of"),
        (["--backends", "fast"], "Unknown backend 'fast'"),
        (["--backends", "pallas"], "needs an NVIDIA GPU"),
        (["--backends", "xla", "--dump", __file__], "File exists"),
    ],
)
def test_bad_options(arguments, message, capsys):
    with pytest.raises(SystemExit) as stop:
        command.main([*SMALL, *arguments])
    assert stop.value.code and message in capsys.readouterr().err


def test_about_this_machine(capsys):
    jgs.__main__.main([])
    out = capsys.readouterr().out
    assert cells(out, "jax") == [jax.__version__] and jax.devices()[0].device_kind in out
    assert cells(out, "CPU instruction set") == [cpu_library.instruction_set()]
    assert cells(out, "  xla") == ["available"]


@pytest.mark.slow
def test_a_missing_library_is_explained(tmp_path):
    environment = os.environ | {"JGS_CPU_LIBRARY": str(tmp_path / "gone.so"), "JAX_PLATFORMS": "cpu"}
    out = subprocess.check_output([sys.executable, "-m", "jgs"], env=environment, text=True)
    assert re.search(r"^  cpu +unavailable: JGS_CPU_LIBRARY .* is not a file", out, re.MULTILINE)


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="the names in the reports are a CPU's")
def test_the_example_removes_the_scatters_and_then_the_sorts(capsys):
    runpy.run_path(str(Path(__file__).parents[2] / "examples" / "slow_step.py"))["main"]()
    reports = capsys.readouterr().out.split("== ")[1:]
    assert [cells(report, "scatters") == ["none"] for report in reports] == [False, True, True]
    assert [cells(report, "sorts") == ["none"] for report in reports] == [True, False, True]
    assert ["f32[200000," in report for report in reports] == [True, False, False]
