"""Groups the rows that have many sources in common, and plans their `SharedSources`. It runs on the host.

A source that four rows of a group share is loaded once and added on the tensor cores. That partial sum is one
more carry for the merge.
"""

from typing import Any

import numpy as np
import scipy.sparse

from jgs._backends.gpu import rescheduling
from jgs._structure import SharedSources

_GROUP = SharedSources.GROUP
# The costs and the runs below were tuned on an H100, on graphs of mean degree 76 to 500.
# A column costs about as much as this many edges of the usual kernel, so it needs more rows than that.
_COLUMN_COST = 3
# A row costs about this many edges more than usual, as its partial sums are stored, read again and merged.
# That outweighs the gain on finite-element meshes, whose rows share nearly all of their 40 to 70 sources.
_ROW_COST = 16
# The work must shrink to this share. The rest pays for two more launches.
_WORTHWHILE = 0.5
# A group is chosen among this many consecutive rows, which keeps the search linear in the rows.
CANDIDATES = 1 << 14
# The columns are cut into about this many runs, which fills an H100, of a length within these bounds.
_RUNS, _SHORTEST_RUN, _LONGEST_RUN = 1024, 64, 512


def plan(matrix: Any, order: np.ndarray | None) -> SharedSources | None:
    """None unless it pays. `matrix` is a `locality.adjacency`, and `order` puts like rows near each other."""
    num_rows = matrix.shape[0]
    if _ROW_COST * num_rows >= _WORTHWHILE * matrix.nnz:
        return None
    rows = np.arange(num_rows) if order is None else order
    stretches = np.array_split(rows, -(-num_rows // CANDIDATES))
    if len(stretches) > 2:  # One stretch of a large graph shows whether the others are worth the search.
        sample = matrix[stretches[len(stretches) // 2]]
        if not _pays(_Columns(sample, _group(sample))):
            return None
    columns = _Columns(matrix, np.concatenate([each[_group(matrix[each])] for each in stretches]))
    return _lay_out(columns) if _pays(columns) else None


def _group(matrix: Any) -> np.ndarray:
    """The rows, group after group. The longest free row takes the free rows that are most like it."""
    degree, by_source = np.diff(matrix.indptr), scipy.sparse.csr_array(matrix.T)
    is_free, groups = np.ones(len(degree), bool), []
    for row in np.argsort(-degree, kind="stable"):
        if is_free[row]:
            sources = matrix.indices[matrix.indptr[row] : matrix.indptr[row + 1]]
            in_common = np.bincount(by_source[sources].indices, minlength=len(degree))
            free = np.flatnonzero(is_free)
            likeness = np.where(free == row, np.inf, in_common[free] / (degree[free] + degree[row] / 3 + 1))
            # Partitioning alone would break ties in a way that depends on the processor.
            near = np.flatnonzero(likeness >= np.partition(likeness, -min(_GROUP, len(free)))[-_GROUP:][0])
            ranked = np.argsort(-likeness[near], kind="stable")
            best = near[ranked[:_GROUP]]
            groups.append(free[best])
            is_free[groups[-1]] = False
    return np.concatenate(groups)


class _Columns:
    """Divides the edges between the columns of the groups in `rows`, and the rest."""

    def __init__(self, matrix: Any, rows: np.ndarray) -> None:
        self.rows, rank = rows, np.argsort(rows)
        row = np.repeat(np.arange(len(rows)), np.diff(matrix.indptr))
        group, member = np.divmod(rank[row], _GROUP)
        keys, edges = np.unique(
            (group * matrix.shape[1] + matrix.indices) * _GROUP + member, return_index=True
        )
        # An edge that stands twice has one bit, so its copies stay with the rest.
        pairs, firsts, sizes = np.unique(keys // _GROUP, return_index=True, return_counts=True)
        is_shared = sizes > _COLUMN_COST
        self.group, self.source = np.divmod(pairs[is_shared], matrix.shape[1])
        self.members = np.add.reduceat(1 << keys % _GROUP, firsts)[is_shared].astype(np.uint32).view(np.int32)
        is_left = np.ones(matrix.nnz, bool)
        is_left[edges[np.repeat(is_shared, sizes)]] = False
        self.num_edges, self.left_rows, self.left_sources = matrix.nnz, row[is_left], matrix.indices[is_left]


def _pays(columns: _Columns) -> bool:
    """Counts the cost of a sum with shared sources in edges of the usual kernel."""
    work = _COLUMN_COST * len(columns.source) + len(columns.left_rows) + _ROW_COST * len(columns.rows)
    return work < _WORTHWHILE * columns.num_edges


def _lay_out(columns: _Columns) -> SharedSources:
    """Each row's slots are those of its other edges, and then one for each run that has it as a member."""
    num_rows = len(columns.rows)
    limit = int(np.clip(len(columns.source) // _RUNS // _GROUP * _GROUP, _SHORTEST_RUN, _LONGEST_RUN))
    group, _, first, count = rescheduling.cut_evenly(np.bincount(columns.group), limit)
    members = np.bitwise_or.reduceat(columns.members, first)
    run, member = np.nonzero(members[:, None] >> np.arange(_GROUP, dtype=np.int32) & 1)
    row = columns.rows[group[run] * _GROUP + member]
    lengths = np.bincount(columns.left_rows, minlength=num_rows)
    runs, spare = rescheduling.with_spare_slots(lengths, np.bincount(row, minlength=num_rows))
    slot, by_row = np.full((len(first), _GROUP), -1), np.argsort(row, kind="stable")
    slot[run[by_row], member[by_row]] = spare
    # A kernel cannot take an empty array.
    arrays = columns.source, columns.members, first, count, slot.ravel(), np.r_[columns.left_sources, -1]
    parts: list[Any] = [array.astype(np.int32) for array in arrays]
    return SharedSources(*parts, schedule=runs)  # type: ignore[misc]
