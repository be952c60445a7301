"""Whole runs of the benchmark on a tiny graph. No test looks at a time."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import jgs
from bench import checking, command, graphs, report, results, suites
from bench.base import Problem
from bench.operations import eager, in_jax

RUN = Path(command.__file__).with_name("run.py")


@pytest.fixture(scope="module")
def graph(tmp_path_factory):
    """More nodes than are sampled, a hub, empty rows, and no order."""
    edges = jgs.datasets.power_law(400, 1500, 200).edge_index
    path = tmp_path_factory.mktemp("graph") / "tiny.npz"
    np.savez(path, edge_index=np.random.default_rng(0).permutation(edges, axis=1), num_nodes=400)
    return str(path)


@pytest.fixture
def run(graph, tmp_path):
    def run(flags):
        path = tmp_path / "results.json"
        code = command.main(
            f"--dataset {graph} --feature 5 --backend auto --workers 0 --json {path} {flags}".split()
        )
        return code, results.read(path)

    return run


def statuses(record):
    return {result["name"]: result["status"] for result in record["results"]}


def add_contenders(monkeypatch, *added):
    monkeypatch.setattr(suites, "CONTENDERS", (*suites.CONTENDERS, *added))


@pytest.mark.parametrize(
    "flags",
    [
        "--op raw optimized segment_sum segment_softmax gat --peers",
        "--op reduce gatv2 --reduce max --peers jax-sorted",
    ],
)
@pytest.mark.slow
def test_contenders_agree_with_the_reference(run, monkeypatch, flags):
    monkeypatch.setattr(checking, "_ELEMENT_BUDGET", 4000)  # so that only some columns are checked
    code, document = run(f"--backward {flags}")
    assert code == 0 and document["cases"]
    for record in document["cases"]:
        names = ["jgs", *flags.partition("--peers")[2].split()]
        names += ["jgs-prepared"] * (record["case"]["op"] == "optimized")
        assert statuses(record) == dict.fromkeys(names, "ok")
        assert all(result["error"] < 1e-4 for result in record["results"])


def test_leaves_are_compared_each_by_its_own_scale():
    error = Problem.error
    wanted = [np.array([100.0]), np.array([0.01, 0]), np.zeros(2)]
    assert error(None, [wanted[0], wanted[1] + 1e-4, wanted[2]], wanted) == pytest.approx(0.01)
    assert error(None, [*wanted[:2], wanted[2] + 1e-5], wanted) == pytest.approx(0.1)
    assert not error(None, [*wanted[:2], wanted[2] * np.nan], wanted) <= 1
    assert error(None, wanted[:2], wanted) == np.inf


def test_a_hub_with_tiny_shares_is_still_checked():
    shares = np.array([[0.5], [0.5], [1e-6]])
    assert checking.error([shares * [[1], [1], [1.1]]], [shares]) == pytest.approx(0.1)
    assert checking.error([shares * np.nan], [shares]) == np.inf


@pytest.mark.parametrize(
    ("name", "edges", "largest"),
    [
        ("mesh", 26 * 48**3, 26),
        ("point-cloud", 1 << 20, 16),
        ("cliques", 256 * 30 * 29, 29),
        ("sampled", 1024 * 165, 15),
        ("molecules", 1 << 15, None),
        ("rmat", 1 << 21, None),
    ],
)
def test_unseen_graphs(name, edges, largest):
    graph = graphs.load(name)
    jgs.check_edges((graph.sources, graph.destinations), graph.size.nodes)
    found = graph.describe()
    assert found["edges"] == edges and found["synthetic"]
    assert found["largest_in_degree"] == largest if largest else found["largest_in_degree"] > 5000


@pytest.mark.parametrize(
    "flags", ["--op gcn --peers torch pyg", "--backward --op reduce gat --peers torch pyg"]
)
def test_the_peers_in_torch_agree(run, flags):
    pytest.importorskip("torch_geometric")
    code, document = run(flags)
    found = {name: status for record in document["cases"] for name, status in statuses(record).items()}
    assert code == 0 and len(found) > 2 and set(found.values()) == {"ok"}


def test_every_matmul_strategy_runs(run):
    code, document = run("--op matmul --out-feature 3 --reduce mean --peers")
    assert code == 0 and list(statuses(document["cases"][0]).values()) == ["ok"] * 4


@pytest.mark.slow
def test_a_training_step_is_compiled_by_a_worker_and_checked_against_its_peer(run, capsys):
    pytest.importorskip("flax")
    code, document = run("--op gcn --peers jax --workers 1")
    said = capsys.readouterr().err
    assert "Compiling 2 programs" in said and "this process" not in said
    ours, peer = document["cases"][0]["results"]
    assert code == 0 and ours["status"] == peer["status"] == "ok"
    assert ours["error"] < 0.25 and "error" not in peer


@pytest.mark.slow
def test_suites_add_up_to_one_page(graph, tmp_path, monkeypatch):
    tiny, path = graphs.load(graph), tmp_path / "results.json"
    monkeypatch.setattr(graphs, "load", lambda name: tiny)
    for flags in ("--suite sweep --dataset cora", "--suite unseen --dataset mesh --update"):
        assert command.main(f"{flags} --peers jax-sorted --workers 0 --json {path}".split()) == 0
    page = " ".join(report.markdown(results.read(path)).split())
    assert "/ plain JAX | small | 2/6 |" in page and "/ plain JAX | unseen | 3/18 |" in page
    assert page.count("Copy bandwidth") == 2


def test_one_lost_edge_is_loud_and_a_bad_peer_does_not_stop_the_run(run, monkeypatch, capsys):
    def loses_an_edge(case, graph, x, backend):
        hub_edge = graph.receivers.argsort()[graph.in_degree.cumsum()[graph.in_degree.argmax()] - 1]
        return jgs.gather_segment_reduce(
            x, (graph.senders.at[hub_edge].set(-1), graph.receivers), backend="xla"
        )

    def peer(name, **fields):
        return in_jax(name, "jax", ("reduce",), lambda *arguments: 1 / 0, "sorted", **fields)

    add_contenders(
        monkeypatch,
        in_jax("jgs-lossy", "jgs", ("reduce",), loses_an_edge, "graph"),
        peer("fails"),
        peer("absent", needs=("no_such_module",)),
        peer("huge", copies=1e12),
    )
    code, document = run("--peers jax")
    assert code == 1
    assert statuses(document["cases"][0]) == {
        **dict.fromkeys(["jgs", "jax-sorted", "jax-scatter"], "ok"),
        **{"jgs-lossy": "wrong", "fails": "failed", "absent": "missing", "huge": "does not fit"},
    }
    printed = capsys.readouterr()
    assert "WRONG: jgs-lossy" in printed.err
    assert "ZeroDivisionError" in printed.out and "no_such_module is not installed" in printed.out


@pytest.mark.slow
def test_a_killed_run_keeps_its_cases_and_update_merges(run, monkeypatch, tmp_path):
    def interrupts(case, edges, x):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        add_contenders(patch, eager("stop", "scipy", ("segment_sum",), interrupts, "sorted", needs=()))
        run("--op reduce segment_sum --peers scipy")
    assert [record["case"]["op"] for record in results.read(tmp_path / "results.json")["cases"]] == ["reduce"]
    run("--update --dtype bfloat16 --peers")
    code, document = run("--update --peers --repeat 3")
    assert code == 0
    assert [record["case"]["dtype"] for record in document["cases"]] == ["bfloat16", "float32"]
    assert [result["distinct_results"] for result in document["cases"][1]["results"]] == [1]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--backend nothing", "not available here"),
        ("--suite sum --feature 3", "Leave out --feature"),
        ("--update", "needs --json"),
        ("--op matmul --reduce max", "sum or mean"),
        ("--feature 0", "positive integer"),
    ],
)
def test_bad_flags_are_refused(capsys, flags, message):
    with pytest.raises(SystemExit, match="2"):
        command.main(flags.split())
    assert message in capsys.readouterr().err


@pytest.mark.slow
def test_the_script_compiles_in_a_worker_and_lists_a_missing_graph(graph, tmp_path):
    flags = f"--platform cpu --workers 1 --backend auto --peers scipy --dataset {graph} absent.npz"
    done = subprocess.run([sys.executable, RUN, *flags.split()], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 1 and "- absent.npz: " in done.stdout, done.stderr
    assert "this process" not in done.stderr  # said when a worker does not deliver
    rows = [line.split("|")[1].strip() for line in done.stdout.splitlines() if "x " in line and "e-" in line]
    assert rows == ["jgs", "scipy"]


def test_a_file_of_another_kind_is_not_overwritten(tmp_path):
    (notes := tmp_path / "notes.json").write_text("[1]")
    with pytest.raises(SystemExit, match="2"):
        command.main(["--json", str(notes)])
    assert notes.read_text() == "[1]"
