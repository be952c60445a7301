"""What is measured: a case, and the graphs that most cases run on."""

import dataclasses
from collections.abc import Iterable

SMALL = ("cora", "citeseer", "pubmed")
REAL = ("github", "slashdot0902", "tolokers", "road-fla", "ogbl-ddi", "wiki-squirrel")
_CORE_ON_CPU = (*REAL, "arxiv-like", "star")
_CORE = (*_CORE_ON_CPU, "reddit-like", "products-like")
CORE_WIDTHS = (32, 128)


@dataclasses.dataclass(frozen=True)
class Case:
    """One operation on one graph. Equal cases replace each other in a result file."""

    op: str
    dataset: str
    feature: int
    reduce: str = "sum"
    dtype: str = "float32"
    backward: bool = False
    out_feature: int | None = None

    @property
    def subject(self) -> str:
        """Everything but the graph and the widths."""
        parts = [self.op, self.reduce if self.op == "reduce" or self.reduce != "sum" else ""]
        parts += [self.dtype if self.dtype != "float32" else "", "with gradient" if self.backward else ""]
        return " ".join(filter(None, parts))

    @property
    def setting(self) -> str:
        """The graph and the widths."""
        return f"{self.dataset} F={self.feature}" + (f" to {self.out_feature}" if self.out_feature else "")

    def __str__(self) -> str:
        return f"{self.subject}, {self.setting}"


def expand_datasets(names: Iterable[str], platform: str) -> tuple[str, ...]:
    """Replaces the aliases `core`, `real` and `small` by their graphs."""
    aliases = {"core": _CORE_ON_CPU if platform == "cpu" else _CORE, "real": REAL, "small": SMALL}
    return tuple(dict.fromkeys(graph for name in names for graph in aliases.get(name, (name,))))
