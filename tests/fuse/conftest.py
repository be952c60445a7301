import sys
from pathlib import Path

import pytest

from jgs._fuse import costs

# The published models are built by the benchmark, which is not installed with jgs.
sys.path.append(str(Path(__file__).resolve().parents[2]))


@pytest.fixture(autouse=True)
def small_graphs_are_fused(monkeypatch):
    """On a GPU, `fuse` would leave these tests' graphs alone."""
    monkeypatch.delitem(costs.COSTS, "cuda")
