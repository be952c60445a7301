"""The benchmark of `RGCNConv` runs, and notices a wrong gradient."""

import pytest

pytest.importorskip("flax")

from bench import relations

pytestmark = pytest.mark.exhaustive

SMALL = ["--nodes=50", "--edges=200", "--relations=40", "--width=32", "--blocks=2"]


def test_it_reports_a_time_and_the_memory(capsys):
    relations.main(SMALL)
    assert capsys.readouterr().out.splitlines()[1].split()[::2] == ["jgs", "ms", "GB"]


def test_it_refuses_a_wrong_gradient(monkeypatch):
    expected = relations.expected
    monkeypatch.setattr(relations, "expected", lambda problem: [1.01 * each for each in expected(problem)])
    with pytest.raises(AssertionError, match="jgs is wrong"):
        relations.main(SMALL)
