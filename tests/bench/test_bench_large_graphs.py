"""`bench.large_graphs` checks its contenders and prints a ratio."""

import re

import pytest

pytestmark = pytest.mark.exhaustive


@pytest.mark.parametrize(
    "arguments",
    [
        pytest.param(["hgt", "--scale", "0.0002"], id="against_pyg"),
        pytest.param(["host", "--dataset", "star", "--nodes", "1024"], id="from_the_host"),
    ],
)
def test_a_case_prints_its_ratio(arguments, capsys):
    for module in ("flax.nnx", *["torch_geometric"] * ("hgt" in arguments)):
        pytest.importorskip(module, exc_type=ImportError)
    from bench import large_graphs

    large_graphs.main([*arguments, "--rounds", "1"])
    assert float(re.findall(r"\w+ / \w+: ([\d.]+)", capsys.readouterr().out)[0]) > 0
