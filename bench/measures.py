"""The numbers that suites summarise, each read from one case. A measure is None if the case lacks it."""

import dataclasses
from collections.abc import Callable

from bench import results
from bench.results import Document, Record

Measure = Callable[[Document, Record], float | None]


def speedup(peers: tuple[str, ...] | None, name: str = "jgs") -> Measure:
    return lambda document, record: results.ratio(record, peers, name)


def time_over(other: str) -> Measure:
    """The time of `jgs` over that of another contender of its own group."""

    def measure(document: Document, record: Record) -> float | None:
        ours, theirs = results.named(record), results.named(record, other)
        return results.seconds(record, ours) / results.seconds(record, theirs) if ours and theirs else None

    return measure


def own(field: str, name: str = "jgs") -> Measure:
    return lambda document, record: (results.named(record, name) or {}).get(field)


def temporary_share(document: Document, record: Record) -> float | None:
    temporary = own("temp_bytes")(document, record)
    return (
        None if temporary is None else temporary / (4 * record["graph"]["edges"] * record["case"]["feature"])
    )


def against_plain(field: str, compare: Callable[[float, float], float], name: str = "jgs") -> Measure:
    """Compares a field of jgs with the smallest among the forms of plain JAX."""

    def measure(document: Document, record: Record) -> float | None:
        ours = own(field, name)(document, record)
        theirs = [r[field] for r in results.timed(record) if r["group"] == "jax" and r[field]]
        return compare(ours, min(theirs)) if ours and theirs else None

    return measure


def gain_over_float32(document: Document, record: Record) -> float | None:
    single = results.find(document, dataclasses.replace(results.case_of(record), dtype="float32"))
    if single and (wide := results.named(single)) and (narrow := results.named(record)):
        return results.seconds(single, wide) / results.seconds(record, narrow)
    return None


def optimized_over_peers(document: Document, record: Record) -> float | None:
    """The gain of `optimize`, times the lead that the same sum has without it."""
    plain = results.find(document, dataclasses.replace(results.case_of(record), op="reduce"))
    gain, lead = results.ratio(record, ("jgs-prepared",)), plain and results.ratio(plain, None)
    return gain * lead if gain and lead else None


def share_of_bandwidth(field: str) -> Measure:
    def measure(document: Document, record: Record) -> float | None:
        ours, bandwidth = results.named(record), document["runs"][record["run"]]["copy_bandwidth"]
        return record[field] / results.seconds(record, ours) / bandwidth if ours else None

    return measure


def by_wall_time(peers: tuple[str, ...] | None) -> Measure:
    """What a call gains outside any larger program, where its dispatch counts."""

    def measure(document: Document, record: Record) -> float | None:
        return results.ratio(record | {"results": [r | {"device_s": None} for r in record["results"]]}, peers)

    return measure
