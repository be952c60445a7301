"""The rows of a summary. Each reads one number, its measure, from each of its cases."""

import dataclasses
from collections.abc import Callable

from bench import results
from bench.cases import Case
from bench.results import Document, Record

Measure = Callable[[Document, Record], float | None]  # None if the record lacks it
Peers = tuple[str, ...] | None  # names of contenders or groups; None means all


@dataclasses.dataclass(frozen=True)
class Comparison:
    suite: str
    title: str
    cases: tuple[Case, ...]
    peers: Peers
    measure: Measure
    backends: tuple[str, ...] = ("auto",)
    is_cost: bool = False  # A cost is worst where it is largest, and has no mean.
    repeats: int = 0  # runs whose bits are compared


def speedup(peers: Peers, name: str = "jgs") -> Measure:
    return lambda document, record: results.ratio(record, peers, name)


def figure(field: str, unit: float = 1) -> Measure:
    def measure(document: Document, record: Record) -> float | None:
        value = (results.named(record) or {}).get(field)
        return value and value / unit

    return measure


def saving(field: str) -> Measure:
    """The smallest value of a field among the forms of plain JAX, over that of jgs."""

    def measure(document: Document, record: Record) -> float | None:
        ours = figure(field)(document, record)
        theirs = [r[field] for r in results.timed(record) if r["group"] == "jax" and r.get(field)]
        return min(theirs) / ours if ours and theirs else None

    return measure


def speed(suite: str, cases: tuple[Case, ...], against: str, peers: Peers, note: str = "") -> Comparison:
    return Comparison(suite, f"{cases[0].subject}{note} / {against}", cases, peers, speedup(peers))


def backend_speed(suite: str, cases: tuple[Case, ...], backend: str, baseline: str) -> Comparison:
    """One back end of jgs against another."""
    measure = speedup(("jgs" if baseline == "auto" else f"jgs:{baseline}",), f"jgs:{backend}")
    title = f"{cases[0].subject} on {backend} / on {baseline}"
    return Comparison(suite, title, cases, (), measure, (baseline, backend))
