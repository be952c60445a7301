"""Installs a copy of the checkout with pip, in each way that users do. Takes minutes and a package index."""

import os
import shutil
import subprocess
import venv
import zipfile
from pathlib import Path

import pytest

pytestmark = pytest.mark.skipif(
    os.environ.get("JGS_TEST_INSTALL") != "1", reason="builds the package; set JGS_TEST_INSTALL=1"
)

CHECKOUT = Path(__file__).parents[1]
LIBRARY = "jgs/libjgs_cpu.so"
# For tests of where the library goes, an unoptimised one is enough and builds sooner.
UNOPTIMISED = "--config-settings=cmake.build-type=None"
SUM = """
import jax, jgs, numpy as np
def total(x):
    return jgs.gather_segment_reduce(x, np.array([[0, 1, 2], [1, 1, 0]]))
x = np.float32([1, 2, 4])
assert total(x).tolist() == [4, 3, 0]
print(jgs.__file__, "jgs_cpu_aggregate" in jax.jit(total).lower(x).as_text())
"""


def call(*command, cwd, succeeds=True, **variables):
    inherited = {name: value for name, value in os.environ.items() if not name.startswith(("JGS_", "PYTHON"))}
    environment = {**inherited, "JAX_PLATFORMS": "cpu", **variables}
    done = subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True, check=False)
    assert (done.returncode == 0) == succeeds, done.stdout + done.stderr
    return done


@pytest.fixture(scope="module")
def python(tmp_path_factory):
    home = tmp_path_factory.mktemp("environment")
    venv.create(home, with_pip=True, symlinks=True)
    return home / "bin" / "python"


@pytest.fixture
def source(tmp_path):
    copy = tmp_path / "source"
    for name in ("jgs", "pallas_kernels", "csrc"):
        shutil.copytree(CHECKOUT / name, copy / name, ignore=shutil.ignore_patterns("*.so", "__pycache__"))
    for name in ("pyproject.toml", "CMakeLists.txt", "README.md", "LICENSE"):
        shutil.copy(CHECKOUT / name, copy)
    return copy


def install(python, *arguments, **options):
    call(python, "-m", "pip", "uninstall", "--yes", "jgs", cwd=python.parent)
    return call(python, "-m", "pip", "install", *arguments, cwd=python.parent, **options)


def check_kernel_runs(python, cwd, imported_from):
    path, used_kernel = call(python, "-c", SUM, cwd=cwd).stdout.rsplit(maxsplit=1)
    assert Path(path).is_relative_to(imported_from)
    assert used_kernel == "True"


def test_wheel_from_a_git_url(python, source, tmp_path):
    git = ("git", "-c", "user.name=test", "-c", "user.email=test@example.invalid")
    for command in (["init"], ["add", "."], ["commit", "-m", "Copy"]):
        call(*git, *command, cwd=source)
    call(python, "-m", "pip", "wheel", "--no-deps", f"git+{source.as_uri()}", cwd=tmp_path)
    (wheel,) = tmp_path.glob("jgs-*-py3-none-*.whl")
    install(python, wheel)
    check_kernel_runs(python, cwd=tmp_path, imported_from=python.parents[1])
    check_kernel_runs(python, cwd=source, imported_from=source)  # a checkout borrows the installed library


def test_editable(python, source, tmp_path):
    install(python, UNOPTIMISED, "--editable", source)
    check_kernel_runs(python, cwd=tmp_path, imported_from=source)


def test_without_a_compiler(python, source, tmp_path):
    (source / LIBRARY).write_text("left by a build by hand")
    call(python, "-m", "pip", "wheel", "--no-deps", source, cwd=tmp_path, CXX=str(tmp_path / "absent"))
    (wheel,) = tmp_path.glob("jgs-*.whl")
    with zipfile.ZipFile(wheel) as archive:
        assert LIBRARY not in archive.namelist()
    install(python, wheel)
    done = call(python, "-c", SUM, cwd=tmp_path)
    assert done.stdout.split()[-1] == "False"
    assert "without a working C++ compiler" in done.stderr


def test_a_compile_error_fails_the_install(python, source):
    for name in ("problems.h", "parallel.h"):
        (source / "csrc" / name).write_text("#include <not_a_header>\n")
    done = install(python, source, succeeds=False)
    assert "not_a_header" in done.stdout + done.stderr
