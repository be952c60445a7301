"""The suite `messages`, on a few atoms."""

import functools

import jax
import numpy as np
from scipy.linalg import expm

from bench import command, contenders, messages, results
from bench.contenders.base import Contender


def test_the_couplings_commute_with_rotations_and_are_sparse():
    tables = [table for *_, table in messages.paths()]
    assert (len(tables), sum(map(np.count_nonzero, tables))) == (15, 137)
    for table in tables:
        turns = [expm(np.tensordot([0.3, -1, 2], messages._generators(size // 2), 1)) for size in table.shape]
        np.testing.assert_allclose(np.einsum("ai,bj,ck,ijk->abc", *turns, table), table, atol=1e-6)


def test_both_forms_of_the_tensor_product_agree():
    message, rng = messages.MESSAGES["tensor_product"], np.random.default_rng(0)
    source, edge = (
        {name: rng.normal(size=shape) for name, shape in own.items()}
        for own in (message.source, message.edge)
    )
    found = (
        jax.jit(form)(None, source, None, edge)
        for form in (message.function, messages.unrolled_tensor_product)
    )
    jax.tree.map(functools.partial(np.testing.assert_allclose, atol=1e-5), *found)


def test_a_message_is_checked_against_plain_jax(monkeypatch, tmp_path):
    atoms = "50 atoms"

    def doubled(case):
        right = next(
            each for each in contenders.ALL if each.name == "jax-sorted" and case.op in each.ops
        ).function(case)
        return right._replace(call=lambda *arguments: jax.tree.map(lambda x: 2 * x, right.call(*arguments)))

    monkeypatch.setattr(
        contenders, "ALL", (*contenders.ALL, Contender("doubled", "jax", ("painn",), doubled, "own"))
    )
    monkeypatch.setattr(messages, "dataset", lambda op, platform: atoms if op == "painn" else "other")
    path = tmp_path / "results.json"
    assert (
        command.main(["--suite", "messages", "--dataset", atoms, "--workers", "0", "--json", str(path)]) == 0
    )
    (record,) = results.read(path)["cases"]
    statuses = {result["name"]: result["status"] for result in record["results"]}
    assert statuses.items() >= {"jgs": "ok", "jax-sorted": "ok", "doubled": "wrong"}.items()
    assert results.named(record)["error"] < 1e-4 and record["graph"]["nodes"] == 50
