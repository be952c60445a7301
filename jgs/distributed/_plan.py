"""Decides on the host which shard holds each node and edge, and which rows the shards send each other.

The exchange goes in rounds. In the round of distance `k`, shard `s` sends to shard `(s + k) % shards` the
rows that this needs, padded to the round's longest message. Shards with nothing to send take no part.
A shard numbers its own rows first, and then those that it receives, round by round.
"""

from typing import NamedTuple

import numpy as np


class Round(NamedTuple):
    distance: int
    rows: int
    senders: tuple[int, ...]


class Grouping:
    """Deals items to shards, in a stable order, and pads all shards to one length."""

    def __init__(self, owners: np.ndarray, num_shards: int) -> None:
        """Items whose owner is `num_shards` are left out."""
        self.order = np.argsort(owners, kind="stable")
        counts = np.bincount(owners, minlength=num_shards)[:num_shards]
        self.bounds = np.concatenate([[0], np.cumsum(counts)])
        self.length = max(int(counts.max()), 1)
        # An array's length must tell whether it is in the caller's order or in this one, unless they agree.
        if self.length * num_shards == len(owners):
            agree = self.bounds[-1] == len(owners) and bool(np.all(owners[:-1] <= owners[1:]))
            self.length += not agree

    def members(self, shard: int) -> np.ndarray:
        return self.order[self.bounds[shard] : self.bounds[shard + 1]]

    def padded(self, values: np.ndarray) -> np.ndarray:
        return _pad(values, self.length)


def balance(receivers: np.ndarray, num_nodes: int, num_shards: int) -> np.ndarray:
    """Cuts the nodes into consecutive ranges with equal numbers of incoming edges, to within one node's."""
    # All nodes together weigh one edge, which spreads runs of nodes that have none.
    weights = np.bincount(receivers, minlength=num_nodes) + 1 / max(num_nodes, 1)
    middles = np.cumsum(weights) - weights / 2
    return np.minimum(middles * num_shards // (len(receivers) + 1), num_shards - 1)


class Plan:
    """The four methods that take a shard give its int32 arrays, with -1 for padding."""

    def __init__(
        self,
        senders: np.ndarray,
        receivers: np.ndarray,
        num_nodes: int,
        num_shards: int,
        owners: np.ndarray | None,
    ) -> None:
        exists = (senders >= 0) & (senders < num_nodes) & (receivers >= 0) & (receivers < num_nodes)
        if owners is None:
            owners = balance(receivers[exists], num_nodes, num_shards)
        # NumPy sorts types of up to 16 bits by radix.
        owners = owners.astype(np.min_scalar_type(num_shards))
        edge_owners = np.full(len(receivers), num_shards, owners.dtype)
        edge_owners[exists] = owners[receivers[exists]]

        self._senders, self._receivers, self._owners = senders, receivers, owners
        self._num_nodes, self._num_shards = num_nodes, num_shards
        self.nodes, self.edges = Grouping(owners, num_shards), Grouping(edge_owners, num_shards)
        self._rows = np.empty(num_nodes, np.int32)  # each node's row in its shard
        for shard in range(num_shards):
            members = self.nodes.members(shard)
            self._rows[members] = np.arange(len(members))

        # For each shard, the sorted keys of the nodes that it lacks, and where each distance starts.
        self._needed = [np.unique(keys[keys >= num_nodes]) for keys in map(self._keys, range(num_shards))]
        distances = np.arange(num_shards + 1, dtype=np.int64)
        self._starts = np.stack([np.searchsorted(keys, distances * num_nodes) for keys in self._needed])
        lengths = np.diff(self._starts, axis=1)  # [receiving shard, distance]
        self._round_starts = self.nodes.length + np.concatenate([[0], np.cumsum(lengths.max(axis=0))])
        self.rounds = tuple(
            Round(distance, int(own.max()), tuple(((np.flatnonzero(own) - distance) % num_shards).tolist()))
            for distance, own in enumerate(lengths.T)
            if own.any()
        )
        self.halo_rows = sum(one.rows for one in self.rounds)

    def _keys(self, shard: int) -> np.ndarray:
        """`distance * num_nodes + source` for each of a shard's edges."""
        sources = self._senders[self.edges.members(shard)]
        return (shard - self._owners[sources].astype(np.int64)) % self._num_shards * self._num_nodes + sources

    def node_ids(self, shard: int) -> np.ndarray:
        return self.nodes.padded(self.nodes.members(shard))

    def edge_ids(self, shard: int) -> np.ndarray:
        return self.edges.padded(self.edges.members(shard))

    def local_ends(self, shard: int) -> np.ndarray:
        """`[2, edges]` in the shard's own numbering."""
        members, keys = self.edges.members(shard), self._keys(shard)
        sources = self._rows[self._senders[members]]
        remote = keys >= self._num_nodes
        distances = keys[remote] // max(self._num_nodes, 1)
        in_message = np.searchsorted(self._needed[shard], keys[remote]) - self._starts[shard, distances]
        sources[remote] = self._round_starts[distances] + in_message
        return np.stack([self.edges.padded(sources), self.edges.padded(self._rows[self._receivers[members]])])

    def sent_rows(self, shard: int) -> np.ndarray:
        """The rows of all the shard's messages, end to end."""
        messages = [np.zeros(0, np.int32)]
        for distance, rows, _ in self.rounds:
            receiver = (shard + distance) % self._num_shards
            keys = self._needed[receiver][slice(*self._starts[receiver, distance : distance + 2])]
            messages.append(_pad(self._rows[keys % self._num_nodes], rows))
        return np.concatenate(messages)


def _pad(values: np.ndarray, length: int) -> np.ndarray:
    return np.pad(values.astype(np.int32), (0, length - len(values)), constant_values=-1)
