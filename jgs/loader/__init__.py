"""Mini-batches of graphs or of sampled neighbourhoods, padded to few shapes and prepared on the host."""

from jgs.loader._batch import Batch
from jgs.loader._collate import collate
from jgs.loader._dense import from_dense, to_dense
from jgs.loader._loader import DataLoader
from jgs.loader._neighbors import NeighborLoader

__all__ = ["Batch", "DataLoader", "NeighborLoader", "collate", "from_dense", "to_dense"]
