"""The published tables are those of the committed result files."""

from pathlib import Path

import pytest

from bench import report, results

ROOT = Path(__file__).parents[2]
MACHINES = sorted(
    {path.stem for path in (*ROOT.glob("bench/results/*.json"), *ROOT.glob("docs/results/*.md"))}
)


@pytest.mark.parametrize("machine", MACHINES)
def test_a_page_is_the_report_of_its_file(machine):
    document = results.read(ROOT / f"bench/results/{machine}.json")
    assert not [fault for record in document["cases"] for fault in results.faults(record)]
    page = (ROOT / f"docs/results/{machine}.md").read_text()
    assert page == report.markdown(document) + "\n", "docs/performance.md says how to generate it again"
