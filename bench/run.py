"""Times jgs against its peers on this machine. docs/benchmark.md describes the method."""

import argparse
import os
import sys
import tempfile
from pathlib import Path


def main() -> int:
    # JAX reads these as it is imported. The card is shared with PyTorch and with the compiling workers.
    early = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    early.add_argument("--platform")
    if early.parse_known_args()[0].platform == "cpu":
        os.environ["JAX_PLATFORMS"] = "cpu"
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
    os.environ["JAX_ENABLE_COMPILATION_CACHE"] = "false"  # Compile times are results.
    os.environ["CUDA_CACHE_DISABLE"] = "1"
    os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "1")  # Its pool starts more slowly than it saves.
    if "XLA_CLIENT_MEM_FRACTION" not in os.environ:
        os.environ.setdefault("XLA_PYTHON_CLIENT_MEM_FRACTION", "0.9")
    sys.path[0] = str(Path(__file__).resolve().parents[1])

    from bench import command

    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as kernels:
        os.environ["JGS_KERNEL_CACHE"] = kernels  # It starts empty, and passes on what the workers build.
        return command.main(sys.argv[1:])


if __name__ == "__main__":
    sys.exit(main())
