"""The parameters that jgs knows, for each primitive that a kernel runs or a pattern looks for.

A JAX release can add a parameter that changes a primitive's meaning, as `out_dtype` does for `mul`. A step
that sets one is left to XLA, since a kernel or a replacement would ignore it.
"""

from jax import lax

from jgs._compiler.moves import MOVES
from jgs._compiler.operations import COMPOSED, REDUCTIONS, RULES
from jgs._compiler.program import Program, Step

_INDEXING = "dimension_numbers indices_are_sorted unique_indices mode"
_SCATTERS = "scatter", *(f"scatter-{how}" for how in ("add", "sub", "max", "min"))
_KNOWN = {
    **dict.fromkeys((*RULES, *COMPOSED, *MOVES, "dynamic_update_slice"), ""),
    **dict.fromkeys(REDUCTIONS, "axes"),
    **dict.fromkeys(_SCATTERS, f"{_INDEXING} update_jaxpr update_consts"),
    "broadcast_in_dim": "shape broadcast_dimensions",
    "concatenate": "dimension",
    "convert_element_type": "new_dtype weak_type",
    "dot_general": "dimension_numbers precision preferred_element_type",
    "gather": f"{_INDEXING} slice_sizes fill_value",
    "reshape": "new_sizes dimensions",
    "slice": "start_indices limit_indices strides",
    "squeeze": "dimensions",
    "stack": "axis",
    "transpose": "permutation",
    "bitcast_convert_type": "new_dtype",
    "dynamic_slice": "slice_sizes",
    "integer_pow": "y",
    "iota": "dtype shape dimension",
    "name": "name",
    "pad": "padding_config",
    "polynomial": "unroll",
    "pvary": "axes",
    "reshard": "dst_sharding concrete_mesh",
    "rev": "dimensions",
    "round": "rounding_method",
    "split": "sizes axis",
    "tile": "reps",
    "unstack": "axis",
}


def unknown_parameters(step: Step) -> list[str]:
    """Those that are set. A sharding also shows in the result's type, which is where jgs reads it."""
    primitive = step.equation.primitive.name  # An `UnknownStep` has another `name`.
    if primitive not in _KNOWN:
        return []
    known = "sharding", "out_sharding", *_KNOWN[primitive].split()
    if primitive == "exp" and isinstance(step.params.get("accuracy"), lax.AccuracyMode):
        known = (*known, "accuracy")  # The kernels have one `exp`, which is as exact as XLA's best.
    return [name for name, value in step.params.items() if value is not None and name not in known]


class UnknownStep(Step):
    """It runs as it was written, under a name that no pattern looks for."""

    @property
    def name(self) -> str:
        return f"{super().name} with {', '.join(unknown_parameters(self))}"


def rename_unknown(program: Program) -> None:
    """Replaces each step that has an unknown parameter by an `UnknownStep`."""
    for position, step in enumerate(program.steps):
        if unknown_parameters(step):
            program.steps[position] = renamed = UnknownStep(**vars(step))
            for value in step.outputs:
                value.step = renamed
