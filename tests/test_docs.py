"""The Python examples in the README and the manual, run page by page, and the links between the pages."""

import re
import runpy
from pathlib import Path

import jax
import pytest

import jgs
from jgs import _backends
from jgs._compiler import cpp

ROOT = Path(__file__).parent.parent
PAGES = {
    str(path.relative_to(ROOT)): path for path in [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
}
EXAMPLES = {
    name: "\n".join(blocks)
    for name, path in PAGES.items()
    if (blocks := re.findall(r"^```python\n(.*?)^```", path.read_text(), re.DOTALL | re.MULTILINE))
}


@pytest.mark.parametrize(
    "page", [pytest.param(page, marks=[pytest.mark.slow] * (page != "README.md")) for page in EXAMPLES]
)
def test_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(_backends, "_REGISTRY", dict(_backends._REGISTRY))  # One page adds a back end.
    Path("examples.py").write_text(EXAMPLES[page])
    runpy.run_path("examples.py", run_name="__main__")


@pytest.mark.parametrize("page", PAGES)
def test_links_lead_somewhere(page):
    prose = re.sub(r"```.*?```|`[^`\n]*`", "", PAGES[page].read_text(), flags=re.DOTALL)
    targets = re.findall(r"\]\((?!https?:)([^)#]+)", prose)
    assert [target for target in targets if not (PAGES[page].parent / target).exists()] == []


def test_the_pages_that_code_names_exist():
    sources = [
        path
        for folder in ("jgs", "pallas_kernels", "bench", "examples")
        for path in (ROOT / folder).rglob("*.py")
    ]
    named = {page for path in sources for page in re.findall(r"docs/[\w/-]+\.md", path.read_text())}
    assert "docs/datasets.md" in named and named <= PAGES.keys()


def test_the_overview_of_the_reference_names_every_function_and_layer():
    overview = PAGES["docs/reference.md"].read_text()
    assert [name for name in (*jgs.__all__, *jgs.linen.__all__) if f"`{name}`" not in overview] == []


def test_the_design_page_quotes_the_source_that_its_message_gets(monkeypatch):
    page, printed, original = PAGES["docs/architecture.md"].read_text(), [], cpp.source_of
    monkeypatch.setattr(cpp, "source_of", lambda kernel: printed.append(original(kernel)) or printed[-1])
    [function], [quoted] = (
        re.findall(rf"```{start}(.*?)```", page, re.DOTALL) for start in ("text\n(?=def)", r"c\+\+")
    )

    def layer(x, radial, first, second):
        names = {"sigmoid": jax.nn.sigmoid, "A": first, "W": second}
        exec(function, names)
        return jgs.propagate(
            names["message"], ([0, 1], [1, 0]), source=x, destination=x, edge=radial, backend="cpu"
        )

    shapes = (2, 128), (2, 32), (128, 128), (32, 128)
    jax.jit(layer).trace(*(jax.ShapeDtypeStruct(each, "float32") for each in shapes)).lower(
        lowering_platforms=("cpu",)
    )
    assert [line for line in quoted.splitlines() if line not in printed[0]] == []
