"""The README's figures are those of the committed result files."""

import statistics
from pathlib import Path

from bench import results, suites

ROOT = Path(__file__).parents[2]
# The README's columns, and their files in bench/results.
MACHINES = {"H200": "h200", "2 CPU cores": "cpu-2"}
# The README's rows, and the titles that each has in a summary. With several titles, every case counts against
# its fastest peer.
ROWS = {
    "ten published models under `jgs.fuse`, against the same without": [
        "published models: fuse around the model / without"
    ],
    "MACE's convolution with gradients, against JAX and, on a GPU, e3j's hand-written kernels": [
        "mace with gradient / plain JAX",
        "mace with gradient / e3j",
    ],
    "GAT with gradients, against JAX and, on a GPU, PyG": [
        "gat with gradient / plain JAX",
        "gat with gradient / PyG",
    ],
    "the sum, against cuSPARSE, MKL, SciPy, `torch.compile` and JAX": ["reduce sum / fastest peer"],
    "the sum and its gradient from shuffled edges, with the sorts, against JAX": [
        "raw with gradient / plain JAX"
    ],
    "an epoch of GIN with loading, by wall time, against PyG and jraph": [
        "gin_epoch, with loading / PyG",
        "gin_epoch, with loading / PyG with workers",
        "gin_epoch, with loading / jraph",
    ],
}


def headline_comparisons(platform):
    return [
        each
        for each in suites.comparisons(platform)
        if suites.kind_of_graph(each.cases[0]) == "real" or each.suite in ("messages", "published")
    ]


def cell(document, titles):
    ratios = {}
    for comparison in headline_comparisons(document["machine"]["platform"]):
        if comparison.title in titles:
            values, lacking = suites.evaluate(document, comparison)
            is_whole = not lacking and len(values) == len(comparison.cases)
            assert is_whole or not values, f"{comparison.title} lacks some graphs, widths or peers"
            ratios |= {case: min(value, ratios.get(case, value)) for case, value in values.items()}
    mean, worst = statistics.geometric_mean(ratios.values()), min(ratios.values())
    return f"{mean:.2f} ({worst:.2f})" if len(ratios) > 1 else f"{mean:.2f}"


def headlines():
    documents = [results.read(ROOT / f"bench/results/{name}.json") for name in MACHINES.values()]
    rows = [[label, *(cell(document, titles) for document in documents)] for label, titles in ROWS.items()]
    lines = [f"| {' | '.join(row)} |" for row in [["case", *MACHINES], *rows]]
    lines.insert(1, "|---" * (1 + len(MACHINES)) + "|")
    return "\n".join(lines)


def test_every_row_names_known_comparisons():
    known = {each.title for platform in ("cpu", "gpu") for each in headline_comparisons(platform)}
    assert [title for titles in ROWS.values() for title in titles if title not in known] == []


def test_the_readme_has_the_figures_of_the_result_files():
    table = headlines()
    is_current = f"\n\n{table}\n" in (ROOT / "README.md").read_text(encoding="utf-8")
    if not is_current:
        print(table)  # Unlike a failure's message, the output has no prefix on each line.
    assert is_current, "Replace the table under Speed in README.md with the one in the captured output."
