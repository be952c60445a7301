"""Samples neighbourhoods in NumPy, whose calls release the GIL. A sample is drawn first, and padded later."""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from jgs._backends.gpu.schedule import sort_on_host
from jgs._graph.host import block_on_host
from jgs._graph.typed import Relation, naming
from jgs._sampling.arguments import Types, block_sizes
from jgs._sampling.incoming import IncomingOnHost
from jgs._sampling.sample import Sample, as_sample


class DrawnHop(NamedTuple):
    """What one hop found. Rows count the seeds and the new nodes of each hop, with no padding between."""

    nodes: dict[str, np.ndarray]  # The new ones.
    edges: dict[Relation, tuple[np.ndarray, ...]]  # The rows of their two ends, and their ids.


def shape_of(hops: list[DrawnHop]) -> list[int]:
    """A sample's *shape* has, hop by hop, the new nodes of each type and then the edges of each relation."""
    shape: list[int] = []
    for hop in hops:
        shape += [len(new) for new in hop.nodes.values()] + [len(ids) for *_, ids in hop.edges.values()]
    return shape


class HostSampler:
    def __init__(
        self,
        types: Types,
        ends: dict[Relation, tuple[np.ndarray, np.ndarray]],
        counts: dict[str, int],
        fanouts: list[dict[Relation, int]],
    ) -> None:
        self._types, self._counts, self._fanouts = types, counts, fanouts
        self._incoming: dict[Relation, IncomingOnHost] = {}
        for relation, pair in ends.items():
            with naming(relation if types.are_named else None):
                self._incoming[relation] = IncomingOnHost(pair, (counts[relation[0]], counts[relation[2]]))

    def largest_shape(self, seeds: dict[str, int], repeats: int) -> Iterator[int]:
        """A shape that holds any sample of so many seeds, if none occurs more than `repeats` times."""
        rows = dict(seeds)
        for fanouts in self._fanouts:
            edges, drawn = [], dict.fromkeys(rows, 0)
            for relation, fanout in fanouts.items():
                edges.append(self._incoming[relation].most_edges(rows[relation[2]], fanout, repeats))
                drawn[relation[0]] += edges[-1]
            new = {kind: min(count, self._counts[kind]) for kind, count in drawn.items()}
            rows = {kind: min(rows[kind] + new[kind], seeds[kind] + self._counts[kind]) for kind in rows}
            yield from (*new.values(), *edges)

    def draw(self, random: np.random.Generator, seeds: dict[str, np.ndarray]) -> list[DrawnHop]:
        nodes, hops = dict(seeds), []
        for fanouts in self._fanouts:
            edges = {
                relation: self._incoming[relation].draw(random, nodes[relation[2]], fanout)
                for relation, fanout in fanouts.items()
            }
            new = {}
            for kind, known in nodes.items():
                outgoing = [relation for relation in edges if relation[0] == kind]
                new[kind], found = _add_rows(known, [edges[relation][0] for relation in outgoing])
                for relation, rows in zip(outgoing, found, strict=True):
                    sources, destinations, ids = edges[relation]
                    if relation[2] == kind:  # The self-loop of a repeated seed must not join two of its rows.
                        np.copyto(rows, destinations, where=sources == known.take(destinations))
                    edges[relation] = rows, destinations, ids
            nodes = {kind: np.concatenate([known, new[kind]]) for kind, known in nodes.items()}
            hops.append(DrawnHop(new, edges))
        return hops

    def pad(self, seeds: dict[str, np.ndarray], hops: list[DrawnHop], shape: list[int]) -> Sample:
        nodes, sizes, lengths = dict(seeds), [{kind: len(ids) for kind, ids in seeds.items()}], iter(shape)
        # Each drawn row's number once the padding of every hop is inserted.
        moved = {kind: np.arange(len(ids), dtype=np.int32) for kind, ids in seeds.items()}
        edge_ids = []
        for hop in hops:
            for kind, new in hop.nodes.items():
                moved[kind] = np.append(moved[kind], len(nodes[kind]) + np.arange(len(new), dtype=np.int32))
                nodes[kind] = np.append(nodes[kind], _padded(new, next(lengths)))
            sizes.append({kind: len(ids) for kind, ids in nodes.items()})
            edge_ids.append({key: _padded(ids, next(lengths)) for key, (*_, ids) in hop.edges.items()})
        blocks: list[dict[Relation, object]] = [{} for _ in hops]
        for number, hop in enumerate(hops):
            for relation, sides in block_sizes(sizes, number, hop.edges).items():
                length, (sources, destinations, _) = len(edge_ids[number][relation]), hop.edges[relation]
                ends = moved[relation[0]].take(sources), moved[relation[2]].take(destinations)
                blocks[number][relation] = block_on_host(
                    _padded(ends[0], length), _padded(ends[1], length), sides
                )
        return as_sample(self._types, nodes, blocks, edge_ids, np.zeros((), np.int32))


def _padded(ids: np.ndarray, length: int) -> np.ndarray:
    return np.concatenate([ids, np.full(length - len(ids), -1, np.int32)], dtype=np.int32)


def _add_rows(known: np.ndarray, drawn: list[np.ndarray]) -> tuple[np.ndarray, list[np.ndarray]]:
    """The drawn nodes that are not `known`, and each drawn node's row once those are appended.

    The new ones ascend, so that their edges and features are read in the order in which they are stored.
    """
    ids, positions = sort_on_host(np.concatenate([known, *drawn]))
    [starts] = np.nonzero(np.diff(ids, prepend=np.int32(-2)) != 0)
    row_of_id = positions.take(starts).astype(np.int32)
    [new] = np.nonzero(row_of_id >= len(known))
    row_of_id[new] = np.arange(len(known), len(known) + len(new))
    rows = np.empty(len(ids), np.int32)
    rows[positions] = row_of_id.repeat(np.diff(starts, append=len(ids)))
    bounds = itertools.accumulate(map(len, drawn), initial=len(known))
    return ids.take(starts.take(new)), [rows[start:stop] for start, stop in itertools.pairwise(bounds)]
