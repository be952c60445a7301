"""The suites. To add one, write a module that has these three names, and list it in `_MODULES`.

- `PROBLEMS` maps the name of each op to its subclass of `bench.base.Problem`.
- `CONTENDERS` has a `bench.base.Contender` for each way to compute those ops.
- `comparisons(platform)` yields the rows of its summary, each of which names its suite and its cases.

`arrays` is a short example.
"""

import dataclasses
from collections.abc import Iterable

from bench import results, unseen
from bench.base import Entry
from bench.cases import REAL, SMALL, Case
from bench.comparisons import Comparison, Peers
from bench.results import Document
from bench.suites import (
    arrays,
    large_graphs,
    messages,
    models,
    narrow,
    neighbors,
    operations,
    published,
    relations,
    training,
)

_MODULES = (
    published,
    messages,
    operations,
    narrow,
    models,
    arrays,
    training,
    large_graphs,
    relations,
    neighbors,
)

PROBLEMS = {op: problem for module in _MODULES for op, problem in module.PROBLEMS.items()}
CONTENDERS = tuple(each for module in _MODULES for each in module.CONTENDERS)
PEER_NAMES = sorted({name for each in CONTENDERS if each.group != "jgs" for name in (each.name, each.group)})

# Any other graph is "generated".
_KINDS = {
    "real": (*REAL, training.EPOCH.dataset),
    "small": SMALL,
    "unseen": tuple(unseen.GRAPHS),
    "none": tuple(case.dataset for case in arrays.SHAPES),
}


def kind_of_graph(case: Case) -> str:
    return next((kind for kind, names in _KINDS.items() if case.dataset in names), "generated")


def comparisons(platform: str) -> list[Comparison]:
    """Those of all suites, split by the kind of graph, so that no other enters the mean of real ones."""
    mixed = [each for module in _MODULES for each in module.comparisons(platform)]
    return [
        dataclasses.replace(each, cases=cases)
        for kind in ("real", "generated", "small", "unseen", "none")
        for each in mixed
        if (cases := tuple(case for case in each.cases if kind_of_graph(case) == kind))
    ]


def names() -> list[str]:
    return sorted({each.suite for platform in ("cpu", "gpu") for each in comparisons(platform)})


def entries(case: Case, platform: str, backends: Iterable[str], peers: Peers) -> list[Entry]:
    found = []
    for contender in (each for each in CONTENDERS if case.op in each.ops and each.applies(case, platform)):
        if contender.group == "jgs":
            found += [Entry(case, contender, name) for name in backends if name not in contender.lacks]
        elif contender.is_among(peers):
            found.append(Entry(case, contender))
    return found


def plan(chosen: Iterable[Comparison], platform: str) -> dict[Entry, int]:
    """The entries of the chosen cases, each with its number of repeats.

    A case gets the contenders of all its comparisons, chosen or not, since it replaces its equal in a file.
    """
    cases, repeats = {case for each in chosen for case in each.cases}, dict[Entry, int]()
    for each in comparisons(platform):
        for case in (case for case in each.cases if case in cases):
            for entry in entries(case, platform, each.backends, each.peers):
                repeats[entry] = max(repeats.get(entry, 0), each.repeats)
    return repeats


def evaluate(document: Document, comparison: Comparison) -> tuple[dict[Case, float], list[str]]:
    """The value of each case that has one, and the contenders that lack a right result somewhere."""
    values, lacking = {}, set()
    for case in comparison.cases:
        if record := results.find(document, case):
            if (value := comparison.measure(document, record)) is not None:
                values[case] = value
            wanted = entries(case, document["machine"]["platform"], comparison.backends, comparison.peers)
            lacking |= {entry.name for entry in wanted if not results.named(record, entry.name)}
    return values, sorted(lacking)
