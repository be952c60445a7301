"""Mini-batches of graphs, padded to few shapes and prepared on the host."""

from jgs.loader._batch import Batch
from jgs.loader._collate import collate
from jgs.loader._dense import from_dense, to_dense
from jgs.loader._loader import DataLoader

__all__ = ["Batch", "DataLoader", "collate", "from_dense", "to_dense"]
