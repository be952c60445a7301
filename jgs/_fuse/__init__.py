"""Rewrites the gathers and scatters of a traced function into jgs's kernels.

`program` flattens a jaxpr, `patterns` recognises what a kernel can replace, `plan` decides what is worth it,
`replacements` computes those values, and `evaluate` runs the result.
"""

from jgs._fuse.report import FusionReport, FusionSite
from jgs._fuse.transform import fuse, fusion_report

__all__ = ["FusionReport", "FusionSite", "fuse", "fusion_report"]
