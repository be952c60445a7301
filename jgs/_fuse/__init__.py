"""Finds what a traced function does edge by edge, and hands that to jgs's kernels.

`transform` traces the function. `whole_function` and `matching` make a *plan* of it, which is the list of its
steps with *replacements* in place of some. `evaluate` runs a plan, and `reporting` describes one.

==============  ===========================================================================================
indexing        reads a gather or a scatter, and `feature_indices` says which of those are no graph
labels          finds the steps that work edge by edge; `axes` follows the edge axis through one step
parts           cuts concatenations and splits whose parts should run apart
finder          divides those steps into `regions`, and `storing` chooses what one keeps for another
reductions      makes a region of a max, a narrow sum, or one of the `softmaxes`
on_nodes        finds the tensor products on nodes
messages        replaces a region by a message for `propagate`, which `one_edge` writes
merging         joins the user's own calls of `propagate`
replacements    replaces the gathers and scatters that are still left
graphs          sorts the edges; `ahead` does that early, and `spare_rows` serves indices out of range
==============  ===========================================================================================
"""

from jgs._fuse.report import EdgeArray, FusionReport, FusionSite
from jgs._fuse.transform import fuse, fusion_report

__all__ = ["EdgeArray", "FusionReport", "FusionSite", "fuse", "fusion_report"]
