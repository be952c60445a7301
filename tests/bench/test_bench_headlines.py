"""The README's figures are those of the committed result files."""

import statistics
from pathlib import Path

import pytest

from bench import results, suites

ROOT = Path(__file__).parents[2]
# The README's columns, and their files in bench/results.
MACHINES = {"H100": "h100", "2 CPU cores": "cpu-2", "16 CPU cores": "cpu-16"}
# The README's rows, and the titles that each has in a summary. With several titles, every case counts against
# its fastest peer. A row that no machine has measured is left out.
ROWS = {
    "sum, against cuSPARSE, MKL, SciPy, `torch.compile` and JAX": ["reduce sum / fastest peer"],
    "the same after `jgs.optimize`": ["optimized / fastest peer"],
    "sum as a lone call, by wall time, against those peers": [
        "reduce sum, a lone call's wall time / fastest peer"
    ],
    "sum from shuffled edges, with the sort, against JAX": ["raw / plain JAX"],
    "the same with gradient": ["raw with gradient / plain JAX"],
    "a GCN's training step, against JAX and PyG": ["gcn step / scatter on xla", "gcn step / PyG"],
    "an epoch of GIN with loading, by wall time, against PyG and jraph": [
        "gin_epoch, with loading / PyG",
        "gin_epoch, with loading / PyG with workers",
        "gin_epoch, with loading / jraph",
    ],
}
# The same for the table of messages, of which the first four run on the real graphs.
MESSAGE_MACHINES = {"H200": "h200", "2 CPU cores": "cpu-2", "16 CPU cores": "cpu-16"}
MESSAGE_ROWS = {
    "a max, against JAX and, on a CPU, PyTorch": [
        "reduce max with gradient / plain JAX",
        "reduce max with gradient / PyTorch",
    ],
    "GAT, against JAX and, on a GPU, PyG": ["gat with gradient / plain JAX", "gat with gradient / PyG"],
    "an unedited GCN's step under `jgs.fuse`, with its sorts": ["fuse / plain JAX"],
    "a gated message, against JAX": ["gated with gradient / plain JAX"],
    "a mesh model's MLP, against JAX": ["mesh with gradient / plain JAX"],
    "PaiNN's message, against JAX": ["painn with gradient / plain JAX"],
    "MACE's convolution, against JAX": ["mace with gradient / plain JAX"],
    "the same against e3j's hand-written kernels": ["mace with gradient / e3j"],
    "the same to the second order": ["mace_second_order / e3j"],
}


def headline_comparisons(platform):
    return [
        each
        for each in suites.comparisons(platform)
        if suites.kind_of_graph(each.cases[0]) == "real" or each.suite == "messages"
    ]


def cell(document, titles):
    ratios = {}
    for comparison in headline_comparisons(document["machine"]["platform"]):
        if comparison.title in titles:
            values, lacking = suites.evaluate(document, comparison)
            is_whole = not lacking and len(values) == len(comparison.cases)
            assert is_whole or not values, f"{comparison.title} lacks some graphs, widths or peers"
            ratios |= {case: min(value, ratios.get(case, value)) for case, value in values.items()}
    if not ratios:
        return ""
    mean, worst = statistics.geometric_mean(ratios.values()), min(ratios.values())
    return f"{mean:.2f} ({worst:.2f})" if len(ratios) > 1 else f"{mean:.2f}"


def headlines(heading, machines, own_rows):
    documents = [results.read(ROOT / f"bench/results/{name}.json") for name in machines.values()]
    rows = [
        [label, *(cell(document, titles) for document in documents)] for label, titles in own_rows.items()
    ]
    lines = [f"| {' | '.join(row)} |" for row in [[heading, *machines], *rows] if any(row[1:])]
    lines.insert(1, "|---" * (1 + len(machines)) + "|")
    return "\n".join(lines)


def test_every_row_names_known_comparisons():
    known = {each.title for platform in ("cpu", "gpu") for each in headline_comparisons(platform)}
    assert [
        title for titles in (ROWS | MESSAGE_ROWS).values() for title in titles if title not in known
    ] == []


TABLES = [("operation", MACHINES, ROWS), ("message", MESSAGE_MACHINES, MESSAGE_ROWS)]


@pytest.mark.parametrize("parts", TABLES, ids=lambda parts: parts[0])
def test_the_readme_has_the_figures_of_the_result_files(parts):
    table = headlines(*parts)
    is_current = f"\n\n{table}\n" in (ROOT / "README.md").read_text(encoding="utf-8")
    if not is_current:
        print(table)  # Unlike a failure's message, the output has no prefix on each line.
    assert is_current, "Replace the table under Speed in README.md with the one in the captured output."
