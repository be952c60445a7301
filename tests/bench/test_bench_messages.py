"""The suite `messages`, on a few atoms."""

import functools

import jax
import numpy as np
import pytest
from scipy.linalg import expm

from bench import command, messages, results, suites
from bench.base import Contender
from bench.cases import Case
from bench.suites.messages import Messages, _differentiated, _in_plain_jax, e3j_convolution


@pytest.mark.parametrize(("name", "counts"), [("tensor_product", (15, 137)), ("mace", (10, 86))])
def test_the_couplings_commute_with_rotations_and_are_sparse(name, counts):
    tables = [table for *_, table in messages.paths(name)]
    assert (len(tables), sum(map(np.count_nonzero, tables))) == counts
    for table in tables:
        turns = [expm(np.tensordot([0.3, -1, 2], messages._generators(size // 2), 1)) for size in table.shape]
        np.testing.assert_allclose(np.einsum("ai,bj,ck,ijk->abc", *turns, table), table, atol=1e-6)


@pytest.mark.parametrize("name", messages.TENSOR_PRODUCTS)
def test_both_forms_of_a_tensor_product_agree(name):
    message, rng = messages.MESSAGES[name], np.random.default_rng(0)
    parameters, source, edge = (
        {name: rng.normal(size=shape) / (8 if name == "radial" else 1) for name, shape in own.items()}
        for own in (message.parameters, message.source, message.edge)
    )
    found = (
        jax.jit(form)(parameters, source, None, edge) for form in (message.function, messages.unrolled(name))
    )
    jax.tree.map(functools.partial(np.testing.assert_allclose, atol=1e-5), *found)


def test_the_second_order_differentiates_the_gradient_by_operands_and_cotangent():
    call = _differentiated(Case("mace_second_order", "", 1), lambda edges, x: x**3)
    assert call(None, 2.0, 5.0, 7.0) == (3 * 2**2 * 5, 2**3, 6 * 2 * 5 * 7, 3 * 2**2 * 7)


def test_e3j_runs_mace_at_each_order_on_a_gpu_only():
    def timed(platform):
        entries = suites.plan(
            [each for each in suites.comparisons(platform) if each.suite == "messages"], platform
        )
        return {entry.case.subject for entry in entries if entry.contender.group == "e3j"}

    orders = {
        name + ending for name in ("mace", "radial") for ending in ("", " with gradient", "_second_order")
    }
    assert (timed("gpu"), timed("cpu")) == (orders, set())


@pytest.mark.slow
@pytest.mark.parametrize(("name", "ordering"), [("mace", "RECEIVER"), ("radial", "SENDER")])
def test_e3j_computes_the_same_numbers(name, ordering):
    pytest.importorskip("e3j")
    problem = Messages(Case(name + "_second_order", "20 dense atoms", 128))
    plain, peer = _in_plain_jax(True, problem), e3j_convolution(problem, ordering, "UNFUSED")
    with jax.default_matmul_precision("highest"):
        found = [own.comparable(jax.jit(own.call)(*own.arguments())) for own in (peer, plain)]
    assert problem.error(*found) < 1e-5
    ends, (_, _, edge), *_ = peer.arguments()
    assert np.all(np.diff(ends[ordering == "RECEIVER"]) >= 0)
    # The fused kernel for edges sorted by sender relies on this symmetry, which the unfused form ignores.
    place = {pair: at for at, pair in enumerate(zip(*np.asarray(ends), strict=True))}
    back = np.array([place[b, a] for a, b in place])
    even = edge["weight" if name == "mace" else "radial"]
    np.testing.assert_array_equal(even[back], even)
    np.testing.assert_array_equal(edge["y"][back], edge["y"] * (-1) ** np.sqrt(np.arange(16)).astype(int))


@pytest.mark.slow
def test_a_message_is_checked_against_plain_jax(monkeypatch, tmp_path):
    atoms = "50 atoms"

    def scaled(problem):
        right = _in_plain_jax(True, problem)
        return right._replace(
            call=lambda *arguments: jax.tree.map(
                lambda x: (1.001 if jax.default_backend() == "cpu" else 1.01) * x, right.call(*arguments)
            )
        )

    monkeypatch.setattr(
        suites, "CONTENDERS", (*suites.CONTENDERS, Contender("scaled", "jax", ("painn",), scaled))
    )
    monkeypatch.setattr(messages, "dataset", lambda op, platform: atoms if op == "painn" else "other")
    path = tmp_path / "results.json"
    assert (
        command.main(["--suite", "messages", "--dataset", atoms, "--workers", "0", "--json", str(path)]) == 0
    )
    (record,) = results.read(path)["cases"]
    statuses = {result["name"]: result["status"] for result in record["results"]}
    assert statuses.items() >= {"jgs": "ok", "jax-sorted": "ok", "scaled": "wrong"}.items()
    assert results.named(record)["error"] < 1e-4 and record["graph"]["nodes"] == 50
