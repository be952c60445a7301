"""The benchmark is not installed with jgs, so its tests find it in the checkout."""

import sys
from pathlib import Path

import pytest

# Last on the path, so that an installed jgs is still the one tested.
sys.path.append(str(Path(__file__).resolve().parents[2]))


@pytest.fixture(autouse=True)
def quick(monkeypatch):
    monkeypatch.setattr("bench.machine._COPY_BYTES", {"cpu": 1024, "gpu": 1024})
    monkeypatch.setattr("bench.timing._MOST_RUNS", {"cpu": 2, "gpu": 2})
