"""Everything that is timed. A new contender is one entry in a module's `CONTENDERS`."""

import importlib.util

from bench.cases import Request
from bench.contenders import (
    atomics,
    cusparse,
    libraries,
    loops,
    messages,
    models,
    ours,
    plain,
    published,
    raw,
)
from bench.contenders.base import Contender, Entry

ALL = tuple(
    each
    for module in (ours, plain, libraries, cusparse, models, messages, published, raw, atomics, loops)
    for each in module.CONTENDERS
)
PEER_NAMES = sorted({name for peer in ALL if peer.group != "jgs" for name in (peer.name, peer.group)})


def find(entry: Entry) -> Contender:
    return next(each for each in ALL if each.name == entry.contender and entry.case.op in each.ops)


def missing(entry: Entry) -> str | None:
    """Why the entry cannot run, if it needs a module that is not installed."""
    modules = find(entry).needs + ("jax_triton",) * (entry.backend == "triton")
    return next((f"{name} is not installed" for name in modules if not importlib.util.find_spec(name)), None)


def is_chosen(contender: Contender, peers: tuple[str, ...] | None) -> bool:
    return peers is None or contender.name in peers or contender.group in peers


def entries(request: Request, platform: str) -> list[Entry]:
    case, found = request.case, []
    for contender in ALL:
        if case.op not in contender.ops or not contender.applies(case, platform):
            continue
        if contender.group == "jgs":
            backends = (backend for backend in request.backends if backend not in contender.lacks)
            found += [Entry(case, contender.name, backend) for backend in backends]
        elif is_chosen(contender, request.peers):
            found.append(Entry(case, contender.name))
    return found
