import sys
from pathlib import Path

import pytest

# The published models are built by the benchmark, which is not installed with jgs.
sys.path.append(str(Path(__file__).resolve().parents[2]))


@pytest.fixture(autouse=True)
def _fuse_small_graphs(small_graphs_are_fused):
    """Every test here wants that."""
