"""The benchmark is not installed with jgs, so its tests find it in the checkout."""

import sys
from pathlib import Path

# Last on the path, so that an installed jgs is still the one tested.
sys.path.append(str(Path(__file__).resolve().parents[2]))
