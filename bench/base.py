"""What the runner works with: the problem of a case, its contenders, and the workload that each makes."""

import abc
import dataclasses
import importlib.util
from collections.abc import Callable, Collection
from typing import Any, NamedTuple

import jax
import numpy as np

from bench.cases import Case

# A leaf that cancels everywhere holds only rounding, and is measured against this share of the largest leaf.
_SMALLEST_SCALE = 1e-6


class Problem(abc.ABC):
    """What the contenders of one case share.

    The constructor raises `OSError`, `ValueError` or `ImportError` if the data cannot be loaded. Unless all
    its contenders are eager, a problem is pickled for the workers, and so must hold no large array.
    """

    tolerance = 1e-3  # the largest `error` that is right
    is_large = False  # whether JAX needs the whole GPU
    is_cold = False  # whether the compile time is a result, so that each program needs a new process
    message_bytes = 0  # of one array of E x F

    def __init__(self, case: Case) -> None:
        self.case = case

    @abc.abstractmethod
    def describe(self) -> dict[str, Any]:
        """The field `graph` of the case's record, and any others."""

    def expected(self) -> Any:
        """The right result, or None to compare with the first peer that runs."""
        return None

    def error(self, found: Any, wanted: Any) -> float:
        """The largest difference in any leaf, relative to that leaf's largest value."""
        ours, theirs = jax.device_get((jax.tree.leaves(found), jax.tree.leaves(wanted)))
        if list(map(np.shape, ours)) != list(map(np.shape, theirs)):
            return np.inf
        scales = np.array([np.abs(leaf).max(initial=0) for leaf in theirs])
        differences = [np.abs(one - other).max(initial=0) for one, other in zip(ours, theirs, strict=True)]
        return float(np.max(differences / np.maximum(scales, _SMALLEST_SCALE * scales.max())))


class Workload(NamedTuple):
    """One contender's call on one problem. The runner compiles it, unless the contender is eager."""

    call: Callable[..., Any]
    arguments: Callable[[], tuple[Any, ...]]  # It makes them on the device.
    shapes: Callable[[], tuple[Any, ...]] | None = None  # theirs, if `arguments` cannot be traced
    comparable: Callable[[Any], Any] = lambda outputs: outputs  # It gives what `Problem.error` takes.
    # These replace the call and its last argument for the check.
    checked_call: Callable[..., Any] | None = None
    checked_argument: Callable[[], Any] | None = None
    steps: int = 0  # of a loop on the host, which is timed by the clock and for one step
    figures: Callable[[], dict[str, Any]] = dict  # more fields of its result


@dataclasses.dataclass(frozen=True)
class Contender:
    """One way to compute some ops: jgs, or a peer that it is compared with."""

    name: str
    group: str  # "jgs", or a name for --peers
    ops: tuple[str, ...]
    build: Callable[..., Workload]  # It takes the problem, and in the group "jgs" also `backend=`.
    applies: Callable[[Case, str], bool] = lambda case, platform: True
    eager: bool = False
    ahead: bool = True  # False if its program depends on the values of its arguments
    slow_start: bool = False  # Its arguments, and an eager first call, are made once while workers compile.
    needs: tuple[str, ...] = ()  # modules without which it is listed as missing
    copies: float = 0  # arrays of E x F that it holds at once, to leave it out where they cannot fit
    lacks: tuple[str, ...] = ()  # back ends that do not have the function

    def is_among(self, peers: Collection[str] | None) -> bool:
        """Whether it runs with these names of peers or groups. None means all, and jgs always runs."""
        return self.group == "jgs" or peers is None or self.name in peers or self.group in peers


class Entry(NamedTuple):
    """A contender in one case, on one back end if it is jgs."""

    case: Case
    contender: Contender
    backend: str | None = None

    @property
    def name(self) -> str:
        return self.contender.name + ("" if self.backend in (None, "auto") else f":{self.backend}")

    @property
    def missing(self) -> list[str]:
        modules = self.contender.needs + ("jax_triton",) * (self.backend == "triton")
        return [name for name in modules if not importlib.util.find_spec(name)]

    def build(self, problem: Problem) -> Workload:
        return self.contender.build(problem, **({"backend": self.backend} if self.backend else {}))
