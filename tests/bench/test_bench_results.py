"""The result file and what is made from it. The times in format_1.json are made up, to be easy to divide."""

import copy
import dataclasses
import json
import shutil
from pathlib import Path

import jax
import pytest

from bench import command, report, results, suites, timing
from bench.cases import REAL, SMALL
from bench.comparisons import speed

FIXTURE = Path(__file__).with_name("format_1.json")


@pytest.fixture
def document():
    return results.read(FIXTURE)


def test_format_1_is_read_and_written_back_unchanged(document, tmp_path):
    results.write(document, tmp_path / "copy.json")
    assert (tmp_path / "copy.json").read_text() == FIXTURE.read_text()
    assert [path.name for path in tmp_path.iterdir()] == ["copy.json"]


@pytest.mark.parametrize(
    ("text", "message"),
    [('{"format": 2}', "format 2.*Update jgs"), ("[]", "not a result file"), ("{", "not JSON")],
)
def test_other_files_are_refused(tmp_path, text, message):
    (tmp_path / "other.json").write_text(text)
    with pytest.raises(ValueError, match=message):
        results.read(tmp_path / "other.json")


def test_another_machine_is_not_merged(document):
    assert results.resume(FIXTURE, document["machine"]) == document
    with pytest.raises(ValueError, match="another machine"):
        results.resume(FIXTURE, document["machine"] | {"cores": 2})


def test_ratios_use_device_time_and_ignore_wrong_peers(document):
    github, star = document["cases"]
    assert results.ratio(github) == pytest.approx(8)
    assert results.ratio(github, ("jax",)) == pytest.approx(9)
    assert results.ratio(star) == pytest.approx(0.5)
    star["results"][1]["device_s"] = None
    assert results.ratio(star) == pytest.approx(0.8)  # wall against wall, never a mix


def test_report_shows_times_floor_losses_and_what_was_left_out(document):
    text = " ".join(report.markdown(document).split())
    assert "| github F=32 | 10 us | 90 us | 80 us | 8.00x | 70 us | 2 us | 800 |" in text
    assert "| reduce sum / fastest peer | real | 1/12 | 8.00 | 8.00 (github F=32) |" in text
    assert "| reduce sum / fastest peer | generated | 1/8 | 0.50 | 0.50 (star F=32) |" in text
    assert "- reduce sum, star F=32: 0.50x against jax-sorted" in text
    for part in ("Imaginary GPU", "--suite sum", "jaxlib 0.11.2", "(synthetic)", "not installed", "90 GB"):
        assert part in text
    assert not report.warnings(document)
    document["runs"][0]["versions"]["jaxlib"] = "0.11.0"
    assert "publish no ratio" in report.markdown(document)


def test_a_summary_row_has_the_mean_the_worst_case_and_what_is_lacking(document):
    github, star = map(results.case_of, document["cases"])
    cases = github, star, dataclasses.replace(github, feature=5)
    comparison = speed("sum", cases, "fastest peer", None)

    def row(**changes):
        table = report.summary(document, [dataclasses.replace(comparison, **changes)])
        return [cell.strip() for cell in table.splitlines()[-1].split("|")[3:-1]]

    assert row()[:3] == ["2/3", "2.00", "0.50 (star F=32)"]
    assert row(is_cost=True)[:3] == ["2/3", "", "8.00 (github F=32)"]
    assert row(cases=(github,), peers=("bcsr",))[3] == ""
    assert row(cases=(github,), peers=("bcsr", "torch"))[3] == "torch-csr"
    assert row(cases=cases[2:]) == ["0/1", "", "", ""]


@pytest.mark.parametrize("platform", ["cpu", "gpu"])
def test_no_mean_mixes_real_graphs_with_others(platform):
    for comparison in suites.comparisons(platform):
        graphs = {case.dataset for case in comparison.cases}
        assert all(graphs <= {*kind} or graphs.isdisjoint(kind) for kind in (REAL, SMALL)), comparison.title
        if " / " in comparison.title and comparison.suite != "sweep" and graphs <= {*REAL}:
            assert graphs == {*REAL}, comparison.title


@pytest.mark.parametrize("platform", ["cpu", "gpu"])
def test_a_suite_on_its_own_gives_its_cases_all_their_contenders(platform):
    """Otherwise `--update` would take results away from the suites that ran before."""

    def entries(chosen):
        return set(suites.plan(chosen, platform))

    comparisons = suites.comparisons(platform)
    everything = entries(comparisons)
    for suite in suites.names():
        own = entries([each for each in comparisons if each.suite == suite])
        cases = {entry.case for entry in own}
        assert own == {entry for entry in everything if entry.case in cases}


@pytest.mark.parametrize("platform", ["cpu", "gpu"])
def test_every_comparison_asks_for_the_contenders_that_it_reads(document, platform):
    document["machine"]["platform"] = platform
    record = document["cases"][0]
    result = record["results"][0] | dict.fromkeys(
        ["distinct_results", "temp_bytes", "peak_bytes", "optimize_s", "cold"], 1
    )
    for comparison in suites.comparisons(platform):
        case = comparison.cases[0]
        found = [
            result | {"name": entry.name, "group": entry.contender.group}
            for entry in suites.entries(case, platform, comparison.backends, comparison.peers)
        ]
        document["cases"] = [record | {"case": vars(case), "results": found}]
        if case.op == "optimized":  # Its peers are those of the plain sum.
            document["cases"].append(record | {"case": vars(dataclasses.replace(case, op="reduce"))})
        values, lacking = suites.evaluate(document, comparison)
        assert case in values and not lacking, comparison.title


def test_adding_replaces_an_equal_case(document):
    github = copy.deepcopy(document["cases"][0]) | {"floor_bytes": 7}
    results.add(document, github)
    assert [record["floor_bytes"] for record in document["cases"]] == [2000000, 7]
    json.dumps(document, allow_nan=False)


@pytest.mark.slow
def test_plot_draws_beside_the_file(tmp_path):
    pytest.importorskip("matplotlib")
    assert command.main(["--plot", shutil.copy(FIXTURE, str(tmp_path / "card.json"))]) == 0
    assert (tmp_path / "card-reduce-sum.png").read_bytes().startswith(b"\x89PNG")


PROFILE = """planes { name: "/device:GPU:0"
  lines { name: "Stream #1(Memcpy)" events { metadata_id: 2 offset_ps: 9000000 duration_ps: 3000000 } }
  lines { name: "Stream #2(Compute)" events { metadata_id: 1 offset_ps: 1000000 duration_ps: 2000000 } }
  lines { name: "XLA Ops" events { metadata_id: 1 offset_ps: 1000000 duration_ps: 2000000 } }
  event_metadata { key: 1 value { id: 1 name: "rows" } }
  event_metadata { key: 2 value { id: 2 name: "MemcpyD2D" } } }"""


def test_device_time_counts_the_kernels_and_copies_of_each_run(monkeypatch):
    events = timing.on_streams(jax.profiler.ProfileData.from_text_proto(PROFILE))
    assert events == [("rows", 2e-6), ("MemcpyD2D", 3e-6)]
    monkeypatch.setattr(timing, "_record_kernels", lambda call, count: events * count)
    measured = timing.measure(lambda: None, on_gpu=True)
    assert measured["device_s"]["median"] == pytest.approx(5e-6) and measured["timer"] == "profiler"
    assert measured["device_s"]["runs"] == measured["wall_s"]["runs"] and measured["kernels"] == events


def test_a_long_call_is_timed_in_a_queue(monkeypatch):
    monkeypatch.setattr(timing, "_record_kernels", lambda call, count: [("rows", 0.002)] * count)
    sent = []
    measured = timing.measure(lambda: sent.append(None), on_gpu=True)
    assert measured["timer"] == "queue"
    assert len(sent) == measured["wall_s"]["runs"] + 8 * measured["device_s"]["runs"]


@pytest.mark.skipif(jax.default_backend() == "gpu", reason="the profiler finds this machine's GPU")
def test_there_is_no_device_time_if_the_profiler_records_nothing():
    assert timing.measure(lambda: None, on_gpu=True)["device_s"] is None


@pytest.mark.parametrize(("timer", "scale", "ratio"), [("cupti", 1, 1.5), ("cupti", 0.1, 2), ("queue", 1, 2)])
def test_long_calls_whose_copies_were_not_counted_compare_by_wall_time(timer, scale, ratio):
    def result(name, device, wall):
        times = {"device_s": {"median": device * scale}, "wall_s": {"median": wall * scale}}
        return {"name": name, "group": name, "status": "ok", "timer": timer} | times

    record = {"results": [result("jgs", 0.003, 0.004), result("jax", 0.006, 0.006)]}
    assert results.ratio(record) == pytest.approx(ratio)
