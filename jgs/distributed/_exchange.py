"""Decides on the host which shard holds each node and edge, and which rows the shards send each other.

A shard holds some nodes and all their incoming edges. Its halo is the sources of those edges that other
shards hold. Halos are exchanged in rounds: in the round of distance `k`, shard `s` sends to shard
`(s + k) % shards` the rows that the latter needs, padded to the round's longest message. Shards with nothing
to send take no part. A shard numbers its own rows first, and then those that it receives, round by round.
"""

import functools
from typing import NamedTuple

import numpy as np


class Round(NamedTuple):
    distance: int
    rows: int  # the length of each message, padding included
    shards: tuple[int, ...]  # those that send in this round


class Grouping:
    """Groups nodes or edges by their shard, in a stable order, and pads all shards to one length."""

    def __init__(self, owners: np.ndarray, num_shards: int, shortest: int) -> None:
        """Items whose owner is `num_shards` are left out. Shards are padded to at least `shortest`."""
        self.order = np.argsort(owners, kind="stable")
        counts = np.bincount(owners, minlength=num_shards)[:num_shards]
        self.bounds = np.concatenate([[0], np.cumsum(counts)])
        self.length = max(int(counts.max()), shortest)
        # Only its length tells whether an array is in the caller's order or in shard order. So where the
        # lengths would be equal and the orders are not, each shard gets one more row of padding.
        if self.length * num_shards == len(owners):
            agree = self.bounds[-1] == len(owners) and bool(np.all(owners[:-1] <= owners[1:]))
            self.length += not agree

    def members(self, shard: int) -> np.ndarray:
        return self.order[self.bounds[shard] : self.bounds[shard + 1]]

    def padded(self, values: np.ndarray) -> np.ndarray:
        return _pad(values, self.length)


def _ranges(destinations: np.ndarray, num_nodes: int, num_shards: int) -> np.ndarray:
    """Cuts the nodes into consecutive ranges with about equal numbers of incoming edges."""
    # All nodes together weigh as much as one more edge, so that nodes without edges are spread out too.
    weights = np.bincount(destinations, minlength=num_nodes) + 1 / max(num_nodes, 1)
    middles = np.cumsum(weights) - weights / 2
    return np.minimum(middles * num_shards // (len(destinations) + 1), num_shards - 1)


def default_plan(sources: np.ndarray, destinations: np.ndarray, num_nodes: int, num_shards: int) -> "Plan":
    """Consecutive ranges of nodes, or round robin if that leaves each device fewer rows.

    Ranges have small halos where the numbering has locality. They are very uneven where the edges end in one
    part of the numbering, as those from users to items do.
    """
    plan_for = functools.partial(Plan, sources, destinations, num_shards)
    round_robin = np.resize(np.arange(num_shards, dtype=np.min_scalar_type(num_shards)), num_nodes)
    # A plan takes memory in proportion to the edges, so only one is held at a time.
    limit = plan_for(round_robin).rows_held
    plan = plan_for(_ranges(destinations[_exists(sources, destinations, num_nodes)], num_nodes, num_shards))
    if plan.rows_held <= limit:
        return plan
    del plan
    return plan_for(round_robin)


def _exists(sources: np.ndarray, destinations: np.ndarray, num_nodes: int) -> np.ndarray:
    return (sources >= 0) & (sources < num_nodes) & (destinations >= 0) & (destinations < num_nodes)


class Plan:
    """The layout that follows from `owners`, which is each node's shard.

    The public methods give one shard's int32 arrays, with -1 for padding.
    """

    def __init__(
        self, sources: np.ndarray, destinations: np.ndarray, num_shards: int, owners: np.ndarray
    ) -> None:
        num_nodes = len(owners)
        exists = _exists(sources, destinations, num_nodes)
        # The narrowest type is the fastest, since NumPy uses a radix sort for up to 16 bits.
        owners = owners.astype(np.min_scalar_type(num_shards))
        edge_owners = np.full(len(destinations), num_shards, owners.dtype)
        edge_owners[exists] = owners.take(destinations[exists])

        self._sources, self._destinations, self._owners = sources, destinations, owners
        self._num_nodes, self._num_shards = num_nodes, num_shards
        self.nodes = Grouping(owners, num_shards, shortest=1)
        self.edges = Grouping(edge_owners, num_shards, shortest=min(len(sources), 1))
        self._rows = np.empty(num_nodes, np.int32)  # each node's row in its shard
        for shard in range(num_shards):
            members = self.nodes.members(shard)
            self._rows[members] = np.arange(len(members))

        # For each shard, the sorted `_keys` of its halo, and where each distance starts among them.
        self._needed = [np.unique(keys[keys >= num_nodes]) for keys in map(self._keys, range(num_shards))]
        distances = np.arange(num_shards + 1, dtype=np.int64)
        self._starts = np.stack([np.searchsorted(keys, distances * num_nodes) for keys in self._needed])
        lengths = np.diff(self._starts, axis=1)  # [receiving shard, distance]
        self._round_starts = self.nodes.length + np.concatenate([[0], np.cumsum(lengths.max(axis=0))])
        self.rounds = tuple(
            Round(distance, int(rows.max()), tuple(((np.flatnonzero(rows) - distance) % num_shards).tolist()))
            for distance, rows in enumerate(lengths.T)
            if rows.any()
        )
        self.halo_rows = sum(one.rows for one in self.rounds)
        self.rows_held = self.nodes.length + self.halo_rows  # by each device during an aggregation

    def _keys(self, shard: int) -> np.ndarray:
        """`distance * num_nodes + source` for each of a shard's edges, which sorts sources by round."""
        sources = self._sources[self.edges.members(shard)]
        return (shard - self._owners[sources].astype(np.int64)) % self._num_shards * self._num_nodes + sources

    def node_ids(self, shard: int) -> np.ndarray:
        return self.nodes.padded(self.nodes.members(shard))

    def edge_ids(self, shard: int) -> np.ndarray:
        return self.edges.padded(self.edges.members(shard))

    def local_ends(self, shard: int) -> np.ndarray:
        """`[2, edges]` in the shard's own numbering."""
        members, keys = self.edges.members(shard), self._keys(shard)
        sources = self._rows[self._sources[members]]
        remote = keys >= self._num_nodes
        distances = keys[remote] // self._num_nodes
        in_message = np.searchsorted(self._needed[shard], keys[remote]) - self._starts[shard, distances]
        sources[remote] = self._round_starts[distances] + in_message
        return np.stack(
            [self.edges.padded(sources), self.edges.padded(self._rows[self._destinations[members]])]
        )

    def sent_rows(self, shard: int) -> np.ndarray:
        """The rows of all the shard's messages, end to end."""
        messages = [np.zeros(0, np.int32)]
        for distance, rows, _ in self.rounds:
            target = (shard + distance) % self._num_shards
            keys = self._needed[target][slice(*self._starts[target, distance : distance + 2])]
            messages.append(_pad(self._rows[keys % self._num_nodes], rows))
        return np.concatenate(messages)


def _pad(values: np.ndarray, length: int) -> np.ndarray:
    return np.pad(values.astype(np.int32), (0, length - len(values)), constant_values=-1)
