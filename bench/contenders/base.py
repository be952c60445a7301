"""A contender is one implementation that is timed: jgs, or a peer that it is compared with."""

import dataclasses
from collections.abc import Callable
from typing import Any, Literal, NamedTuple

from jax import Array

from bench.cases import Case

# This is how a contender receives the edges. The first five are sorted by destination, at no cost to it.
#   sorted     a `Sorted`
#   matrix     a `Matrix`
#   pairs      a `[2, E]` array
#   graph      a `jgs.Graph`
#   optimized  a `jgs.Graph` after `jgs.optimize`
#   shuffled   a `[2, E]` array in random order
#   constant   the same, as a constant of the program
#   own        nothing, since its function returns a `Workload` with its own data
Form = Literal["sorted", "matrix", "graph", "pairs", "shuffled", "constant", "optimized", "own"]


class Sorted(NamedTuple):
    sources: Array
    destinations: Array
    row_start: Array

    @property
    def num_nodes(self) -> int:
        return len(self.row_start) - 1


class Matrix(NamedTuple):
    values: Array
    sources: Array
    row_start: Array


class Workload(NamedTuple):
    """A whole program with its data."""

    call: Callable[..., Any]
    arguments: Callable[[], tuple[Any, ...]]  # It makes the call's arguments, and can be traced.
    graph: dict[str, Any]  # This is the graph's description in a record.
    comparable: Callable[[Any], Any] = lambda outputs: (
        outputs
    )  # It gives results plain JAX's layout, untimed.


def _always(case: Case, platform: str) -> bool:
    return True


@dataclasses.dataclass(frozen=True)
class Contender:
    """One way to compute some ops.

    A JAX contender's `function(case, edges, *operands)` returns the result, and the benchmark compiles and
    differentiates it. Those of the group "jgs" also take `backend=`. An eager contender's function instead
    returns `call(cotangent) -> (result, *gradients)`, and only that call is timed.
    """

    name: str
    group: str  # "jgs", or a name for --peers
    ops: tuple[str, ...]
    function: Callable[..., Any]
    form: Form = "sorted"
    applies: Callable[[Case, str], bool] = _always
    eager: bool = False
    slow_start: bool = False  # for an eager one that compiles: its first call overlaps JAX's compiling
    needs: tuple[str, ...] = ()  # modules without which it is listed as missing
    copies: float = 0  # arrays of E x F that it holds at once, to leave it out where they cannot fit
    lacks: tuple[str, ...] = ()  # back ends that do not have the function
    compiled_as: str | None = None  # another op for which the contender of this name has the same program


@dataclasses.dataclass(frozen=True)
class Entry:
    """A contender in one case, on one back end if it is jgs."""

    case: Case
    contender: str
    backend: str | None = None

    @property
    def options(self) -> dict[str, str]:
        """The keywords for the contender's function."""
        return {} if self.backend is None else {"backend": self.backend}

    @property
    def name(self) -> str:
        return self.contender if self.backend in (None, "auto") else f"{self.contender}:{self.backend}"
