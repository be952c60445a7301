import os
import socket
from pathlib import Path

import pytest

from jgs.datasets import _download


@pytest.fixture(autouse=True)
def no_network(monkeypatch, tmp_path):
    """Points downloads at a loopback port that refuses connections, and the cache at an empty folder."""
    monkeypatch.setattr("pooch.os_cache", lambda project: tmp_path / "cache" / project)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        monkeypatch.setattr(_download, "BASE_URL", f"http://127.0.0.1:{reserved.getsockname()[1]}/")
        yield


@pytest.fixture
def real_data():
    if not os.environ.get("JGS_DATA"):
        pytest.skip("JGS_DATA is unset, so there is no real data")
    return Path(os.environ["JGS_DATA"])


@pytest.fixture
def write(tmp_path):
    def write(content, name="graph.txt"):
        path = tmp_path / name
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return path

    return write
