"""The benchmark of neighbour lists runs, and notices a wrong list."""

import pytest

import jgs
from bench import neighbors

pytestmark = pytest.mark.exhaustive


def test_it_reports_each_contender(capsys, monkeypatch):
    monkeypatch.setattr(neighbors, "CLOUDS", 1)
    neighbors.main(["--water", "2x64", "--features", "3"])
    assert capsys.readouterr().out.count("ms by the wall") >= 7


def test_it_refuses_a_list_that_lacks_edges(monkeypatch):
    search = jgs.radius_graph
    monkeypatch.setattr(jgs, "radius_graph", lambda positions, cutoff, **rest: search(positions, 4, **rest))
    with pytest.raises(AssertionError):
        neighbors.main(["--water", "2x64", "--features"])
