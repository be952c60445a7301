"""The result file, and the ratios that follow from it.

The file is JSON, with times in seconds. A reader refuses a newer `format`, and fields may be added without a
new one. Format 1 has:

- `machine`: `platform`, `device` and `cores`.
- `runs`: for each, `command`, `date`, `versions`, and `copy_bandwidth` in bytes read and written per second.
- `cases`: for each, these fields.

  - `case`: `op`, `dataset`, `feature`, `reduce`, `dtype`, `backward` and `out_feature`. Equal cases replace
    each other.
  - `graph`: `nodes`, `edges`, `largest_in_degree` and `synthetic`.
  - `run`, an index into `runs`; `floor_bytes`; `gathered_bytes`; and `results`, one for each contender.

Every result has a `name` (`jgs` is `auto`, and other back ends are `jgs:BACKEND`), a `group` and a `status`.
That is "ok", or with a `reason` "wrong", "failed", "missing" or "does not fit". Some results have more:

- One that ran has `wall_s` and `device_s` (or null), each with `median`, `min`, `max` and `runs`, and
  `first_call_s`. If it was compared it has `error`, which is null if that is not finite.
- One in JAX has `compile_s`, `temp_bytes` and `peak_bytes`, and `cold` if it compiled in a new process.
  With `--repeat` it has `repeats`, `distinct_results` and `run_to_run`, the largest relative difference.
- One on a GPU has `timer`, which says what `device_s` is: "profiler" for kernels, copies and memsets, "queue"
  for calls sent back to back, "events" for CUDA events, or "cupti" for kernels alone. For jgs it has
  `kernels`, the names and times of one run's longest.
"""

import json
import os
from collections.abc import Collection
from pathlib import Path
from typing import Any

from bench.cases import Case

FORMAT = 1
# From this length on, a call hides its dispatch, and wall time is the measure that misses nothing.
LONG_CALL_S = 1e-3

Document = dict[str, Any]
Record = dict[str, Any]  # one case
Result = dict[str, Any]  # one contender in it


def new_document(machine: dict[str, Any]) -> Document:
    return {"format": FORMAT, "machine": machine, "runs": [], "cases": []}


def read(path: Path) -> Document:
    try:
        document = json.loads(path.read_text())
    except ValueError as error:
        raise ValueError(f"{path} is not JSON ({error}). Pass a file that --json wrote.") from None
    version = document.get("format") if isinstance(document, dict) else None
    if isinstance(version, int) and version > FORMAT:
        raise ValueError(f"{path} has format {version}, but this benchmark reads up to {FORMAT}. Update jgs.")
    if version != FORMAT or not {"machine", "runs", "cases"} <= document.keys():
        raise ValueError(f"{path} is not a result file of this benchmark. Pass a file that --json wrote.")
    return document


def write(document: Document, path: Path) -> None:
    """One line for each case, and all or nothing."""
    head = json.dumps({key: value for key, value in document.items() if key != "cases"}, allow_nan=False)
    cases = ",\n".join(json.dumps(record, allow_nan=False) for record in document["cases"])
    draft = path.with_name(f".{path.name}.{os.getpid()}")
    draft.write_text(f'{head[:-1]}, "cases": [\n{cases}\n]}}\n')
    draft.replace(path)


def resume(path: Path, machine: dict[str, Any]) -> Document:
    document = read(path)
    if document["machine"] != machine:
        raise ValueError(
            f"{path} is from another machine: {document['machine']}, not {machine}. Give --json another file."
        )
    return document


def add(document: Document, record: Record) -> None:
    """Adds a case of the latest run, in place of an equal one."""
    record = json.loads(json.dumps(record), parse_float=lambda text: float(f"{float(text):.5g}"))
    others = [old for old in document["cases"] if old["case"] != record["case"]]
    document["cases"] = [*others, record | {"run": len(document["runs"]) - 1}]


def case_of(record: Record) -> Case:
    return Case(**record["case"])


def find(document: Document, case: Case) -> Record | None:
    return next((record for record in document["cases"] if case_of(record) == case), None)


def timed(record: Record) -> list[Result]:
    """The results that count: those that ran and were right."""
    return [result for result in record["results"] if result["status"] == "ok"]


def named(record: Record, name: str = "jgs") -> Result | None:
    return next((result for result in timed(record) if result["name"] == name), None)


def seconds(record: Record, result: Result) -> float:
    """The median device time if every contender of the case has one, else the median wall time.

    Where all calls are long, wall time also replaces a device time that leaves out copies.
    """
    on_device = result["device_s"] and all(other["device_s"] for other in timed(record))
    if on_device and result.get("timer") == "cupti":
        on_device = any(other["device_s"]["median"] < LONG_CALL_S for other in timed(record))
    return result["device_s" if on_device else "wall_s"]["median"]


def fastest(record: Record, among: Collection[str] | None = None) -> Result | None:
    """The fastest of the contenders with these names or groups; by default, of all peers."""
    chosen = [
        result
        for result in timed(record)
        if (
            result["group"] != "jgs" if among is None else result["name"] in among or result["group"] in among
        )
    ]
    return min(chosen, key=lambda result: seconds(record, result), default=None)


def ratio(record: Record, among: Collection[str] | None = None, name: str = "jgs") -> float | None:
    """The fastest peer's time over that of `name`."""
    ours, peer = named(record, name), fastest(record, among)
    return seconds(record, peer) / seconds(record, ours) if ours and peer else None


def floor_seconds(document: Document, record: Record) -> float | None:
    bandwidth = document["runs"][record["run"]]["copy_bandwidth"]
    return record["floor_bytes"] and record["floor_bytes"] / bandwidth


def faults(record: Record) -> list[Result]:
    """The results of jgs that are wrong or that failed."""
    return [r for r in record["results"] if r["group"] == "jgs" and r["status"] in ("wrong", "failed")]
