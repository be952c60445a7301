"""Rewrites the gathers and scatters of a traced function into jgs's kernels.

`transform` traces the function. `whole_function` and `matching` make a *plan* of it, which is the list of its
steps with *replacements* in place of some. `evaluate` runs a plan, and `report` describes one.

==============  ===========================================================================================
indexing        reads a gather or a scatter
products        moves matrix products in front of gathers
tuned           replaces `x[s] * weight` and dot products, which have kernels of their own
regions         finds the other steps that work edge by edge; `axes` follows the edge axis through one step
messages        replaces a region by a message for `propagate`, which `one_edge` writes
replacements    replaces the gathers and scatters that are still left
graphs          sorts the edges; `ahead` does that early, and `spare_rows` serves indices out of range
==============  ===========================================================================================
"""

from jgs._fuse.report import FusionReport, FusionSite
from jgs._fuse.transform import fuse, fusion_report

__all__ = ["FusionReport", "FusionSite", "fuse", "fusion_report"]
