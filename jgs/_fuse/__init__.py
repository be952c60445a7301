"""Rewrites the gathers and scatters of a traced function into jgs's kernels.

`indexing` reads gathers and scatters, and `products` moves matrix products in front of gathers. `axes`
follows the edge axis through a step, which lets `regions` find the steps that work edge by edge, and
`one_edge` turn them into a message. `matching` makes a plan from these parts. `evaluate` runs it, with the
sorts of `graphs` and the kernels that `replacements` and `messages` call.
"""

from jgs._fuse.report import FusionReport, FusionSite
from jgs._fuse.transform import fuse, fusion_report

__all__ = ["FusionReport", "FusionSite", "fuse", "fusion_report"]
