"""Evaluates a message's steps on a batch of edges with XLA's own operations.

Nothing here is ever differentiated. So a padding edge may compute anything, NaN included, as long as it is
masked wherever it would leave its own row.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jgs._compiler import moves
from jgs._compiler.analysis import Analysis
from jgs._compiler.exactness import computed_once
from jgs._compiler.kernel import Kernel
from jgs._compiler.message import ENDS, Place
from jgs._compiler.program import Step, Value, bind, evaluate, reads
from jgs._structure.dtypes import is_float

# A bulky value is computed for as many edges at a time as make this many elements.
BULKY_AT_ONCE = 1 << 22


class Batch:
    """The values of a message on some edges, computed when they are first asked for.

    A value that differs from edge to edge has a leading axis for the edges.
    """

    def __init__(
        self,
        analysis: Analysis,
        arrays: Sequence[Array],
        sources: Array,
        destinations: Array,
        clear: Callable[[Array, Array], Array] | None = None,
    ) -> None:
        """`clear(destinations, rows)` zeroes the padding's rows in place."""
        self._clear = clear
        self.analysis, self.destinations = analysis, destinations
        self.sums: dict[tuple[Value, Place], Array] = {}  # Those that kernels have made.
        self.outer_sums: dict[Step, Array] = {}  # The same, over all edges.
        self._arrays = dict(zip(analysis.program.inputs, arrays, strict=True))
        self._known: dict[Value, Any] = dict(self._arrays)
        self._masked = set[Value]()
        for value, place in analysis.inputs.items():
            if place in ENDS:
                ids = sources if place == "source" else destinations
                self._known[value] = self._arrays[value].at[ids].get(mode="clip", wrap_negative_indices=False)

    def __getitem__(self, value: Value) -> Array:
        return jnp.asarray(
            evaluate(self.analysis.program, [value], self._known, self._run)[0], value.aval.dtype
        )

    def operands_of(self, kernel: Kernel) -> list[Array]:
        """The arrays that a kernel loads, each as `[rows, elements]`."""
        arrays = (self._arrays[value] if value in self._arrays else self[value] for value in kernel.places)
        return [
            array.reshape(-1, value.aval.size) for array, value in zip(arrays, kernel.places, strict=True)
        ]

    def take_results(self, kernel: Kernel, results: Iterable[Array]) -> None:
        """The sums, what it has stored, with zeros for padding, and the partial outer sums."""
        arrays = iter(results)
        for output in kernel.sums:
            self.sums[output.value, kernel.end] = next(arrays).reshape(-1, *output.value.shape)
        for output in kernel.stores:
            self._known[output.value] = next(arrays).reshape(-1, *output.value.shape)
            self._masked.add(output.value)
        for each in kernel.outer_sums:
            self.outer_sums[each.step] = each.total(next(arrays))

    def unmasked(self, value: Value) -> Array:
        """`[edges, ...]`, with anything for padding."""
        return (
            self[value]
            if value in self.analysis.varying
            else lax.broadcast(self[value], self.destinations.shape)
        )

    def per_edge(self, value: Value) -> Array:
        """`[edges, ...]`, with zeros for padding."""
        array = self.unmasked(value)
        if not self._masked.isdisjoint((value, value.unshaped())):
            return array
        mask = lax.expand_dims(self.destinations >= 0, range(1, array.ndim))
        return jnp.where(mask, array, jnp.zeros((), array.dtype))

    def for_one_edge(self, values: Sequence[Value]) -> tuple[Callable[[Any], list[Any]], list[Array]]:
        """A function that computes `values` through the bulky ones, and the arrays to map it over."""
        analysis = self.analysis
        thin = {each for each in self._known if each not in analysis.bulky}
        read = [each for each in reads(analysis.program, values, thin) if each in thin]
        rows = [each for each in read if each in analysis.varying]
        shared = {each: self._known[each] for each in read if each not in analysis.varying}

        def function(given: Any) -> list[Any]:
            return evaluate(analysis.program, values, shared | dict(zip(rows, given, strict=True)))

        return function, [self._known[each] for each in rows]

    def defer(self, values: Sequence[Value]) -> None:
        """Computes these values and all that they need, apart from what is bulky."""
        evaluate(self.analysis.program, values, self._known, self._run)

    def _run(self, step: Step, operands: list[Any]) -> Sequence[Any]:
        bulky = self.analysis.bulky
        if bulky.issuperset(step.outputs):
            return [None] * len(step.outputs)
        if sizes := [value.aval.size for value in (*step.inputs, *step.outputs) if value in bulky]:
            thin = [value for value in step.outputs if value not in bulky]
            results = iter(lax.map(*self.for_one_edge(thin), batch_size=max(BULKY_AT_ONCE // max(sizes), 1)))
            return [None if value in bulky else next(results) for value in step.outputs]
        axes = [0 if value in self.analysis.varying else None for value in step.inputs]
        if 0 not in axes:
            return bind(step, operands)
        results, value = jax.vmap(lambda *rows: bind(step, rows), axes)(*operands), step.outputs[0]
        if step.name in ("add", "add_any") and self.analysis.ends_product(step):
            # XLA joins the sum to the product only if no reshape comes between them.
            results = [lax.add(*(lax.collapse(each, 1) for each in operands)).reshape(results[0].shape)]
        if step in self.analysis.pinned and step.name not in moves.MOVES and is_float(value.aval.dtype):
            return [computed_once(results[0])]
        # XLA can mask what any other step gives as it writes it, but would copy a product's result.
        if self._clear and self.analysis.ends_product(step):
            self._masked.add(value)
            return [self._clear(self.destinations, results[0])]
        return results
