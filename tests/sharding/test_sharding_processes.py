"""Two real processes under `jax.distributed`, with two CPU devices each, that talk on loopback only."""

import os
import re
import runpy
import socket
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import jgs

HERE = Path(__file__).parent
EXAMPLE = str(HERE.parents[1] / "examples" / "distributed_gcn.py")
EPOCHS = 12


def run_workers(folder):
    """The output of each. They write to files, since a full pipe would stop one and so both."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    environment = {name: value for name, value in os.environ.items() if "_proxy" not in name.lower()} | {
        "JAX_PLATFORMS": "cpu",
        "JAX_DISABLE_MOST_OPTIMIZATIONS": "1",
        "XLA_FLAGS": "--xla_force_host_platform_device_count=2",
        "PYTHONPATH": os.pathsep.join(filter(None, [str(HERE.parent), os.environ.get("PYTHONPATH")])),
    }
    command = [sys.executable, HERE / "process_worker.py", EXAMPLE, f"--coordinator={address}"]
    logs, workers = [folder / f"{index}.log" for index in range(2)], []
    try:
        for index, log in enumerate(logs):
            options = ["--processes=2", f"--process-id={index}", f"--epochs={EPOCHS}"]
            with log.open("w") as file:
                workers.append(subprocess.Popen(command + options, env=environment, stdout=file, stderr=file))
        codes = [worker.wait(timeout=300) for worker in workers]
    finally:
        for worker in workers:
            worker.kill()
    outputs = [log.read_text() for log in logs]
    assert codes == [0, 0], "\n".join(outputs)
    return outputs


@pytest.mark.slow
def test_two_processes_match_one_device(tmp_path):
    outputs = run_workers(tmp_path)
    assert all("values and gradients match" in output for output in outputs)
    assert "4 shards) in 2 processes" in outputs[0]

    data = jgs.datasets.communities()
    nodes = {name: getattr(data, name) for name in ("x", "y", "train_mask", "test_mask")}
    train = runpy.run_path(EXAMPLE)["train"]
    expected, _ = np.transpose(train(jgs.prepare(data.edge_index, data.num_nodes), nodes, 5, EPOCHS))
    losses = [float(loss) for loss in re.findall(r"loss ([\d.]+)", outputs[0])]
    np.testing.assert_allclose(losses, expected, atol=2e-5)
    assert losses[-1] < 0.8 * losses[0]
